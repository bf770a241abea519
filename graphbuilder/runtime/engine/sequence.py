"""The unit of work of the engine, and what a step gives back."""

from bisect import bisect_left
from collections import abc
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from graphbuilder.core.signature import Signature
from graphbuilder.core.source import Penalties
from graphbuilder.core.weights import Floats
from graphbuilder.folder.manifest import Manifest
from graphbuilder.runtime.cache.pool import SequenceCache
from graphbuilder.runtime.cache.prefix import BLOCK_TOKENS, BlockHashes
from graphbuilder.runtime.engine.grammar import Constraint
from graphbuilder.runtime.engine.sampler import Logprob, Sampler, penalized, repeating, without
from graphbuilder.runtime.engine.sampling_params import SamplingParams
from graphbuilder.runtime.engine.speculative import NgramProposer, drafts_by_default
from graphbuilder.text.formats import ToolCall
from graphbuilder.text.output import OutputProcessor
from graphbuilder.text.parser import Message
from graphbuilder.text.prompts import Prompt
from graphbuilder.util.errors import Error, InputError, OptionError

DEFAULT_NEW_TOKENS = 256
FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Completion:
    """A whole answer. `finish_reason` is "length" if its tokens ran out, or else "stop".

    `text` is what the model wrote. It is parsed into `reasoning_content`, `content` and `tool_calls`.
    `prompt_logprobs` start at the prompt's second token. With them, `logprobs` end with any stop token's.
    """

    text: str
    tokens: list[int]
    finish_reason: FinishReason
    prompt_tokens: int
    logprobs: list[Logprob] | None
    content: str = ""
    reasoning_content: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    prompt_logprobs: list[Logprob] | None = None
    # How many of the prompt's tokens came from the prefix cache, and how many of the answer's were reasoning.
    cached_tokens: int = field(default=0, compare=False)
    reasoning_tokens: int = 0

    @property
    def message(self) -> dict[str, Any]:
        """The answer as an assistant's message, to add to a conversation."""
        calls = [call.as_json() for call in self.tool_calls]
        parts = {"reasoning_content": self.reasoning_content, "tool_calls": calls}
        content = None if calls and not self.content else self.content
        return {"role": "assistant", "content": content} | {key: part for key, part in parts.items() if part}


@dataclass(frozen=True)
class Output:
    """What a step added to the sequence `index` of a request. A sequence's last output has its `result`."""

    request_id: int
    index: int
    text: str = ""
    logprobs: abc.Sequence[Logprob] = ()
    result: Completion | Floats | Error | None = None
    delta: Message = field(default_factory=Message)
    # Only the first output has them.
    prompt_logprobs: abc.Sequence[Logprob] = ()


class Sequence:
    """A prompt to run through the model, as number `index` of its request."""

    def __init__(self, prompt: Prompt, index: int) -> None:
        self.tokens, self.index, self.request_id = list(prompt.tokens), index, 0
        self.token_inputs = prompt.token_inputs
        self.block_hashes = BlockHashes(self.tokens, prompt.cache_salt, prompt.token_inputs, prompt.tiles)
        # It has a cache only while it runs.
        self.cache: SequenceCache | None = None
        # Proposed tokens, which the next step checks.
        self.draft: list[int] = []
        self.cached_tokens = 0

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

    @property
    def reusable(self) -> int:
        """How many of its tokens may come from another's cache. The last one must run, to give logits."""
        return len(self.tokens) - 1

    @property
    def input_ids(self) -> list[int]:
        """Its tokens as the graph takes them."""
        return self.tokens

    def whole_chunk(self, count: int) -> int:
        """The fewest of its next tokens, from `count` up, after which a step may end."""
        return count

    def common_length(self, other: "Sequence", most: int) -> int:
        """How many of its first `most` tokens another sequence has too, with the same token inputs."""
        own, theirs = self.block_hashes, other.block_hashes
        lengths = range(1, min(most, len(self.tokens), len(other.tokens)) + 1)
        return bisect_left(lengths, True, key=lambda length: own.up_to(length) != theirs.up_to(length))

    def output(self, result: Floats | Error) -> Output:
        """The output that ends it with this result."""
        return Output(self.request_id, self.index, result=result)


class GenerationSequence(Sequence):
    """One prompt's generation state. Without a `processor`, it has tokens but no text."""

    def __init__(
        self,
        manifest: Manifest,
        prompt: Prompt,
        params: SamplingParams,
        index: int = 0,
        processor: OutputProcessor | None = None,
        constraint: Constraint | None = None,
    ) -> None:
        super().__init__(prompt, index)
        self._prompt_length, self._params = len(self.tokens), params
        self._processor, self._constraint = processor, constraint
        self._end = len(self.tokens) + _new_tokens(params, len(self.tokens), manifest.signature, index)
        # The tokens that the answer is to, which in an encoder-decoder are not in its own list.
        self.question = prompt.tokens
        self._sampler, self._bias = Sampler(params, index), _bias(params, manifest.signature)
        own_stops = () if params.ignore_eos else manifest.stop_tokens
        self._stop_tokens = list(own_stops if params.stop_tokens is None else params.stop_tokens)
        penalties = manifest.penalties.replace(**params.given(*Penalties.model_fields))
        self._penalties = None if dict(penalties) == dict(Penalties()) else penalties
        by_default = params.lookup is None and self._sampler.greedy and drafts_by_default(manifest)
        self._proposer = NgramProposer(prompt.tokens) if params.lookup or by_default else None
        self._logprobs: list[Logprob] = []
        self._prompt_logprobs: list[Logprob] = []
        self._reasoning_tokens = 0
        changes_logits = self._penalties or self._bias is not None or constraint
        # True unless the likeliest token is all that it needs of the logits.
        self.needs_logits = bool(
            changes_logits or not self._sampler.greedy or params.given("logprobs", "prompt_logprobs")
        )

    @property
    def remaining(self) -> int:
        return self._end - len(self.tokens)

    @property
    def scores_prompt(self) -> bool:
        """True while some of the prompt's log-probabilities are still to come."""
        return (
            self._params.prompt_logprobs is not None and len(self._prompt_logprobs) < self._prompt_length - 1
        )

    @property
    def reusable(self) -> int:
        return len(self._prompt_logprobs) if self.scores_prompt else super().reusable

    def score_prompt(self, start: int, logits: Floats) -> None:
        """Takes in the logits after each of the prompt's tokens from `start` on."""
        top, done = self._params.prompt_logprobs or 0, len(self._prompt_logprobs)
        for position in range(done, min(start + len(logits), self._prompt_length - 1)):
            self._prompt_logprobs.append(Logprob.of(self.tokens[position + 1], logits[position - start], top))

    def pick(self, logits: Floats) -> int:
        """The next token, from the logits after the last one."""
        if self._penalties:
            logits = penalized(logits, self._penalties, self.tokens, self._prompt_length)
        if self._bias is not None:
            logits = logits.copy()
            logits[self._bias[0]] += self._bias[1]
        if self._constraint:
            logits = self._constraint.masked(logits, self._stop_tokens)
        return self._sampler.pick(
            without(logits, self._banned(self._penalties)) if self._penalties else logits
        )

    def _banned(self, penalties: Penalties) -> list[int]:
        """The tokens that may not come next."""
        tokens, written = self.tokens, len(self.tokens) - self._prompt_length
        is_early = written < penalties.min_new_tokens or len(tokens) < penalties.min_length
        words = (
            word for word in penalties.bad_words_ids if len(word) > 1 or word[0] not in self._stop_tokens
        )
        return [
            *repeating(tokens, tokens, penalties.no_repeat_ngram_size),
            *repeating(self.question, tokens, penalties.encoder_no_repeat_ngram_size),
            *penalties.suppress_tokens,
            *(() if written else penalties.begin_suppress_tokens),
            *(self._stop_tokens if is_early else ()),
            *(last for *start, last in words if tokens[len(tokens) - len(start) :] == start),
        ]

    def append(self, token: int, logits: Floats | None) -> Output:
        """Adds the token that was picked from these logits, unless it is a stop token or one too many."""
        is_first, has_room = len(self.tokens) == self._prompt_length, self.remaining > 0
        is_stop = has_room and token in self._stop_tokens
        is_added, top, logprobs = has_room and not is_stop, self._params.logprobs, []
        if (
            top is not None
            and logits is not None
            and (is_added or (is_stop and self._params.given("prompt_logprobs")))
        ):
            self._logprobs += (logprobs := [Logprob.of(token, logits, top)])
        if is_added:
            self.tokens.append(token)
            if self._proposer:
                self._proposer.add(token)
            if self._constraint:
                self._constraint.advance(token)
                is_stop = self._constraint.is_complete
        text, delta = "", Message()
        if self._processor:
            text, delta = self._processor.push(
                token if is_added else None, final=is_stop or not self.remaining, is_cut=not is_stop
            )
            is_stop |= self._processor.is_stopped
            self._reasoning_tokens += bool(delta.reasoning)
        result = self._completion("stop" if is_stop else "length") if is_stop or not self.remaining else None
        return Output(
            self.request_id, self.index, text, logprobs, result, delta, self._prompt_logprobs * is_first
        )

    def propose(self, accepted: int, *, is_alone: bool) -> None:
        """Replaces the draft, of which `accepted` tokens were right.

        A draft widens the pass of any other sequences, so beside those it is made only on request.
        """
        if self._proposer:
            if self.draft:
                self._proposer.learn(len(self.draft), accepted)
            self.draft = self._proposer.propose(self.remaining - 1) if is_alone or self._params.lookup else []

    def _completion(self, reason: FinishReason) -> Completion:
        message = self._processor.message if self._processor else Message()
        return Completion(
            self._processor.text if self._processor else "",
            self.tokens[self._prompt_length :],
            reason,
            self._prompt_length,
            None if self._params.logprobs is None else self._logprobs,
            message.content,
            message.reasoning,
            message.tool_calls,
            None if self._params.prompt_logprobs is None else self._prompt_logprobs,
            min(self.cached_tokens, self._prompt_length) // BLOCK_TOKENS * BLOCK_TOKENS,
            self._reasoning_tokens,
        )


def empty_prompt(row: int) -> InputError:
    return InputError(f"row {row} is empty: the prompt has no tokens")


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
        raise empty_prompt(row)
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


def _bias(params: SamplingParams, signature: Signature) -> tuple[list[int], Floats] | None:
    """The tokens that have a bias, and those biases."""
    if not params.logit_bias:
        return None
    if (last := max(params.logit_bias)) >= signature.input_vocabulary:
        raise OptionError(
            f"logit_bias has the token {last}, outside the vocabulary of {signature.input_vocabulary}"
        )
    return list(params.logit_bias), np.array(list(params.logit_bias.values()), np.float32)
