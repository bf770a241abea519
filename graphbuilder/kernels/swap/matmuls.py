"""The rules for nodes that multiply by constant weights."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from graphbuilder.core.graphs import made_by, only_user
from graphbuilder.core.target import INT8_ARITHMETIC
from graphbuilder.kernels.packing import (
    INT4_BLOCK,
    Array,
    Format,
    Matrix,
    Numbers,
    float_format,
)
from graphbuilder.kernels.swap.editing import (
    FLOAT,
    Swap,
    attributes_of,
    has_only,
    inputs_of,
    is_constant,
    shape_of_constant,
)

_UINT8 = ir.DataType.UINT8
_PREVIEWED = 4096
_HALF_FORMATS = {ir.DataType.BFLOAT16: Format.BFLOAT16, ir.DataType.FLOAT16: Format.FLOAT16}


def swap_matmul_nbits(swap: Swap, node: ir.Node) -> None:
    known = {"K": 0, "N": 0, "bits": 4, "block_size": 0, "accuracy_level": 0}
    options = attributes_of(node, known, weight_prepacked=0)
    x, codes, scales, zero_points, _, bias = inputs_of(node, 6)
    if (
        not options
        or options["accuracy_level"] != INT8_ARITHMETIC
        or not has_only(node, inputs=(0, 1, 2, 3, 5))
    ):
        return
    shape = (1, options["N"], options["K"])
    matrix = blockwise(swap, shape, options["bits"], options["block_size"], codes, scales, zero_points)
    replace_product(swap, node, x, matrix, (codes, scales, zero_points, *options.values()), bias)


def swap_float_matmul(swap: Swap, node: ir.Node) -> None:
    """MatMul and FusedMatMul by float weights."""
    options = attributes_of(node, {"alpha": 1.0, "transB": 0}, transA=0, transBatchA=0, transBatchB=0)
    x, weights = inputs_of(node, 2)
    if options is None:
        return
    is_transposed = bool(options["transB"])
    if (transpose := made_by(weights, "Transpose")) and transpose.attributes.get_ints("perm") in (
        None,
        (1, 0),
        [1, 0],
    ):
        weights, is_transposed = transpose.inputs[0], not is_transposed
    matrix = _floats(swap, weights, 2, outputs_first=is_transposed, alpha=options["alpha"])
    replace_product(swap, node, x, matrix, (weights, is_transposed, options["alpha"]))


def swap_gemm(swap: Swap, node: ir.Node) -> None:
    x, weights, bias = inputs_of(node, 3)
    if options := attributes_of(node, {"alpha": 1.0, "transB": 0}, transA=0, beta=1.0):
        matrix = _floats(swap, weights, 2, outputs_first=bool(options["transB"]), alpha=options["alpha"])
        replace_product(swap, node, x, matrix, (weights, bool(options["transB"]), options["alpha"]), bias)


def swap_moe(swap: Swap, node: ir.Node) -> None:
    """MoE and QMoE, with SwiGLU experts whose gate and up projections alternate."""
    fixed = {"activation_type": "swiglu", "swiglu_fusion": 1, "normalize_routing_weights": 1}
    known = {"k": 1, "activation_alpha": 1.0, "activation_beta": 0.0, "swiglu_limit": math.inf}
    known |= {"expert_weight_bits": 4, "block_size": 0, "accuracy_level": 0}
    options = attributes_of(node, known | dict.fromkeys(fixed), weights_prepacked=0, use_sparse_mixer=0)
    each = 3 if node.op_type == "QMoE" else 2
    x, logits, *operands = inputs_of(node, 2 + 2 * each)
    if not options or not fixed.items() <= options.items() or not has_only(node, inputs=range(2 + 2 * each)):
        return
    matrices = []
    for weights, *scales, bias in (operands[:each], operands[each:]):
        matrix = None
        if not scales:
            matrix = _floats(swap, weights, 3, outputs_first=True)
        elif weights and is_constant(weights) and options["accuracy_level"] == INT8_ARITHMETIC:
            bits, (*leading, row_bytes) = options["expert_weight_bits"], shape_of_constant(weights)
            shape = (*leading, row_bytes * 8 // max(bits, 1))
            matrix = blockwise(swap, shape, bits, options["block_size"], weights, scales[0], None)
        matrices.append((matrix, (weights, *scales), bias))
    gate = {name: options[f"activation_{name}"] for name in ("alpha", "beta")}
    replace_experts(swap, node, x, logits, matrices, options["k"], limit=options["swiglu_limit"], **gate)


def replace_experts(
    swap: Swap,
    node: ir.Node,
    x: ir.Value | None,
    logits: ir.Value | None,
    matrices: Sequence[tuple[Matrix | None, tuple[object, ...], ir.Value | None]],
    top_k: int,
    *,
    alpha: float = 1.0,
    beta: float = 0.0,
    limit: float = math.inf,
) -> None:
    """Puts our MoE in the place of a node. Each of the two matrices comes with its key and any bias."""
    packed = []
    for matrix, key, given in matrices:
        bias = reshape.inputs[0] if (reshape := made_by(given, "Reshape")) else given
        if not matrix or (bias and not is_constant(bias, FLOAT, matrix.stack * matrix.outputs)):
            return
        packed.append(swap.packed((*key, bias), _with_bias(swap, matrix, bias)))
    swap.replace(node, "MoE", [x, logits, *packed], top_k=top_k, limit=limit, alpha=alpha, beta=beta)


def replace_product(
    swap: Swap,
    node: ir.Node,
    x: ir.Value | None,
    matrix: Matrix | None,
    key: tuple[object, ...],
    bias: ir.Value | None = None,
) -> None:
    """Puts our MatMul in the place of a node.

    An Add of a constant vector that follows it becomes the bias.
    """

    def is_bias(value: ir.Value | None) -> bool:
        return bool(
            matrix and value and is_constant(value, FLOAT) and shape_of_constant(value) == (matrix.outputs,)
        )

    if matrix is None or (bias and not is_bias(bias)):
        return
    if not bias and (addition := only_user(node.outputs[0], "Add")):
        bias = next(filter(is_bias, addition.inputs), None)
        node = addition if bias else node
    swap.replace(node, "MatMul", [x, swap.packed((*key, bias), _with_bias(swap, matrix, bias))])


def _with_bias(swap: Swap, matrix: Matrix, bias: ir.Value | None) -> Matrix:
    if bias is None:
        return matrix
    return replace(matrix, read=lambda: replace(matrix.read(), bias=swap.read(bias)), bias=str(bias.name))


def _floats(
    swap: Swap, weights: ir.Value | None, rank: int, *, outputs_first: bool, alpha: float = 1.0
) -> Matrix | None:
    """Weights that are float32, or 16-bit floats that are cast to it, in the fewest bits that hold them."""
    cast = made_by(weights, "Cast") if weights and weights.dtype == FLOAT else None
    weights = cast.inputs[0] if cast else weights
    if not (weights and is_constant(weights) and len(shape := shape_of_constant(weights)) == rank):
        return None
    if weights.dtype in _HALF_FORMATS and cast:
        kind = _HALF_FORMATS[weights.dtype]
    elif weights.dtype == FLOAT:
        kind = float_format(swap.read(weights).reshape(-1)[: _PREVIEWED if swap.is_preview else None])
    else:
        return None
    *stack, outputs, inputs = shape if outputs_first else shape[::-1]

    def read() -> Numbers:
        numbers = swap.read(weights)
        return Numbers(numbers.reshape(-1, inputs) if outputs_first else numbers.T, output_scales=alpha)

    return Matrix(
        kind,
        outputs,
        inputs,
        read,
        stack=math.prod(stack),
        weights=str(weights.name),
        is_transposed=not outputs_first,
    )


def blockwise(
    swap: Swap,
    shape: tuple[int, ...],
    bits: int,
    block: int,
    codes: ir.Value | None,
    scales: ir.Value | None,
    zero_points: ir.Value | None,
) -> Matrix | None:
    """A stack [matrices, outputs, inputs] in the layout of MatMulNBits."""
    if bits not in (4, 8) or block not in (32, 64, 128, 256) or len(shape) != 3 or min(shape) < 1:
        return None
    (stack, outputs, inputs), own_block = shape, INT4_BLOCK if bits == 4 else block
    rows, blocks = stack * outputs, math.ceil(inputs / block)
    # Zero points are codes, packed as the weights are, or else floats.
    are_floats = is_constant(zero_points, FLOAT, rows * blocks)
    if not (
        codes
        and scales
        and is_constant(codes, _UINT8, rows * blocks * block * bits // 8)
        and is_constant(scales, FLOAT, rows * blocks)
        and (
            zero_points is None
            or are_floats
            or is_constant(zero_points, _UINT8, rows * math.ceil(blocks * bits / 8))
        )
    ):
        return None

    def by_block(value: ir.Value, *, in_nibbles: bool = False) -> Array:
        numbers = swap.read(value).reshape(rows, -1)
        if in_nibbles:
            numbers = np.stack([numbers & 15, numbers >> 4], axis=-1).reshape(rows, -1)
        return numbers if block == own_block else numbers.repeat(block // own_block, axis=1)

    def read() -> Numbers:
        zeros = by_block(zero_points, in_nibbles=bits == 4 and not are_floats) if zero_points else None
        return Numbers(swap.read(codes).reshape(rows, -1).view(np.uint32), by_block(scales), zeros)

    kind = Format.INT4 if bits == 4 else Format.INT8
    return Matrix(
        kind,
        outputs,
        inputs,
        read,
        own_block,
        stack,
        has_zero_points=zero_points is not None,
        weights=str(codes.name),
    )
