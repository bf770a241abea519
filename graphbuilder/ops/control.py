"""Branches and loops, for lowerings."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from graphbuilder.core.dims import evaluated
from graphbuilder.core.dtypes import BOOL, INT64
from graphbuilder.core.regions import Kind
from graphbuilder.core.target import Capability, Feature
from graphbuilder.ops.checks import graph_of
from graphbuilder.ops.shapes import gather, size, stack
from graphbuilder.tracing.tensor import Tensor

Branch = Callable[[], Sequence[Tensor]]
# Gives a sequence's current entry.
Entry = Callable[[], Tensor]


def branch(condition: Tensor, then: Branch, otherwise: Branch) -> list[Tensor]:
    """An If whose branches compute the same, each where it is quick.

    `otherwise` must be right in every case. It gives the results their types, and is all that a target
    without control flow gets.
    """
    graph = graph_of("branch", condition)
    if not graph.target.has(Capability.CONTROL_FLOW):
        return list(otherwise())
    (then_body, _), (else_body, types) = graph.subgraph(then), graph.subgraph(otherwise)
    results = graph.emit_many(
        "If", [condition], types, unique=True, then_branch=then_body, else_branch=else_body
    )
    graph.region(Kind.EQUAL_BRANCHES, results[0], {"condition": condition})
    return results


def redone_if(is_needed: Tensor, result: Tensor, redo: Callable[[], Tensor]) -> Tensor:
    """`redo()`, which `result` equals unless `is_needed`. A GPU, which cannot ask cheaply, always redoes."""
    graph = graph_of("redone_if", result)
    if graph.target.is_gpu or not graph.target.has(Capability.CONTROL_FLOW):
        return redo()
    (again, types), (kept, _) = graph.subgraph(lambda: [redo()]), graph.subgraph(lambda: [result])
    return graph.emit_many("If", [is_needed], types, unique=True, then_branch=again, else_branch=kept)[0]


def scan(body: Callable[..., Tensor], *sequences: Tensor) -> Tensor:
    """`body` of each entry of the sequences' first axis in turn, stacked along that axis."""
    return _loop(lambda entries: [body(*(entry() for entry in entries))], [], sequences)[0]


def fold(body: Callable[[Sequence[Entry], Tensor], Tensor], start: Tensor, *sequences: Tensor) -> Tensor:
    """`body(entries, so_far)` for each place on the sequences' first axis in turn, from `start`."""
    return _loop(lambda entries, so_far: [body(entries, so_far)], [start], sequences)[0]


def recur(body: Callable[..., Sequence[Tensor]], start: Tensor, *sequences: Tensor) -> list[Tensor]:
    """The last state and the stacked results, where `body(state, *entries)` gives the next of each."""
    target = start.graph.target
    count = evaluated(sequences[0].shape[0], target.shapes)
    if isinstance(count, int) and not target.has(Capability.CONTROL_FLOW):
        results = []
        for place in range(count):
            start, result = body(start, *(x[place] for x in sequences))
            results.append(result)
        # Its first axis has a name, which stands for that count.
        stacked = stack(results)
        return [start, replace(stacked, shape=(sequences[0].shape[0], *stacked.shape[1:]), origin=None)]
    return _loop(lambda entries, state: body(state, *(entry() for entry in entries)), [start], sequences)


def _loop(
    body: Callable[..., Sequence[Tensor]], state: Sequence[Tensor], sequences: Sequence[Tensor]
) -> list[Tensor]:
    """Emits a Scan, which reads each entry in place, or a Loop, which copies it where it is asked for.

    The body gives the next state, and then what is stacked.
    """
    graph, count = graph_of("scan", sequences[0]), sequences[0].shape[0]
    carried = [(x.dtype, x.shape) for x in state]

    def scanned(*given: Tensor) -> Sequence[Tensor]:
        return body([partial(lambda x: x, x) for x in given[len(state) :]], *given[: len(state)])

    def indexed(index: Tensor, going_on: Tensor, *given: Tensor) -> list[Tensor]:
        return [going_on, *body([partial(gather, x, index) for x in sequences], *given)]

    if graph.target.has(Feature.SCAN):
        op, inputs = "Scan", [*state, *sequences]
        step, types = graph.subgraph(scanned, *carried, *((x.dtype, x.shape[1:]) for x in sequences))
    else:
        op, inputs = (
            "Loop",
            [graph.emit("Squeeze", [size(count)], INT64, ()), graph.constant(True, BOOL), *state],
        )
        step, (_, *types) = graph.subgraph(indexed, (INT64, ()), (BOOL, ()), *carried)
    results = [*types[: len(state)], *((dtype, (count, *shape)) for dtype, shape in types[len(state) :])]
    scan_inputs = len(sequences) if op == "Scan" else None
    return graph.emit_many(op, inputs, results, unique=True, body=step, num_scan_inputs=scan_inputs)
