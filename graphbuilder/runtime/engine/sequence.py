"""The unit of work of the engine, and what a step gives back."""

from collections import abc
from dataclasses import dataclass
from typing import Literal

from graphbuilder.core.errors import Error, InputError
from graphbuilder.core.signature import Signature
from graphbuilder.core.source import Penalties
from graphbuilder.core.weights import Floats
from graphbuilder.folder.manifest import Manifest
from graphbuilder.runtime.cache.pool import SequenceCache
from graphbuilder.runtime.engine.sampler import Logprob, Sampler, penalized
from graphbuilder.runtime.engine.sampling_params import SamplingParams
from graphbuilder.runtime.engine.speculative import NgramProposer
from graphbuilder.runtime.text.stops import StopStrings
from graphbuilder.runtime.text.tokenizer import IncrementalDetokenizer

DEFAULT_NEW_TOKENS = 256
FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Completion:
    """A whole answer. `finish_reason` is "stop" after a stop token or string, or else "length"."""

    text: str
    tokens: list[int]
    finish_reason: FinishReason
    prompt_tokens: int
    logprobs: list[Logprob] | None


@dataclass(frozen=True)
class Output:
    """What a step added to the sequence `index` of a request. A sequence's last output has its `result`."""

    request_id: int
    index: int
    text: str = ""
    logprobs: abc.Sequence[Logprob] = ()
    result: Completion | Floats | Error | None = None


class Sequence:
    """Tokens to run through the model, as number `index` of their request."""

    def __init__(self, tokens: abc.Sequence[int], index: int) -> None:
        self.tokens, self.index, self.request_id = list(tokens), index, 0
        # It has a cache only while it runs.
        self.cache: SequenceCache | None = None
        # Proposed tokens, which the next step checks.
        self.draft: list[int] = []

    @property
    def computed(self) -> int:
        """How many of its tokens are in its cache."""
        return self.cache.length if self.cache else 0

    @property
    def uncomputed(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def is_decoding(self) -> bool:
        """True if all but its last token are in its cache. Otherwise it is prefilling."""
        return 0 < self.computed == len(self.tokens) - 1

    @property
    def remaining(self) -> int:
        """The most tokens that it may still generate."""
        return 0

    def output(self, result: Floats | Error) -> Output:
        """The output that ends it with this result."""
        return Output(self.request_id, self.index, result=result)


class GenerationSequence(Sequence):
    """One prompt's generation state. Without a `detokenizer`, it has tokens but no text."""

    def __init__(
        self,
        manifest: Manifest,
        prompt: abc.Sequence[int],
        params: SamplingParams,
        detokenizer: IncrementalDetokenizer | None = None,
        index: int = 0,
    ) -> None:
        super().__init__(prompt, index)
        self._prompt_length, self._detokenizer, self._top = len(prompt), detokenizer, params.logprobs
        self._end = len(prompt) + _new_tokens(params, len(prompt), manifest.signature, index)
        self._sampler, self._stop_strings = Sampler(params, index), StopStrings(params.stop)
        self._stop_tokens = set(manifest.stop_tokens if params.stop_tokens is None else params.stop_tokens)
        penalties = manifest.penalties.replace(**params.given(*Penalties.model_fields))
        self._penalties = None if dict(penalties) == dict(Penalties()) else penalties
        self._proposer = NgramProposer(prompt) if params.lookup else None
        self._pieces: list[str] = []
        self._logprobs: list[Logprob] = []

    @property
    def remaining(self) -> int:
        return self._end - len(self.tokens)

    @property
    def needs_logits(self) -> bool:
        """True if sampling, penalties or logprobs need the full logits."""
        return not self._sampler.greedy or self._penalties is not None or self._top is not None

    def pick(self, logits: Floats) -> int:
        """The next token, from the logits after the last one."""
        if self._penalties:
            logits = penalized(logits, self._penalties, self.tokens, self._prompt_length)
        return self._sampler.pick(logits)

    def append(self, token: int, logits: Floats | None) -> Output:
        """Adds the token that was picked from these logits, unless it is a stop token or one too many."""
        is_stop = self.remaining > 0 and token in self._stop_tokens
        text, logprobs = "", []
        if self.remaining and not is_stop:
            self.tokens.append(token)
            text = self._detokenizer.push(token) if self._detokenizer else ""
            if self._top is not None and logits is not None:
                self._logprobs += (logprobs := [Logprob.of(token, logits, self._top)])
            if self._proposer:
                self._proposer.add(token)
        ends = is_stop or not self.remaining
        text = self._stop_strings.push(
            text + (self._detokenizer.flush() if ends and self._detokenizer else "")
        )
        self._pieces.append(text + (self._stop_strings.flush() if ends else ""))
        is_stopped = is_stop or self._stop_strings.found
        result = self._completion("stop" if is_stopped else "length") if ends or is_stopped else None
        return Output(self.request_id, self.index, self._pieces[-1], logprobs, result)

    def propose(self, accepted: int) -> None:
        """Replaces the draft, of which `accepted` tokens were right."""
        if self._proposer:
            if self.draft:
                self._proposer.learn(len(self.draft), accepted)
            self.draft = self._proposer.propose(self.remaining - 1)

    def _completion(self, reason: FinishReason) -> Completion:
        tokens, logprobs = self.tokens[self._prompt_length :], None if self._top is None else self._logprobs
        return Completion("".join(self._pieces), tokens, reason, self._prompt_length, logprobs)


def too_long(signature: Signature, row: int, tokens: int) -> InputError:
    """The error for a row of more tokens than the build takes."""
    problem = "the cache is full" if signature.causal else "the input is too long"
    return InputError(
        f"{problem}: row {row} would have {tokens} tokens, "
        f"and this build holds {signature.max_length} (see --max-length)"
    )


def _new_tokens(params: SamplingParams, prompt_length: int, signature: Signature, row: int) -> int:
    """The most tokens that a prompt gets."""
    if not prompt_length:
        raise InputError(f"row {row} is empty: the prompt has no tokens")
    # The last token is never fed back, so it needs no slot.
    if (room := signature.max_length - prompt_length + 1) < 1:
        raise too_long(signature, row, prompt_length)
    if params.max_new_tokens is None:
        return min(DEFAULT_NEW_TOKENS, room)
    if params.max_new_tokens > room:
        raise InputError(
            f"the cache would be full: it holds {signature.max_length} tokens and the prompt has "
            f"{prompt_length}, so at most {room} new ones fit (see --max-new-tokens and --max-length)"
        )
    return params.max_new_tokens
