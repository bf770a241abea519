"""Turns a rank's collectives into ops of the library, which csrc/ops/collectives.c describes.

Each takes the `done` of the one before, so that onnxruntime cannot reorder them. A ring becomes a Loop.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np
import onnx_ir as ir

from graphbuilder.core.graphs import operands
from graphbuilder.core.signature import Role
from graphbuilder.core.target import COLLECTIVES
from graphbuilder.kernels.swap.editing import DOMAIN, FLOAT, Swap
from graphbuilder.util.errors import DamageError

_INT64, _BOOL, _HALF = ir.DataType.INT64, ir.DataType.BOOL, ir.DataType.FLOAT16
# As in csrc/ranks/link.h.
_LABEL_BYTES = 127


@dataclass(frozen=True)
class PackedRank:
    """Whose graph is being packed. Its steps begin by checking that against the job."""

    rank: int
    ranks: int


def swap_collectives(swap: Swap, packed_rank: PackedRank | None) -> None:
    graph = swap.model.graph
    if not (collectives := [node for node in graph if node.domain == COLLECTIVES]):
        return
    chain = _Chain(swap, graph[0].prepend)
    if packed_rank:
        tokens = next((x for x in graph.inputs if x.name == Role.TOKEN_IDS and x.dtype == _INT64), None)
        tokens = tokens or chain.constant([])
        (chain.done,) = chain.ours("BeginStep", [tokens], 1, rank=packed_rank.rank, ranks=packed_rank.ranks)
    rest, shifts = iter(collectives), dict[ir.Value | None, tuple[ir.Value | None, dict[str, Any]]]()
    for node in rest:
        chain.insert, x, options = node.prepend, node.inputs[0], _attributes(node)
        if node.op_type == "RingStart":
            chain.ring(node, next(rest), options)
            continue
        if node.op_type == "ShiftStart":
            shifts[node.outputs[0]] = x, (options := options | {"shift": len(shifts) + 1})
        elif node.op_type == "ShiftWait":
            x, options = shifts[x]
        y = (
            chain.receive(node, options)
            if node.op_type == "Recv"
            else chain.link(node.op_type, x, options)[0]
        )
        if node.op_type not in ("Send", "ShiftStart"):
            _take_over(node.outputs[0], y)
    if packed_rank:
        chain.insert = graph.append
        chain.ours("EndStep", [chain.done], 1)
    graph.remove([node for node in collectives if node.graph], safe=True)
    swap.model.opset_imports.pop(COLLECTIVES, None)


class _Chain:
    """Emits nodes by `insert`. `done` is the latest collective's."""

    def __init__(self, swap: Swap, insert: Callable[[ir.Node], None]) -> None:
        self._swap, self.insert, self._numbers = swap, insert, count()
        self.done: ir.Value | None = None

    def ours(
        self, op: str, inputs: Sequence[ir.Value | None], outputs: int, **options: Any
    ) -> Sequence[ir.Value]:
        return self._add(self._swap.node(op, inputs, outputs, **options))

    def standard(self, op: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        return self._add(ir.node(op, inputs, attributes))[0]

    def constant(self, values: Any, dtype: ir.DataType = _INT64) -> ir.Value:
        value = self.standard("Constant", value=ir.tensor(np.array(values, dtype.numpy())))
        value.dtype = dtype
        return value

    def link(
        self, op: str, x: ir.Value | None, options: dict[str, Any], more: ir.Value | None = None
    ) -> Sequence[ir.Value]:
        """Adds a collective to the chain, and gives its outputs."""
        has_member = op == "ShiftStart" and more is not None
        # onnxruntime widens some float16 nodes by itself, and might do so at only one end.
        is_half = x is not None and x.dtype == _HALF
        x = self.standard("Cast", x, to=int(FLOAT)) if is_half else x
        y, self.done, *member = self.ours(op, [x, self.done, more], 3 if has_member else 2, **options)
        if is_half:
            y.dtype = FLOAT
        return self.standard("Cast", y, to=int(_HALF)) if is_half else y, self.done, *member

    def receive(self, node: ir.Node, options: dict[str, Any]) -> ir.Value:
        y = node.outputs[0]
        if y.dtype is None or y.shape is None:
            raise DamageError(f"the value '{y.name}' crosses a collective but has no type")
        shape = self.standard(
            "Concat", self.standard("Shape", node.inputs[0]), self.constant([y.shape[-1]]), axis=0
        )
        return self.link("Recv", self.constant([], y.dtype), options, shape)[0]

    def ring(self, start: ir.Node, end: ir.Node, options: dict[str, Any]) -> None:
        """Puts a Loop in the place of the nodes from `start` to `end` that depend on the turn."""
        graph, (held, member, so_far), result = start.graph, start.outputs, end.inputs[0]
        if end.op_type != "RingEnd" or graph is None or result is None:
            raise DamageError(f"{options['label']} does not enclose one run of plain nodes")
        turn, goes_on, earlier = self._value(_INT64, []), self._value(_BOOL, []), self._value(_INT64, [1])
        own_held, own_so_far = (self._value(x.dtype, x.shape) for x in (held, so_far))
        body = ir.Graph([turn, goes_on, own_held, own_so_far, earlier], [], nodes=[], name=f"{end.name}/turn")
        graph.remove(repeated := _dependents(start, end))

        self.insert = end.prepend
        before, self.done = self.done or self.constant([0]), earlier
        self.insert = body.append
        own_member = self.link("ShiftStart", own_held, options, turn)[2]
        body.extend(repeated)
        for old, new in zip((held, member, so_far), (own_held, own_member, own_so_far), strict=True):
            old.replace_all_uses_with(new)
        arrived = self.link("ShiftWait", own_held, options, self.standard("Size", end.inputs[0]))[0]
        carried = (
            self.standard("Identity", goes_on),
            arrived,
            self.standard("Identity", end.inputs[0]),
            self.done,
        )
        for value, like in zip(carried, body.inputs[1:], strict=True):
            value.type, value.shape = like.type, like.shape
        body.outputs.extend(carried)

        self.insert = end.prepend
        is_filled = self.standard("Min", self.standard("Size", start.inputs[0]), self.constant(1))
        turns = self.standard("Mul", is_filled, self.constant(len(options["group"])))
        inputs = [turns, self.constant(True, _BOOL), *start.inputs, before]
        _, merged, self.done = self._add(ir.node("Loop", inputs, {"body": body}, num_outputs=3))
        _take_over(end.outputs[0], merged)

    def _name(self, what: str) -> str:
        return f"{DOMAIN}/{what}{next(self._numbers)}"

    def _value(self, dtype: ir.DataType | None, shape: Any) -> ir.Value:
        return ir.val(self._name("carried"), dtype, shape)

    def _add(self, node: ir.Node) -> Sequence[ir.Value]:
        node.name = self._name(node.op_type)
        for index, value in enumerate(node.outputs):
            value.name = f"{node.name}/{index}"
        self.insert(node)
        return node.outputs


def _attributes(node: ir.Node) -> dict[str, Any]:
    scope = str(node.name).rpartition("/")[0]
    label = (f"{node.op_type} in {scope}" if scope else node.op_type).encode()[:_LABEL_BYTES]
    return {name: each.value for name, each in node.attributes.items()} | {
        "label": label.decode(errors="ignore")
    }


def _take_over(old: ir.Value, new: ir.Value) -> None:
    """Makes `new` stand for `old`, under its name."""
    old.replace_all_uses_with(new, replace_graph_outputs=True)
    new.name, new.type, new.shape, old.name = old.name, old.type, old.shape, f"{old.name}/replaced"


def _dependents(start: ir.Node, end: ir.Node) -> list[ir.Node]:
    """The nodes between the two that use the results of `start`, directly or not."""
    assert start.graph is not None
    nodes, derived, found = list(start.graph), set(start.outputs), []
    for node in nodes[nodes.index(start) + 1 : nodes.index(end)]:
        if not derived.isdisjoint(operands(node)):
            derived.update(node.outputs)
            found.append(node)
    return found
