"""The rules that make one node of several."""

import onnx_ir as ir

from graphbuilder.kernels.swap.editing import DOMAIN, FLOAT, Swap, made_by, only_user

# As in csrc/matmul.h.
_MAX_MATRICES = 4


def join_matmuls(swap: Swap, node: ir.Node) -> None:
    """A Concat of products of one input, as where a weight's rows are stored in two ways."""
    parts = [made_by(value, "MatMul") for value in node.inputs if value and only_user(value, "Concat")]
    ours = [part for part in parts if part and part.domain == DOMAIN and len(part.inputs) == 2]
    if len(ours) == len(node.inputs) <= _MAX_MATRICES and _is_along_last_axis(node):
        x, *others = {part.inputs[0] for part in ours}
        if not others:
            swap.replace(node, "MatMul", [x, *(part.inputs[1] for part in ours)])


def fuse_swiglu(swap: Swap, node: ir.Node) -> None:
    """A Mul of silu(gate) and a tensor of the same shape."""
    for activated, up in (node.inputs, node.inputs[::-1]):
        gate = _input_of_silu(activated) if activated and only_user(activated, "Mul") else None
        if gate and up and gate.dtype == up.dtype == FLOAT and _have_one_shape(gate, up):
            split = made_by(gate, "Split")
            are_halves = split and list(split.outputs) == [gate, up] and _is_along_last_axis(split)
            swap.replace(node, "SwiGLU", split.inputs[:1] if split and are_halves else [gate, up])
            return


def _input_of_silu(value: ir.Value) -> ir.Value | None:
    if (gelu := made_by(value, "QuickGelu")) and gelu.attributes.get_float("alpha") == 1:
        return gelu.inputs[0]
    if product := made_by(value, "Mul"):
        for x, factor in (product.inputs, product.inputs[::-1]):
            if (sigmoid := made_by(factor, "Sigmoid")) and sigmoid.inputs[0] is x:
                return x
    return None


def _have_one_shape(a: ir.Value, b: ir.Value) -> bool:
    return bool(a.shape and a.shape == b.shape and not a.shape.has_unknown_dim())


def _is_along_last_axis(node: ir.Node) -> bool:
    axis, shape = node.attributes.get_int("axis"), node.outputs[0].shape
    return axis == -1 or (shape is not None and axis == len(shape) - 1)
