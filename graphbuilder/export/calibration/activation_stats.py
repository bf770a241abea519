"""Runs a model in floats a layer at a time, to see what its matrices and caches are given."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphbuilder.core.options import Options
from graphbuilder.core.signature import Role
from graphbuilder.core.weights import Floats
from graphbuilder.export.graphs import trace_rank
from graphbuilder.folder.protos import read_model
from graphbuilder.models import Definition
from graphbuilder.quantization.policy import with_storage
from graphbuilder.runtime.backends.cpu import HOST
from graphbuilder.runtime.execution.program import Binding, Program
from graphbuilder.runtime.execution.sessions import Settings
from graphbuilder.tracing.graph import Graph
from graphbuilder.tracing.model_scope import CachePlace
from graphbuilder.util.errors import NumericError
from graphbuilder.util.progress import progress

# Inputs are multiplied with themselves so many tokens at a time.
_TOKENS_AT_ONCE = 2048


@dataclass
class LayerStats:
    """What one layer was given. `moments` has the sum of x.T @ x, by the matrices that share each x."""

    moments: dict[tuple[str, ...], Floats] = field(default_factory=dict)
    # Each row's keys and values [kv_heads, tokens, head_dim].
    caches: dict[CachePlace, list[list[Floats]]] = field(default_factory=dict)
    rotary_pairs: dict[int, set[tuple[int, int]]] = field(default_factory=dict)


class _Relay:
    """Stands in for the other stages of a pipeline: each receives what the one before it sent."""

    takes_device_buffers = False

    def __init__(self, rank: int) -> None:
        self.rank = rank
        # One row's tensors, oldest first.
        self.queue: list[NDArray[np.uint8]] = []

    def start_send(self, label: str, peer: int, buffer: Any) -> "_Relay":
        if peer > self.rank:
            self.queue.append(buffer.copy())
        return self

    def start_receive(self, label: str, peer: int, buffer: Any) -> "_Relay":
        if peer < self.rank:
            buffer[:] = self.queue.pop(0)
        return self

    def wait(self) -> None:
        pass


def collect_stats(
    model: Definition, rows: Sequence[NDArray[Any]], scratch: Path, *, moments: bool
) -> Iterator[LayerStats]:
    """Each layer's statistics in turn. A layer is a pipeline stage, so only one is in memory at a time."""
    weights = with_storage(model.weights, Options(), {})
    layers = trace_rank(model, weights, Options(), 0).facts.layers
    # The embedding and the head are as large as a layer, so they get stages too.
    options = Options(pp=len(layers) + 2, stage_layers=(0, *[1] * len(layers), 0)) if layers else Options()
    relayed: list[list[NDArray[np.uint8]]] = [[] for _ in rows]
    with progress("Calibrating", options.pp) as advance:
        for stage in range(options.pp):
            graph = trace_rank(model, weights, options, stage)
            taps = _tap_matrix_inputs(graph) if moments else {}
            graph.save(path := scratch / "stage.onnx")
            relay: Any = _Relay(stage)
            program, stats = (
                Program(read_model(path), path, Settings(), relay),
                LayerStats(rotary_pairs=graph.facts.rotary_pairs),
            )
            waiting: dict[str, list[Floats]] = {name: [] for name in taps}
            for index, row in enumerate(rows):
                relay.queue = relayed[index]
                values = _run(program, graph, row, every_position=moments)
                for cache in (cache for cache in graph.facts.caches if cache.kind == "self" and not moments):
                    stats.caches.setdefault(graph.facts.cache_places[cache.index], []).append(
                        [values[name].read()[0] for name, _ in cache.names()]
                    )
                for name, inputs in waiting.items():
                    inputs.append(values[name].read().reshape(-1, values[name].shape[-1]).copy())
                    if sum(map(len, inputs)) >= _TOKENS_AT_ONCE or index == len(rows) - 1:
                        _add_moments(stats, taps[name], np.concatenate(inputs))
                        inputs.clear()
            del program, values
            yield stats
            advance(1)


def _tap_matrix_inputs(graph: Graph) -> dict[str, tuple[str, ...]]:
    """Makes each matrix's input an output. Gives the weights that multiply each, by the output's name."""
    sharers: dict[Any, list[str]] = {}
    for name, x in graph.facts.matrix_inputs.items():
        sharers.setdefault(x.value, []).append(name)
    for index, names in enumerate(sharers.values()):
        graph.output(f"tap{index}", graph.facts.matrix_inputs[names[0]])
    return {f"tap{index}": tuple(names) for index, names in enumerate(sharers.values())}


def _add_moments(stats: LayerStats, names: tuple[str, ...], inputs: Floats) -> None:
    if not np.isfinite(inputs).all():
        raise NumericError(f"the model gave NaN or infinity to '{names[0]}' while it was being calibrated")
    if names in stats.moments:
        stats.moments[names] += inputs.T @ inputs
    else:
        stats.moments[names] = inputs.T @ inputs


def _run(program: Program, graph: Graph, row: NDArray[Any], *, every_position: bool) -> dict[str, Any]:
    count = len(row)
    given: dict[str, Any] = {
        Role.TOKEN_IDS: row[None],
        Role.VECTORS: row[None],
        Role.PAST_LENGTHS: [0],
        Role.EVICTED: [0],
        Role.LENGTHS: [count],
        Role.TOTAL_LENGTH: [count],
        Role.LOGIT_POSITIONS: [np.arange(count) if every_position else [0]],
        Role.CONTEXT_LENGTHS: [count],
    }
    buffers = {}
    for name, tensor in graph.inputs.items():
        # Caches start empty, and masks hide nothing.
        shape = [size if isinstance(size, int) else 1 if size == "batch" else count for size in tensor.shape]
        filler = np.zeros if name.startswith(("past", Role.ROTARY_OFFSETS, Role.LOOKAHEAD)) else np.ones
        buffers[name] = HOST.holding(
            np.asarray(given[name] if name in given else filler(shape), tensor.dtype)
        )
    for name, output in (pair for cache in graph.facts.caches for pair in cache.names()):
        buffers[output] = buffers[name]
    (binding := Binding(program, buffers, reusable=False)).run()
    return buffers | binding.values
