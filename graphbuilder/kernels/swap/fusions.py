"""The rules for the light nodes between the products, whose overhead counts in a small model."""

import onnx_ir as ir

from graphbuilder.core.graphs import made_by, only_user
from graphbuilder.kernels.swap.editing import (
    DOMAIN,
    FLOAT,
    Swap,
    attributes_of,
    has_only,
    inputs_of,
    is_constant,
    shape_of_constant,
)

# As in csrc/matmul.h.
_MAX_MATRICES = 4
# The output of SkipSimplifiedLayerNormalization that is the sum of its inputs.
_SUM = 3


def join_matmuls(swap: Swap, node: ir.Node) -> None:
    """A Concat of products of one input, as where a weight's rows are stored in two ways."""
    parts = [made_by(value, "MatMul") for value in node.inputs if value and only_user(value, "Concat")]
    ours = [part for part in parts if part and part.domain == DOMAIN and len(part.inputs) == 2]
    if len(ours) == len(node.inputs) <= _MAX_MATRICES and _is_along_last_axis(node):
        x, *others = {part.inputs[0] for part in ours}
        if not others:
            swap.replace(node, "MatMul", [x, *(part.inputs[1] for part in ours)])


def fuse_row_bias(swap: Swap, node: ir.Node) -> None:
    """An Add of one number for each row to a product, as after a centred head."""
    y, bias = node.inputs
    product = made_by(y, "MatMul") if y and only_user(y, "Add") else None
    is_ours = product and product.domain == DOMAIN and len(product.inputs) <= 1 + _MAX_MATRICES
    if product and is_ours and y and y.shape and bias and bias.shape == ir.Shape([*y.shape[:-1], 1]):
        swap.replace(node, "MatMul", [*inputs_of(product, 1 + _MAX_MATRICES), bias])


def fuse_swiglu(swap: Swap, node: ir.Node) -> None:
    """A Mul of silu(gate) and a tensor of the same shape."""
    for activated, up in (node.inputs, node.inputs[::-1]):
        gate = _input_of_silu(activated) if activated and only_user(activated, "Mul") else None
        if gate and up and gate.dtype == up.dtype == FLOAT and _have_one_shape(gate, up):
            split = made_by(gate, "Split")
            are_halves = split and list(split.outputs) == [gate, up] and _is_along_last_axis(split)
            swap.replace(node, "SwiGLU", split.inputs[:1] if split and are_halves else [gate, up])
            return


def swap_rms_norm(swap: Swap, node: ir.Node) -> None:
    x, weight = inputs_of(node, 2)
    options = attributes_of(node, {"epsilon": 1e-5}, axis=-1, stash_type=int(FLOAT))
    if options and has_only(node, inputs=range(2)) and _is_weight_of(x, weight):
        swap.replace(node, "RMSNorm", [x, weight], epsilon=options["epsilon"])


def swap_skip_rms_norm(swap: Swap, node: ir.Node) -> None:
    x, residual, weight = inputs_of(node, 3)
    options, gives_sum = (
        attributes_of(node, {"epsilon": 1e-12}),
        bool(node.outputs[_SUM:] and node.outputs[_SUM].name),
    )
    is_plain = has_only(node, inputs=range(3), outputs=(0, _SUM) if gives_sum else (0,))
    if options and is_plain and x and residual and _have_one_shape(x, residual) and _is_weight_of(x, weight):
        swap.replace(node, "RMSNorm", [x, weight, residual], epsilon=options["epsilon"], gives_sum=gives_sum)


def _is_weight_of(x: ir.Value | None, weight: ir.Value | None) -> bool:
    """Whether `weight` is a constant with a number for each channel of `x`, and both are float32."""
    if not (x and x.dtype == FLOAT and x.shape and weight and is_constant(weight, FLOAT)):
        return False
    return shape_of_constant(weight) == (x.shape[-1],)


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
