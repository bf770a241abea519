"""Finds the first node of an imported file whose result a build gets wrong."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import cast

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from graphbuilder.core.annotations import NodeProbe
from graphbuilder.core.sharding import SEQUENCE_AXES, Mesh
from graphbuilder.reference.interface import Array
from graphbuilder.runtime.tasks.function import Arrays, free_sizes, run_step
from graphbuilder.verification.first_process import on_first_process
from graphbuilder.verification.report import StepError, relative_error
from graphbuilder.verification.under_test.builds import BuildUnderTest

# So many of the file's tensors are held at a time.
_TENSORS_AT_ONCE = 256


def first_divergence(
    build: BuildUnderTest, original: Callable[[list[str]], Arrays], inputs: Arrays, tolerance: float
) -> StepError | None:
    """The earliest node at which any rank's part is too far off.

    `original` gives the file's tensors by name.
    """
    world, probes = build.world, build.node_probes()
    order = list(dict.fromkeys(world.exchange("listing nodes", [p.original for p in probes[min(probes)]])[0]))
    for start in range(0, len(order), _TENSORS_AT_ONCE):
        names = order[start : start + _TENSORS_AT_ONCE]
        expected = on_first_process(world, partial(original, names))
        wanted = {rank: [p for p in own if p.original in expected] for rank, own in probes.items()}
        errors = [
            (names.index(name), error) for name, error in _errors(build, wanted, expected, inputs, tolerance)
        ]
        wrong = [each for own in world.exchange("comparing nodes", errors) for each in own]
        if wrong:
            return min(wrong, key=lambda each: (each[0], -each[1].error))[1]
    return None


def _errors(
    build: BuildUnderTest,
    probes: Mapping[int, list[NodeProbe]],
    expected: Arrays,
    inputs: Arrays,
    tolerance: float,
) -> Iterator[tuple[str, StepError]]:
    executor = build.exposing({rank: [probe.value for probe in own] for rank, own in probes.items()})
    sizes = free_sizes(build.graph.inputs, inputs) | build.manifest.options.fixed_sizes
    for program, binding in zip(executor.programs, run_step(executor, inputs).bindings, strict=True):
        mesh = build.manifest.options.mesh(program.rank)
        for probe in (probe for probe in probes[program.rank] if probe.value in binding.values):
            whole = expected[probe.original].astype(np.float64)
            actual, wanted = _matched(probe, binding.values[probe.value].read(), whole, mesh, sizes)
            # A mask holds infinities on purpose.
            if actual.shape == wanted.shape:
                actual, wanted = (np.where(actual == wanted, 0, x) for x in (actual, wanted))
            error = relative_error(actual, wanted, np.abs(whole[np.isfinite(whole)]).max(initial=0))
            if error > tolerance:
                yield probe.original, StepError(program.rank, None, f"node {probe.node}", error, tolerance)


def _matched(
    probe: NodeProbe, own: Array, whole: Array, mesh: Mesh, sizes: Mapping[str, int]
) -> tuple[Array, Array]:
    """The rank's real entries, and the same entries of the whole."""
    if probe.part_axis is not None:
        whole = whole.take(np.concatenate([np.arange(*run) for run in probe.part]), probe.part_axis)
    if (axis := probe.split_axis) is None:
        return own, whole
    segments = [
        [cast(int, ir.SymbolicDim(text).evaluate(sizes)) for text in segment] for segment in probe.segments
    ]
    positions = _positions(segments, whole.shape[axis], mesh.index(*SEQUENCE_AXES), mesh.size(*SEQUENCE_AXES))
    if len(positions) != own.shape[axis]:
        return own, whole
    return own.compress(positions >= 0, axis), whole.take(positions[positions >= 0], axis)


def _positions(segments: list[list[int]], length: int, rank: int, ranks: int) -> NDArray[np.int64]:
    """The position of each entry that a rank holds, or -1 for padding."""
    positions, start = [], 0
    while start < length:
        for count, unit in segments:
            share = -(-count // ranks) * unit
            own = np.arange(rank * share, (rank + 1) * share)
            positions.append(np.where(own < count * unit, start + own, -1))
            start += count * unit
    return np.concatenate(positions)
