"""Generation: picks a token from each sequence's logits, and checks drafts."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphbuilder.core.signature import Role, Task
from graphbuilder.runtime.cache.batch import BatchCache
from graphbuilder.runtime.cache.pool import SequenceCache
from graphbuilder.runtime.engine.grammar import Constraint, GrammarCompiler
from graphbuilder.runtime.engine.runner import Chunk, ModelRunner
from graphbuilder.runtime.engine.sampler import likeliest
from graphbuilder.runtime.engine.sampling_params import SamplingParams
from graphbuilder.runtime.engine.sequence import GenerationSequence, Output
from graphbuilder.runtime.execution.executor import Executor
from graphbuilder.runtime.execution.step import Inputs
from graphbuilder.runtime.inputs.token_inputs import with_token_inputs
from graphbuilder.text.chat import Messages
from graphbuilder.text.output import OutputProcessor
from graphbuilder.text.prompts import Prompt, encode_prompt
from graphbuilder.text.tokenizer import Tokenizer, tokenizer_from
from graphbuilder.util.errors import Error, InputError, NumericError

# In place of a token, where the logits are not finite. A graph's `next_token` gives it too.
_NO_TOKEN = -1
NO_TOOL_FORMAT = "this model's chat template has no format of tool calls that graphbuilder knows"
_REFUSALS = {
    Task.EMBED: "this build is an encoder: it can embed and rerank texts, but not generate them",
    Task.TENSORS: "this build is a layer, not a language model: it takes tensors, not a prompt",
    Task.FUNCTION: "this build is a function, not a language model: it takes arrays, not a prompt",
}


class GenerationTask:
    """Turns prompts into sequences, and runs them for an engine."""

    def __init__(self, executor: Executor) -> None:
        if refusal := _REFUSALS.get(executor.signature.task):
            raise InputError(refusal)
        self.executor = executor
        self._graph_picks = Role.NEXT_TOKEN in executor.graph.outputs

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return tokenizer_from(self.executor.side_files)

    @cached_property
    def _grammars(self) -> GrammarCompiler:
        return GrammarCompiler(self.tokenizer, self.executor.signature.input_vocabulary)

    def encode(self, prompt: str | Messages, params: SamplingParams, *, chat: bool = True) -> Prompt:
        if params.functions and not self.tokenizer.output_format.tools:
            logging.getLogger("graphbuilder").warning(
                "note: %s, so a call comes back as text", NO_TOOL_FORMAT
            )
        return encode_prompt(self.tokenizer, prompt, chat, params.for_template)

    def sequence(
        self, prompt: Prompt, params: SamplingParams, index: int = 0, *, with_text: bool = True
    ) -> GenerationSequence:
        parts = self._text_parts(prompt, params, with_text)
        return GenerationSequence(self.executor.manifest, prompt, params, index, *parts)

    def sequences(
        self, prompts: Sequence[Prompt], params: SamplingParams, *, with_text: bool = True
    ) -> list[GenerationSequence]:
        """A sequence for each of a call's prompts, with its share of the call's token inputs."""
        whole = with_token_inputs(prompts, self.executor.signature, params.token_inputs)
        return [self.sequence(each, params, index, with_text=with_text) for index, each in enumerate(whole)]

    def _text_parts(
        self, prompt: Prompt, params: SamplingParams, with_text: bool
    ) -> tuple[OutputProcessor | None, Constraint | None]:
        processor = None
        if with_text:
            one_call = params.parallel_tool_calls in (False, 0)
            processor = OutputProcessor(
                self.tokenizer, prompt, params.stops, params.functions, one_call=one_call
            )
        return processor, self._grammars.constraint(params, prompt) if params.is_constrained else None

    def split(
        self, runner: ModelRunner, batch: Mapping[GenerationSequence, int]
    ) -> Iterator[dict[GenerationSequence, int]]:
        owners: dict[BatchCache, dict[int, GenerationSequence]] = defaultdict(dict)
        for sequence in batch:
            owners[_cache(sequence).batch][_cache(sequence).row] = sequence
        for cache, by_row in owners.items():
            for rows in runner.group_rows(cache, {row: batch[each] for row, each in by_row.items()}):
                yield {by_row[row]: batch[by_row[row]] for row in rows}

    def run(self, runner: ModelRunner, group: Mapping[GenerationSequence, int]) -> list[Output]:
        results = self._forward(runner, group)
        outputs, position = [], 0
        # A sequence goes on to its next position while it picks the tokens of its draft. Every token is so
        # picked from the model's own logits, and sampling keeps its distribution.
        while results:
            picked = self._pick({sequence: result[position] for sequence, result in results.items()})
            for sequence, token in picked.items():
                result = results[sequence][position]
                if token == _NO_TOKEN:
                    _cache(sequence).spoil()
                    outputs.append(sequence.output(self.executor.not_finite()))
                elif sequence.uncomputed <= 0:
                    outputs.append(_append(sequence, token, result))
                    if outputs[-1].result is None and sequence.draft[position : position + 1] == [token]:
                        continue
                    _settle_draft(sequence, position, is_alone=len(group) == 1)
                del results[sequence]
            position += 1
        return outputs

    def _forward(
        self, runner: ModelRunner, group: Mapping[GenerationSequence, int]
    ) -> dict[GenerationSequence, NDArray[Any]]:
        """Each sequence's logits after its last token and each of its draft, or the graph's own picks."""
        cache = _cache(next(iter(group))).batch
        chunk = self._chunk(runner, group)
        needed = {each: count if each.scores_prompt else 1 + len(each.draft) for each, count in group.items()}
        wanted = range(max(needed.values()))
        ids, positions = [list[int]() for _ in chunk.rows], [[0] * len(wanted) for _ in chunk.rows]
        places = {each: _cache(each).row - chunk.rows.start for each in group}
        for sequence, count in group.items():
            start, last = sequence.computed, count - 1
            cache.token_values.write(_cache(sequence).row, 0, sequence.token_inputs)
            ids[places[sequence]] = sequence.input_ids[start : start + count] + sequence.draft
            positions[places[sequence]] = [min(count - needed[sequence] + i, last) for i in wanted]
        # The logits can then stay on the GPU.
        takes_picks = self._graph_picks and not any(each.needs_logits for each in group)
        role = Role.NEXT_TOKEN if takes_picks else Role.LOGITS
        results = runner.run_tokens(cache, chunk, ids, positions, [role], self._other_inputs(chunk, places))
        own = {sequence: results[place, : needed[sequence]] for sequence, place in places.items()}
        for sequence in [each for each in group if each.scores_prompt]:
            sequence.score_prompt(sequence.computed - group[sequence], own[sequence])
            own[sequence] = own[sequence][-1:]
        return own

    def _chunk(self, runner: ModelRunner, group: Mapping[GenerationSequence, int]) -> Chunk:
        counts = {_cache(each).row: count for each, count in group.items()}
        return runner.chunk_of(_cache(next(iter(group))).batch, counts)

    def _other_inputs(self, chunk: Chunk, places: Mapping[GenerationSequence, int]) -> Inputs:
        """A pass's inputs besides its tokens. `places` are its sequences' rows in it."""
        return {}

    def _pick(self, results: Mapping[GenerationSequence, NDArray[Any]]) -> dict[GenerationSequence, int]:
        """Each sequence's next token, which is the same on every rank."""
        tokens = [self._token(sequence, result) for sequence, result in results.items()]
        if self.executor.world.processes > 1:
            tokens = self.executor.world.from_first_rank(np.array(tokens, np.int64)).tolist()
        return dict(zip(results, tokens, strict=True))

    def _token(self, sequence: GenerationSequence, result: NDArray[Any]) -> int:
        checks = self.executor.check_finite
        if result.dtype == np.int64:
            # A faulty device can give any number, and the next step would look it up unchecked.
            is_token = 0 <= result[0] < self.executor.signature.input_vocabulary
            return int(result[0]) if is_token else _NO_TOKEN if checks else 0
        logits = result if checks else np.nan_to_num(result)
        try:
            # In the middle of a prompt, the logits are only checked.
            return likeliest(logits) if sequence.uncomputed > 0 else sequence.pick(logits)
        except NumericError:
            return _NO_TOKEN


def _cache(sequence: GenerationSequence) -> SequenceCache:
    assert sequence.cache is not None
    return sequence.cache


def _append(sequence: GenerationSequence, token: int, result: NDArray[Any]) -> Output:
    """Adds a token. A grammar that fails ends only its own sequence."""
    try:
        return sequence.append(token, result if sequence.needs_logits else None)
    except Error as error:
        return sequence.output(error)


def _settle_draft(sequence: GenerationSequence, accepted: int, *, is_alone: bool) -> None:
    """Takes the rejected tokens of a draft out of the cache, and proposes the next draft."""
    if sequence.draft:
        _cache(sequence).trim(sequence.computed - len(sequence.draft) + accepted)
    sequence.propose(accepted, is_alone=is_alone)
    if not sequence.is_decoding:
        # A recurrent state went back to before the draft, and must take the accepted tokens again.
        sequence.draft = []
