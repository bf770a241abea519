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
    made_by_ours,
    shape_of_constant,
)

# As in csrc/matmul.h.
_MAX_MATRICES = 4
_ROW_BIASES, _RESIDUAL = 1 + _MAX_MATRICES, 2 + _MAX_MATRICES
# GELU's two forms go by their `approximate`.
_ACTIVATIONS = {"relu": 1, "silu": 2, "none": 3, "tanh": 4}
# The output of a Skip norm that is the sum of its inputs.
_SUM = 3


def join_matmuls(swap: Swap, node: ir.Node) -> None:
    """A Concat of products of one input, as where a weight's rows are stored in two ways."""
    parts = [made_by(value, "MatMul") for value in node.inputs if value and only_user(value, "Concat")]
    ours = [part for part in parts if part and part.domain == DOMAIN and len(part.inputs) == 2]
    if len(ours) == len(node.inputs) <= _MAX_MATRICES and _is_along_last_axis(node):
        x, *others = {part.inputs[0] for part in ours}
        if not others:
            swap.replace(node, "MatMul", [x, *(part.inputs[1] for part in ours)])


def fuse_addition(swap: Swap, node: ir.Node) -> None:
    """An Add to a product: of a residual, or of one number for each row, as after a centred head."""
    for y, other in (node.inputs, node.inputs[::-1]):
        if not (y and y.shape and other and other is not y and (product := _open_product(y, node))):
            continue
        is_row_bias = other.shape == ir.Shape([*y.shape[:-1], 1]) and not y.shape.has_unknown_dim()
        if _have_one_shape(y, other):
            swap.replace_like(node, product, [*inputs_of(product, _RESIDUAL), other])
        elif is_row_bias and len(product.inputs) <= _ROW_BIASES and "activation" not in product.attributes:
            swap.replace_like(node, product, [*inputs_of(product, _ROW_BIASES), other])
        else:
            continue
        return


def fuse_activation(swap: Swap, node: ir.Node) -> None:
    """A Relu, a GELU or a SiLU of a product."""
    if node.op_type in ("Mul", "QuickGelu"):
        x, name = _input_of_silu(node.outputs[0]), "silu"
    else:
        x = node.inputs[0] if has_only(node, inputs=[0]) else None
        usual = {"Relu": "relu", "Gelu": "none", "FastGelu": "tanh"}[node.op_type]
        name = node.attributes.get_string("approximate", usual)
    readers = [node, *filter(None, (made_by(value, "Sigmoid") for value in node.inputs))]
    product = _open_product(x, *readers) if x and name in _ACTIVATIONS else None
    if product and "activation" not in product.attributes:
        swap.replace_like(node, product, product.inputs, activation=_ACTIVATIONS[name])


def _open_product(y: ir.Value, *readers: ir.Node) -> ir.Node | None:
    """Our MatMul that makes `y` for these nodes alone, if it has no residual yet."""
    product = made_by_ours(y, "MatMul")
    is_alone = not y.is_graph_output() and all(use.node in readers for use in y.uses())
    is_here = product and all(reader.graph is product.graph for reader in readers)
    return product if product and is_alone and is_here and len(product.inputs) <= _RESIDUAL else None


def fuse_swiglu(swap: Swap, node: ir.Node) -> None:
    """A Mul of silu(gate) and a tensor of the same shape."""
    for activated, up in (node.inputs, node.inputs[::-1]):
        gate = _input_of_silu(activated) if activated and only_user(activated, "Mul") else None
        if gate and up and gate.dtype == up.dtype == FLOAT and _have_one_shape(gate, up):
            split = made_by(gate, "Split")
            are_halves = split and list(split.outputs) == [gate, up] and _is_along_last_axis(split)
            swap.replace(node, "SwiGLU", split.inputs[:1] if split and are_halves else [gate, up])
            return


def swap_norm(swap: Swap, node: ir.Node) -> None:
    """An RMS norm, or a layer norm that has a bias."""
    op, count = ("LayerNorm", 3) if node.op_type == "LayerNormalization" else ("RMSNorm", 2)
    x, weight, *bias = inputs_of(node, count)
    options = attributes_of(node, {"epsilon": 1e-5}, axis=-1, stash_type=int(FLOAT))
    if options and has_only(node, inputs=range(count)) and all(_is_weight_of(x, w) for w in (weight, *bias)):
        swap.replace(node, op, [x, weight, None, *bias] if bias else [x, weight], epsilon=options["epsilon"])


def swap_skip_norm(swap: Swap, node: ir.Node) -> None:
    """The same norms, of a sum."""
    op, count = ("LayerNorm", 4) if node.op_type == "SkipLayerNormalization" else ("RMSNorm", 3)
    x, residual, weight, *bias = inputs_of(node, count)
    options = attributes_of(node, {"epsilon": 1e-12})
    gives_sum = bool(node.outputs[_SUM:] and node.outputs[_SUM].name)
    is_plain = has_only(node, inputs=range(count), outputs=(0, _SUM) if gives_sum else (0,))
    is_sum = x and residual and _have_one_shape(x, residual)
    if options and is_plain and is_sum and all(_is_weight_of(x, w) for w in (weight, *bias)):
        swap.replace(node, op, [x, weight, residual, *bias], epsilon=options["epsilon"], gives_sum=gives_sum)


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
