"""Runs a build whose shapes are fixed, by cutting each pass into pieces and padding those."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphbuilder.core.signature import Role
from graphbuilder.runtime.cache.batch import BatchCache
from graphbuilder.runtime.engine.runner import Chunk, ModelRunner, PassResults
from graphbuilder.runtime.execution.executor import Executor
from graphbuilder.runtime.execution.step import Inputs
from graphbuilder.util.errors import InputError

Arrays = dict[str, NDArray[Any]]
# Where the inputs and outputs that have a step's tokens have them.
_TOKEN_AXES: dict[str, int] = {
    **dict.fromkeys((Role.TOKEN_IDS, Role.TOKEN_TYPES, Role.VECTORS, Role.EMBEDDINGS), 1),
    **dict.fromkeys((Role.MASK, Role.PROBABILITIES), 2),
}


def runner_for(executor: Executor) -> ModelRunner:
    """The runner that suits a graph's shapes."""
    return (FixedShapeRunner if executor.fixed_sizes else ModelRunner)(executor)


class _Joined(Arrays):
    """The outputs of several pieces, as those of one pass."""

    def output(self, role: str) -> NDArray[Any]:
        return self[role]


class FixedShapeRunner(ModelRunner):
    """Takes any chunk. The cache has spare rows, so that each piece can have the graph's batch."""

    def run(self, cache: BatchCache, chunk: Chunk, given: Inputs, shapes: object = None) -> PassResults:
        sizes, results = self.executor.fixed_sizes, _Joined()
        arrays = {role: np.asarray(values) for role, values in given.items()}
        width, positions = sizes.get("seq", chunk.width), arrays.get(Role.LOGIT_POSITIONS)
        wants_more = positions is not None and positions.shape[1] > sizes.get("wanted", positions.shape[1])
        width = min(width, sizes["wanted"]) if wants_more else width
        cache.reserve(max(cache.lengths[chunk.rows.start : chunk.rows.stop]), chunk.width)
        for rows in self._row_groups(cache, chunk):
            # A row that the chunk lacks stands still, and is given a neighbour's inputs.
            places = np.clip(np.array(rows) - chunk.rows.start, 0, len(chunk.rows) - 1)
            is_own = np.isin(rows, chunk.rows)
            for start in range(0, chunk.width, width):
                columns = range(start, min(start + width, chunk.width))
                counts = (np.array(chunk.counts)[places] * is_own - start).clip(0, width)
                if results and not counts.any():
                    continue
                inputs = {role: _piece(role, array, places, columns) for role, array in arrays.items()}
                if wants_more:
                    inputs[Role.LOGIT_POSITIONS] = np.tile(np.arange(len(columns)), (len(rows), 1))
                piece = Chunk(rows, counts.tolist(), sizes.get("seq", len(columns)))
                step = super().run(cache, piece, inputs, [array.shape for array in inputs.values()])
                for role in self.executor.graph.outputs:
                    output = step.output(role)[: len(rows)][is_own]
                    if positions is None:
                        _put_tokens(results, role, output, places[is_own], columns, chunk)
                    else:
                        _put_wanted(results, role, output, places[is_own], columns, positions, wants_more)
        return results

    def _row_groups(self, cache: BatchCache, chunk: Chunk) -> Iterator[range]:
        if (batch := self.executor.fixed_sizes.get("batch")) is None:
            yield chunk.rows
            return
        for first in range(chunk.rows.start // batch * batch, chunk.rows.stop, batch):
            yield range(first, min(first + batch, len(cache.lengths)))

    def _as_declared(self, rows: range, inputs: dict[str, Any]) -> tuple[range, dict[str, Any]]:
        padded = dict(inputs)
        for role, port in self.executor.graph.inputs.items():
            array = np.asarray(inputs[role])
            wanted = [
                dim if isinstance(dim, int) else size
                for dim, size in zip(port.shape, array.shape, strict=True)
            ]
            if role == Role.CONTEXT and array.shape[1] > wanted[1]:
                raise InputError(f"the context has {array.shape[1]} tokens, and this build takes {wanted[1]}")
            array = array[tuple(map(slice, wanted))]
            padded[role] = np.pad(
                array, [(0, new - old) for new, old in zip(wanted, array.shape, strict=True)], "edge"
            )
        return range(rows.start, rows.start + self.executor.fixed_sizes.get("batch", len(rows))), padded


def _piece(role: str, array: NDArray[Any], rows: NDArray[Any], columns: range) -> NDArray[Any]:
    own = array if role == Role.HEAD_MASK else array.take(rows, 0)
    if role == Role.LOGIT_POSITIONS:
        return np.asarray(np.clip(own - columns.start, 0, len(columns) - 1))
    return own.take(columns, _TOKEN_AXES[role]) if role in _TOKEN_AXES else own


def _put_tokens(
    results: Arrays, role: str, output: NDArray[Any], rows: NDArray[Any], columns: range, chunk: Chunk
) -> None:
    """Stores a piece's output for each of its tokens. A classifier's has one for each row instead."""
    if output.ndim == 2:
        results.setdefault(role, np.zeros((len(chunk.rows), output.shape[1]), output.dtype))[rows] = output
        return
    axis = _TOKEN_AXES.get(role, 1)
    shape = [len(chunk.rows), *output.shape[1:axis], chunk.width, *output.shape[axis + 1 :]]
    whole = results.setdefault(role, np.zeros(shape, output.dtype)).swapaxes(1, axis)
    whole[rows, columns.start : columns.stop] = output.swapaxes(1, axis)[
        :, : len(columns), ..., : whole.shape[-1]
    ]


def _put_wanted(
    results: Arrays,
    role: str,
    output: NDArray[Any],
    rows: NDArray[Any],
    columns: range,
    positions: NDArray[Any],
    has_every_column: bool,
) -> None:
    """Stores a piece's output for those of the wanted `positions` that lie in it."""
    whole = results.setdefault(role, np.zeros((*positions.shape, *output.shape[2:]), output.dtype))
    own = positions[rows] - columns.start
    row, place = np.nonzero((own >= 0) & (own < len(columns)))
    whole[rows[row], place] = output[row, own[row, place] if has_every_column else place]
