"""Finds a graph's attention, and replaces each with one `ATTEND` node.

That has the attributes `scale`, `softcap` and `causal`. Its mask has four axes, of which the last is whole,
and is boolean or added to the scores. A node that does more than this is left as it is.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from graphbuilder.core.target import MICROSOFT
from graphbuilder.imported.graph import ATTEND, FLOATS, ImportedGraph, Node, Value
from graphbuilder.imported.sizes import ONE, Size, Sizes, canonical, quotient

# What MultiHeadAttention adds to the score of a padded key.
_MASK_FILTER = -10000.0


class _NotAttentionError(Exception):
    pass


def find_attention(graph: ImportedGraph) -> ImportedGraph:
    replacements: dict[Node, list[Node]] = {}
    for node in graph.nodes:
        if node.op in _PATTERNS:
            rewrite = _Rewrite(graph, node)
            try:
                last = _PATTERNS[node.op](rewrite, node)
            except _NotAttentionError:
                continue
            replacements[last] = rewrite.nodes
    return graph.with_nodes([new for node in graph.nodes for new in replacements.get(node, [node])])


def _require(holds: object) -> None:
    if not holds:
        raise _NotAttentionError


class _Rewrite:
    """The nodes that will stand for one attention."""

    def __init__(self, graph: ImportedGraph, node: Node) -> None:
        self.graph, self._name, self.nodes = graph, node.name, list[Node]()

    def add(self, op: str, inputs: Sequence[Value | None], y: Value, **attributes: Any) -> Value:
        self.nodes.append(Node(self._name, op, inputs, [y], attributes))
        return y

    def reshape(self, x: Value, shape: Sizes) -> Value:
        _require(self.graph.knows(y := x.like(shape)))
        return self.add("Reshape", [x], y)

    def transpose(self, x: Value, order: Sequence[int]) -> Value:
        return self.add("Transpose", [x], x.like(x.sizes[axis] for axis in order), perm=list(order))

    def by_head(self, x: Value | None, heads: int | None) -> Value:
        """[batch, heads, tokens, size], from that or from [batch, tokens, heads * size]."""
        _require(x and x.rank in (3, 4) and (heads or x.rank == 4))
        assert x is not None
        if x.rank == 4:
            return x
        _require(size := quotient(x.sizes[2], canonical(heads)))
        return self.transpose(self.reshape(x, (*x.sizes[:2], canonical(heads), size)), (0, 2, 1, 3))

    def mask(self, mask: Value | None, keys: Size, *, broadcasts: bool) -> Value | None:
        """The mask with four axes, or None if it hides nothing."""
        if mask is None or self._shows_all(mask):
            return None
        _require(0 < mask.rank <= 4 and mask.dtype in (*FLOATS, ir.DataType.BOOL))
        mask = mask if mask.rank == 4 else self.reshape(mask, (ONE,) * (4 - mask.rank) + mask.sizes)
        if mask.sizes[3] == keys:
            return mask
        _require(broadcasts and self.graph.knows(whole := mask.like((*mask.sizes[:3], keys))))
        return self.add("Expand", [mask], whole)

    def attend(self, q: Value, k: Value, v: Value, mask: Value | None, y: Value, **attributes: Any) -> None:
        """Gives `y`, whose heads may be merged."""
        _require(
            q.dtype in FLOATS and q.dtype == k.dtype == v.dtype and all(map(self.graph.knows, (q, k, v)))
        )
        _require(all(x.sizes[axis].is_Integer for x in (q, k, v) for axis in (1, 3)))
        _require(q.sizes[0] == k.sizes[0] and k.sizes[:3] == v.sizes[:3] and q.sizes[1] % k.sizes[1] == 0)
        _require(mask is None or all(size in (1, q.sizes[axis]) for axis, size in enumerate(mask.sizes[:3])))
        shape = (*q.sizes[:3], v.sizes[3])
        if y.rank == 4:
            y.shape = shape
            self.add(ATTEND, [q, k, v, mask], y, **attributes)
            return
        y.shape = (shape[0], shape[2], shape[1] * shape[3])
        attended = self.add(ATTEND, [q, k, v, mask], y.like(shape), **attributes)
        self.add("Reshape", [self.transpose(attended, (0, 2, 1, 3))], y)

    def _shows_all(self, mask: Value) -> bool:
        """transformers exports a mask even for a model that has none."""
        while node := self.graph.made_by(mask, "Expand"):
            mask = node.x
        neutral = mask.dtype == ir.DataType.BOOL
        return bool(mask.constant and mask.sizes[-1:] != (0,) and (mask.constant.load() == neutral).all())


def _standard(rewrite: _Rewrite, node: Node) -> Node:
    """ONNX's own op, without a cache."""
    options = node.attributes
    known = {"is_causal", "q_num_heads", "kv_num_heads", "scale", "softcap", "softmax_precision"}
    _require(options.keys() <= {*known, "qk_matmul_output_mode"} and options.get("scale") != 0)
    _require(not any(node.inputs[4:]) and not any(node.outputs[1:]))
    q = rewrite.by_head(node.x, options.get("q_num_heads"))
    k, v = (rewrite.by_head(x, options.get("kv_num_heads")) for x in node.inputs[1:3])
    mask = rewrite.mask(node.input(3), k.sizes[2], broadcasts=False)
    node.y.shape = node.y.shape or node.x.shape
    scale, softcap, causal = options.get("scale"), options.get("softcap") or None, options.get("is_causal")
    rewrite.attend(q, k, v, mask, node.y, scale=scale, softcap=softcap, causal=bool(causal))
    return node


def _multi_head(rewrite: _Rewrite, node: Node) -> Node:
    """onnxruntime's MultiHeadAttention, without a cache."""
    options, (q, k, v, bias, padding, added) = node.attributes, map(node.input, range(6))
    _require(options.keys() <= {"num_heads", "scale", "unidirectional", "mask_filter_value"})
    _require(q and k and v and not any(node.inputs[6:]) and not any(node.outputs[1:]))
    assert q and k and v
    if bias:
        _require(bias.constant and q.rank == k.rank == v.rank == 3)
        q, k, v = _with_bias(rewrite, (q, k, v), bias)
    q, k, v = (rewrite.by_head(x, options.get("num_heads")) for x in (q, k, v))
    if padding:
        _require(padding.rank == 2 and not added)
        added = _padding_bias(rewrite, padding, q, options.get("mask_filter_value", _MASK_FILTER))
    causal = bool(options.get("unidirectional"))
    _require(not causal or q.sizes[2] == k.sizes[2])
    node.y.type, node.y.shape = node.x.type, node.x.shape
    mask = rewrite.mask(added, k.sizes[2], broadcasts=False)
    rewrite.attend(q, k, v, mask, node.y, scale=options.get("scale") or None, softcap=None, causal=causal)
    return node


def _with_bias(rewrite: _Rewrite, projected: Sequence[Value], bias: Value) -> list[Value]:
    assert bias.constant is not None
    _require(all(x.sizes[2].is_Integer for x in projected))
    parts = np.split(bias.constant.load(), np.cumsum([int(x.sizes[2]) for x in projected[:2]]))
    return [
        rewrite.add("Add", [x, Value.of_array(f"{bias.constant.name}.{name}", part)], x.like(x.sizes))
        for x, name, part in zip(projected, "qkv", parts, strict=True)
    ]


def _padding_bias(rewrite: _Rewrite, padding: Value, q: Value, hidden: float) -> Value:
    assert q.dtype is not None
    shaped = rewrite.reshape(padding, (padding.sizes[0], ONE, ONE, padding.sizes[1]))
    is_real = replace(shaped, type=ir.TensorType(ir.DataType.BOOL))
    rewrite.add("Cast", [shaped], is_real, to=int(ir.DataType.BOOL))
    choices = [Value.of_array("", np.array(number, q.dtype.numpy())) for number in (0, hidden)]
    return rewrite.add("Where", [is_real, *choices], q.like(shaped.sizes))


def _decomposed(rewrite: _Rewrite, softmax: Node) -> Node:
    """MatMul, Softmax and MatMul, with any scaling, mask and casts between them."""
    _require(softmax.x.rank in (3, 4) and softmax.axis(-1) == softmax.x.rank - 1)
    scoring, scale, mask = _before_softmax(rewrite, softmax)
    weighing = _after_softmax(rewrite, softmax)
    q, transposed_k, v = scoring.x, scoring.inputs[1], weighing.inputs[1]
    _require(transposed_k and v and q.rank == transposed_k.rank == v.rank == softmax.x.rank)
    assert transposed_k and v
    if q.rank == 3:
        # The heads are part of the batch.
        q, transposed_k, v = (
            rewrite.reshape(x, (x.sizes[0], ONE, *x.sizes[1:])) for x in (q, transposed_k, v)
        )
        mask = (
            rewrite.reshape(mask, (mask.sizes[0], ONE, *mask.sizes[1:])) if mask and mask.rank == 3 else mask
        )
    k = rewrite.transpose(transposed_k, (0, 1, 3, 2))
    _require(k.sizes[1] in (1, q.sizes[1]))
    mask = rewrite.mask(mask, k.sizes[2], broadcasts=True)
    rewrite.attend(q, k, v, mask, weighing.y, scale=scale, softcap=None, causal=False)
    return weighing


def _before_softmax(rewrite: _Rewrite, softmax: Node) -> tuple[Node, float, Value | None]:
    """The MatMul that gives the scores, what they are multiplied by, and the mask that is then applied."""
    scores, scale, mask = softmax.x, 1.0, None
    while True:
        node = rewrite.graph.made_by(scores, "MatMul", "Cast", "Mul", "Div", "Add", "Where")
        _require(node and len(rewrite.graph.consumers[scores]) == 1 and scores.dtype in FLOATS)
        assert node is not None
        if node.op == "MatMul":
            return node, scale, mask
        scores, *others = node.operands
        if node.op in ("Mul", "Div"):
            if node.op == "Mul" and scores.scalar:
                scores, others = others[0], [scores]
            _require(factor := others[0].scalar)
            scale *= float(factor or 1) ** (1 if node.op == "Mul" else -1)
        elif node.op != "Cast":
            _require(mask is None and scale == 1)
            scores, mask = _masked(rewrite, node)


def _masked(rewrite: _Rewrite, node: Node) -> tuple[Value, Value]:
    """The scores that an Add or a Where masks, and that mask."""
    if node.op == "Add":
        a, b = node.operands
        return (a, b) if _holds_scores(rewrite, a) else (b, a)
    condition, chosen, otherwise = node.operands
    if otherwise.scalar == -math.inf:
        return chosen, condition
    _require(chosen.scalar == -math.inf)
    return otherwise, rewrite.add("Not", [condition], condition.like(condition.sizes))


def _holds_scores(rewrite: _Rewrite, value: Value) -> bool:
    node = rewrite.graph.made_by(value, "MatMul", "Cast", "Mul", "Div")
    return bool(node and (node.op == "MatMul" or any(_holds_scores(rewrite, x) for x in node.operands)))


def _after_softmax(rewrite: _Rewrite, softmax: Node) -> Node:
    """The MatMul that weighs the values. Before it, torch zeroes the rows that see no key, as we do."""
    shares = softmax.y
    while True:
        users = {node.op: node for node in rewrite.graph.consumers[shares]}
        _require(len(users) == len(rewrite.graph.consumers[shares]))
        if users.keys() == {"IsNaN", "Where"}:
            condition, zero, kept = users["Where"].operands
            _require(condition is users["IsNaN"].y and zero.scalar == 0 and kept is shares)
            shares = users["Where"].y
            continue
        _require(len(users) == 1 and shares.dtype in FLOATS)
        (node,) = users.values()
        _require(node.x is shares and node.op in ("MatMul", "Cast", "Identity"))
        if node.op == "MatMul":
            return node
        shares = node.y


_PATTERNS: dict[str, Callable[[_Rewrite, Node], Node]] = {
    "Attention": _standard,
    f"{MICROSOFT}.MultiHeadAttention": _multi_head,
    "Softmax": _decomposed,
}
