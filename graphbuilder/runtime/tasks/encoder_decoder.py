"""Generation by an encoder-decoder. A sequence's first step runs the encoder, and fills its cross cache."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from graphbuilder.core.errors import InputError, OptionError
from graphbuilder.core.signature import SPECTROGRAM, Role
from graphbuilder.core.weights import Floats
from graphbuilder.runtime.cache.batch import BatchCache
from graphbuilder.runtime.engine.runner import Chunk, ModelRunner
from graphbuilder.runtime.engine.sampling_params import SamplingParams
from graphbuilder.runtime.engine.sequence import (
    Completion,
    FinishReason,
    GenerationSequence,
    empty_prompt,
    too_long,
)
from graphbuilder.runtime.execution.executor import Executor
from graphbuilder.runtime.execution.step import Inputs
from graphbuilder.runtime.tasks.function import run_function
from graphbuilder.runtime.tasks.generate import GenerationTask
from graphbuilder.runtime.tasks.hidden_states import EncoderFeeder
from graphbuilder.runtime.tasks.inputs import TokenIds
from graphbuilder.runtime.text.prompts import Prompt


def generation_task(executor: Executor) -> GenerationTask:
    return (EncoderDecoderTask if executor.signature.has_encoder else GenerationTask)(executor)


def encoder_states(executor: Executor, source: TokenIds | ArrayLike) -> Floats:
    """An encoder-decoder's context [batch, tokens, hidden], for rows of token ids or for spectrograms."""
    if (encoder := executor.encoder) is None:
        raise InputError("the model is closed")
    rows: Any = source
    if executor.signature.speech:
        return run_function(encoder, {SPECTROGRAM: rows})[Role.HIDDEN_STATES]
    return EncoderFeeder(encoder).encode(BatchCache(encoder), rows, None)[0]


class ConditionedSequence(GenerationSequence):
    """An answer to a `source`, of which the encoder makes `context_length` states."""

    def __init__(self, source: ArrayLike, context_length: int, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.source, self.context_length = source, context_length

    def encoder_input(self) -> ArrayLike:
        return self.source

    def _completion(self, reason: FinishReason) -> Completion:
        return replace(super()._completion(reason), prompt_tokens=self.context_length)


class EncoderDecoderTask(GenerationTask):
    """The prompt goes to the encoder, and the answer starts from the model's start token."""

    def sequence(
        self, prompt: Prompt, params: SamplingParams, index: int = 0, *, with_text: bool = True
    ) -> GenerationSequence:
        signature, count = self.executor.signature, len(prompt.tokens)
        if signature.speech:
            raise InputError("this model takes audio, and no prompt: use transcribe, or run --audio")
        if params.prompt_logprobs is not None:
            raise OptionError("an encoder-decoder gives its prompt no log-probabilities")
        assert signature.start_token is not None and signature.context_length is not None
        if not count:
            raise empty_prompt(index)
        if count > signature.context_length:
            raise too_long(signature.replace(causal=False, max_length=signature.context_length), index, count)
        start = Prompt([signature.start_token], continues=False)
        parts = self._text_parts(start, params, with_text)
        sequence = ConditionedSequence(
            prompt.tokens, count, self.executor.manifest, start, params, index, *parts
        )
        sequence.question = prompt.tokens
        return sequence

    def split(
        self, runner: ModelRunner, batch: Mapping[GenerationSequence, int]
    ) -> Iterator[dict[GenerationSequence, int]]:
        """A first step runs alone, since its context would be written to every row of its pass."""
        going_on = {each: count for each, count in batch.items() if each.computed}
        yield from super().split(runner, going_on)
        yield from ({each: count} for each, count in batch.items() if each not in going_on)

    def _chunk(self, runner: ModelRunner, group: Mapping[GenerationSequence, int]) -> Chunk:
        first, count = next(iter(group.items()))
        if first.computed or first.cache is None:
            return super()._chunk(runner, group)
        return Chunk(range(first.cache.row, first.cache.row + 1), [count], count)

    def _other_inputs(self, chunk: Chunk, places: Mapping[GenerationSequence, int]) -> Inputs:
        lengths = [1] * len(chunk.rows)
        context = np.zeros((len(lengths), 0, self.executor.signature.context_size or 0), np.float32)
        for sequence, place in places.items():
            assert isinstance(sequence, ConditionedSequence)
            lengths[place] = sequence.context_length
            if not sequence.computed:
                context = encoder_states(self.executor, np.asarray(sequence.encoder_input())[None])
        return {Role.CONTEXT: context, Role.CONTEXT_LENGTHS: lengths}
