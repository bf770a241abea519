"""Generation from a context, which another of the build's graphs makes of the prompt."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from graphbuilder.core.signature import SPECTROGRAM, Role
from graphbuilder.core.weights import Floats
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
from graphbuilder.runtime.tasks.generate import GenerationTask
from graphbuilder.runtime.tasks.vision_language import VisionLanguageTask
from graphbuilder.runtime.tasks.whole import run_graph
from graphbuilder.text.prompts import Prompt
from graphbuilder.util.errors import InputError, OptionError

# Sequences that start together have their contexts made together, up to so many tokens.
_CONTEXT_TOKENS_AT_ONCE = 1 << 13


def generation_task(executor: Executor) -> GenerationTask:
    if executor.signature.images and executor.signature.takes_tokens:
        return VisionLanguageTask(executor)
    return (ConditionedTask if executor.signature.is_conditioned else GenerationTask)(executor)


class ConditionedSequence(GenerationSequence):
    """An answer to a `source`, which becomes a context of `context_length` tokens."""

    def __init__(self, source: ArrayLike, context_length: int, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.source, self.context_length = source, context_length

    def upstream_input(self) -> ArrayLike:
        """Its row of the input of the graph that makes the context."""
        return self.source

    def _completion(self, reason: FinishReason) -> Completion:
        return replace(super()._completion(reason), prompt_tokens=self.context_length)


class ConditionedTask(GenerationTask):
    """Generation in which the prompt becomes the context, and the answer begins at a start token."""

    def sequence(
        self, prompt: Prompt, params: SamplingParams, index: int = 0, *, with_text: bool = True
    ) -> GenerationSequence:
        signature, count = self.executor.signature, len(prompt.tokens)
        if signature.speech:
            raise InputError("this model takes audio, and no prompt: use transcribe, or run --audio")
        if params.prompt_logprobs is not None:
            raise OptionError("this model's prompt becomes its context, and has no log-probabilities")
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
        """Splits a step.

        First steps share a pass only in adjacent rows: it writes each row's context.
        """
        starting = {each: count for each, count in batch.items() if not each.computed}
        yield from super().split(runner, {each: count for each, count in batch.items() if each.computed})
        most = max(_CONTEXT_TOKENS_AT_ONCE // (self.executor.signature.context_length or 1), 1)
        for group in super().split(runner, starting):
            by_row = sorted(
                ((each.cache.row, each) for each in group if each.cache), key=lambda pair: pair[0]
            )
            for _, run in groupby(enumerate(by_row), lambda pair: (pair[1][0] - pair[0], pair[0] // most)):
                yield {each: group[each] for _, (_, each) in run}

    def _chunk(self, runner: ModelRunner, group: Mapping[GenerationSequence, int]) -> Chunk:
        first = next(iter(group))
        if first.computed or first.cache is None:
            return super()._chunk(runner, group)
        return Chunk(
            range(first.cache.row, first.cache.row + len(group)), [*group.values()], max(group.values())
        )

    def _other_inputs(self, chunk: Chunk, places: Mapping[GenerationSequence, int]) -> Inputs:
        sequences = [each for each in places if isinstance(each, ConditionedSequence)]
        lengths = [1] * len(chunk.rows)
        for sequence in sequences:
            lengths[places[sequence]] = sequence.context_length
        context = np.zeros((len(lengths), 0, self.executor.signature.context_size or 0), np.float32)
        if not sequences[0].computed:
            context = self._contexts([np.asarray(each.upstream_input()) for each in sequences])
        return {Role.CONTEXT: context, Role.CONTEXT_LENGTHS: lengths}

    def _contexts(self, rows: Sequence[Any]) -> Floats:
        upstream, output = self.executor.source_of(Role.CONTEXT)
        if not upstream.signature.takes_tokens:
            return run_graph(upstream, {SPECTROGRAM: rows})[output]
        lengths = list(map(len, rows))
        padded = [np.pad(row, (0, max(lengths) - len(row))) for row in rows]
        return run_graph(upstream, {"input_ids": padded, "lengths": lengths})[output]
