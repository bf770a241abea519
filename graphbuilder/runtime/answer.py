"""One row's answer as it is written: how its tokens are picked, its text, and when it ends."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal, TypedDict

import numpy as np

from graphbuilder.core.errors import InputError, OptionError, SourceError
from graphbuilder.core.source import Penalties
from graphbuilder.core.weights import Floats
from graphbuilder.folder.manifest import Manifest
from graphbuilder.runtime.text.penalties import penalized
from graphbuilder.runtime.text.sampling import Sampler
from graphbuilder.runtime.text.stops import StopStrings
from graphbuilder.runtime.text.tokenizer import Decoder

DEFAULT_NEW_TOKENS, MAX_LOGPROBS = 256, 20
FinishReason = Literal["stop", "length"]


class Generation(TypedDict, total=False):
    """Greedy unless `temperature`, `top_k` or `top_p` is given. None stands for an option's default.

    `stop_tokens` and the penalties replace the checkpoint's. `logprobs` asks for each token's
    log-probability, and those of so many of the likeliest. The last four are for the chat template.
    """

    max_new_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    seed: int | None
    stop_tokens: Collection[int] | None
    stop: str | Sequence[str] | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    no_repeat_ngram_size: int | None
    logprobs: int | None
    lookup: bool
    system: str | None
    tools: Sequence[Mapping[str, Any]] | None
    enable_thinking: bool | None
    template_options: Mapping[str, Any] | None


@dataclass(frozen=True)
class Logprob:
    """In the model's own distribution, before penalties and temperature.

    `top` maps the likeliest tokens to theirs.
    """

    token: int
    logprob: float
    top: dict[int, float]


@dataclass(frozen=True)
class Completion:
    """`finish_reason` is "stop" after a stop token or string, and "length" when the tokens ran out."""

    text: str
    tokens: list[int]
    finish_reason: FinishReason
    prompt_tokens: int
    logprobs: list[Logprob] | None


class Answer:
    """Making one checks its options. Without a `decoder` it has tokens but no text.

    `longest` is the longest prompt of its batch, in which it is row number `row`.
    """

    def __init__(
        self,
        manifest: Manifest,
        prompt: list[int],
        options: Generation,
        decoder: Decoder | None,
        *,
        row: int = 0,
        longest: int = 0,
    ) -> None:
        if unknown := options.keys() - Generation.__annotations__.keys():
            raise OptionError(f"generation has no option '{min(unknown)}'")
        self._sampler = Sampler(
            options.get("temperature"), options.get("top_k"), options.get("top_p"), options.get("seed"), row
        )
        self._stop_tokens, self._stop_strings = (
            _stop_tokens(manifest, options),
            StopStrings(options.get("stop")),
        )
        self._penalties = _penalties(manifest, options)
        self._top = _whole_number("logprobs", options.get("logprobs"), MAX_LOGPROBS)
        self.limit = _limit(
            options.get("max_new_tokens"), max(longest, len(prompt)), manifest.signature.max_length
        )
        self.prompt, self._decoder = prompt, decoder
        self.tokens: list[int] = []
        self.logprobs: list[Logprob] = []
        self.finish_reason: FinishReason | None = None if self.limit else "length"
        self._pieces: list[str] = []
        self._taken = 0

    @property
    def needs_logits(self) -> bool:
        """Otherwise the likeliest token is enough."""
        return not self._sampler.greedy or self._penalties is not None or self._top is not None

    def pick(self, logits: Floats) -> int:
        if self._penalties:
            logits = penalized(logits, self._penalties, self.prompt, self.tokens)
        return int(self._sampler.pick(logits[None])[0])

    def add(self, token: int, logits: Floats | None) -> None:
        """The token that was picked from these logits."""
        is_stop = token in self._stop_tokens
        if not is_stop:
            self.tokens.append(token)
            if self._top is not None and logits is not None:
                self.logprobs.append(_logprob(token, logits, self._top))
        ends = is_stop or len(self.tokens) == self.limit
        if self._decoder:
            text = ("" if is_stop else self._decoder.push(token)) + (self._decoder.flush() if ends else "")
            self._pieces.append(self._stop_strings.push(text) + (self._stop_strings.flush() if ends else ""))
        if ends or self._stop_strings.found:
            self.finish_reason = "stop" if is_stop or self._stop_strings.found else "length"

    def new_text(self) -> str:
        """Since the last call."""
        start, self._taken = self._taken, len(self._pieces)
        return "".join(self._pieces[start:])

    def completion(self) -> Completion:
        assert self.finish_reason is not None
        logprobs = None if self._top is None else self.logprobs
        return Completion("".join(self._pieces), self.tokens, self.finish_reason, len(self.prompt), logprobs)


def _logprob(token: int, logits: Floats, count: int) -> Logprob:
    shifted = logits - logits.max()
    logs = shifted - np.log(np.exp(shifted).sum(dtype=np.float64))
    best = np.argpartition(-logs, min(count, len(logs) - 1))[:count]
    return Logprob(token, float(logs[token]), {int(i): float(logs[i]) for i in best[np.argsort(-logs[best])]})


def _whole_number(name: str, value: int | None, most: int | None = None) -> int | None:
    if value is not None and (not _is_whole(value) or value < 0 or (most is not None and value > most)):
        raise OptionError(
            f"{name} must be a whole number from 0 {f'to {most}' if most else 'up'}, not {value!r}"
        )
    return value


def _is_whole(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _limit(asked: int | None, longest: int, max_length: int) -> int:
    # The last token is never fed back, so it needs no slot.
    room, limit = max_length - longest + 1, _whole_number("max_new_tokens", asked)
    if limit is None:
        return max(min(DEFAULT_NEW_TOKENS, room), 1)
    if limit > room > 0:
        raise InputError(
            f"the cache would be full: it holds {max_length} tokens and the prompt has {longest}, "
            f"so at most {room} new ones fit (see --max-new-tokens and --max-length)"
        )
    return limit


def _stop_tokens(manifest: Manifest, options: Generation) -> set[int]:
    if (stop := options.get("stop_tokens")) is None:
        return set(manifest.stop_tokens)
    if not isinstance(stop, Collection) or isinstance(stop, str | bytes) or not all(map(_is_whole, stop)):
        raise OptionError(f"stop_tokens must be a list of token ids, not {stop!r:.60}")
    return set(stop)


def _penalties(manifest: Manifest, options: Generation) -> Penalties | None:
    given = {
        name: value for name, value in options.items() if name in Penalties.model_fields and value is not None
    }
    try:
        penalties = manifest.penalties.replace(**given)
    except SourceError as error:
        raise OptionError(str(error)) from None
    return None if penalties.model_dump() == Penalties().model_dump() else penalties
