"""The ops that hold a model's large matrices, in floats or quantized as each weight's storage says."""

import numpy as np

from graphbuilder.core.dtypes import FLOAT32, INT32, INTEGERS, UINT8, DType
from graphbuilder.core.regions import Kind
from graphbuilder.core.target import INT8_ARITHMETIC, MICROSOFT, Capability
from graphbuilder.core.weights import Storage, Weight
from graphbuilder.ops.arithmetic import cast, matmul, maximum, minimum, reduce_max, reduce_sum
from graphbuilder.ops.checks import graph_of, require, require_type
from graphbuilder.ops.parameters import Quantized, parameter, quantized, stored_rows
from graphbuilder.ops.shapes import concat, gather, narrow, pad, reshape, transpose, unsqueeze
from graphbuilder.ops.taps import record_step
from graphbuilder.quantization.formats import FORMATS, GRID, WeightFormat
from graphbuilder.tracing.graph import Graph, current_graph
from graphbuilder.tracing.tensor import Tensor

# The two 4-bit codes in each possible byte, counted from the middle.
_HALVES = [((byte & 15) - 8, (byte >> 4) - 8) for byte in range(256)]


def linear(x: Tensor, weight: Weight, *, columns: range | None = None) -> Tensor:
    """`x @ weight.T` for a weight stored [out, in]. `x` may hold only the input channels `columns`."""
    graph = require_type("linear", x)
    require("linear", len(weight.shape) == 2, f"'{weight.name}' is not a matrix", x)
    columns = range(weight.width) if columns is None else columns
    require("linear", x.shape[-1:] == (len(columns),), f"'{weight.name}' takes {len(columns)} channels", x)
    owner = weight.segments[0].name.removesuffix(".weight")
    graph.note_weight(weight.segments[0].name)
    record_step(f"{owner} input", x, first_channel=columns.start)
    if len(columns) == weight.width:
        graph.facts.matrix_inputs |= {segment.name: x for segment in weight.segments}
    runs, rounding = _runs(graph, weight), weight.segments[0].rounding
    if (
        all(storage == "float" for _, storage in runs)
        or rounding.column_scales is None
        or rounding.mean_row is None
    ):
        return concat([_linear(x, weight.rows(rows), columns, storage) for rows, storage in runs])
    whole = all(
        part.rounding is rounding and len(part.columns) == rounding.mean_row.height
        for part in weight.segments
    )
    require("linear", whole, "a quantized head cannot be stacked, or cut other than by `columns=`", x)
    wide = cast(x, _scale_dtype(graph))
    scales, mean = (
        narrow(parameter(w, wide.dtype), 0, columns.start, len(columns))
        for w in (rounding.column_scales, rounding.mean_row)
    )
    centred = concat([_linear(wide * scales, weight.rows(rows), columns, storage) for rows, storage in runs])
    return cast(centred + matmul(wide, unsqueeze(mean, 1)), x.dtype)


def embedding(ids: Tensor, weight: Weight) -> Tensor:
    """The rows `ids` of a table. It shares its storage with a `linear` of the same weight."""
    graph = require_type("embedding", ids, dtypes=INTEGERS)
    (rows, storage), *later_runs = _runs(graph, weight)
    vectors = _embedding(minimum(ids, rows.stop - 1) if later_runs else ids, weight.rows(rows), storage)
    for rows, storage in later_runs:
        found = _embedding(minimum(maximum(ids - rows.start, 0), len(rows) - 1), weight.rows(rows), storage)
        chosen = cast(unsqueeze(ids >= rows.start, -1), vectors.dtype)
        # Not Where, which CUDA lacks in bfloat16.
        vectors = found * chosen + vectors * (1 - chosen)
    rounding = weight.segments[0].rounding
    if storage != "float" and rounding.column_scales and rounding.mean_row:
        vectors = vectors * parameter(rounding.column_scales, vectors.dtype) + parameter(
            rounding.mean_row, vectors.dtype
        )
    return cast(vectors, graph.dtype)


def is_quantized(weight: Weight) -> bool:
    return any(storage != "float" for _, storage in _runs(current_graph(), weight))


def _runs(graph: Graph, weight: Weight) -> list[tuple[range, Storage]]:
    return weight.runs(graph.quantize or "float")


def _linear(x: Tensor, weight: Weight, columns: range, storage: Storage) -> Tensor:
    graph = graph_of("linear", x)
    if storage == "float":
        return matmul(x, parameter(weight.columns(columns), x.dtype), transpose_b=True)
    # A share that cuts through a block keeps all of it and gets zeros for the rest, so sharding is exact.
    scheme = FORMATS[storage]
    held = scheme.enclosing(columns)
    x = pad(x, -1, len(held), before=columns.start - held.start)
    matrix = quantized(weight, held, scheme, _scale_dtype(graph))
    if matrix.rotation is not None:
        return cast(_on_integer_kernel(cast(x, FLOAT32), matrix.rotation, matrix), x.dtype)
    if not graph.target.has(Capability.CONTRIB_OPS):
        return matmul(x, cast(_dequantized(matrix, scheme), x.dtype), transpose_b=True)
    # Without --quantize, a checkpoint's own codes give exactly its weights' results on stock kernels.
    may_round = graph.quantize or weight.segments[0].rounding.rounds_inputs
    given = cast(x, matrix.scales.dtype)
    # With float zero points, MatMulNBits is slow in 4 bits, and is refused in 8 or on WebGPU.
    offsets = matrix.zeros if graph.quantize and scheme.zero_points == "floats" else None
    y = graph.emit(
        "MatMulNBits",
        [given, matrix.codes, matrix.scales, matrix.zeros if offsets is None else None],
        matrix.scales.dtype,
        (*x.shape[:-1], weight.height),
        domain=MICROSOFT,
        K=len(held),
        N=weight.height,
        bits=scheme.bits,
        block_size=scheme.block_size,
        accuracy_level=INT8_ARITHMETIC
        if may_round and graph.target.has(Capability.INT8_ARITHMETIC)
        else None,
    )
    if offsets is not None:
        sums = reduce_sum(reshape(given, (*x.shape[:-1], offsets.shape[1], scheme.block_size or 1)), -1)
        y += matmul(
            reshape(sums, sums.shape[:-1]), (scheme.middle - offsets) * matrix.scales, transpose_b=True
        )
        operands = {"x": given, "codes": matrix.codes, "scales": matrix.scales, "zeros": offsets}
        graph.region(Kind.OFFSET_MATMUL, y, operands, bits=scheme.bits, block_size=scheme.block_size)
    elif may_round is None:
        graph.region(Kind.UNROUNDED_PRODUCT, y, {"x": given})
    return cast(y, x.dtype)


def _on_integer_kernel(x: Tensor, rotation: Tensor, matrix: Quantized) -> Tensor:
    """`linear` on MatMulInteger. A rotation tames outliers, and each token has its own scale.

    Both sides are unsigned: with signed weights, the sums saturate on processors without VNNI.
    """
    graph = current_graph()
    with graph.mixing_tokens():
        rotated = reshape(matmul(reshape(x, (-1, GRID)), rotation), x.shape)
    peak = maximum(reduce_max(abs(rotated)), 1e-30)
    step, middle = graph.constant(1 / 127, FLOAT32), graph.constant(128, UINT8)
    # onnxruntime 1.23 cannot find its kernel for the standard op of opset 23.
    codes = graph.emit("QuantizeLinear", [rotated / peak, step, middle], UINT8, x.shape, domain=MICROSOFT)
    inputs, shape = (
        [codes, matrix.codes, step, matrix.scales, middle, middle],
        (*x.shape[:-1], matrix.codes.shape[1]),
    )
    y = graph.emit("MatMulIntegerToFloat", inputs, FLOAT32, shape, domain=MICROSOFT) * peak
    return graph.region(
        Kind.ROTATED_MATMUL, y, {"x": x, "rotation": rotation, "codes": matrix.codes, "scales": matrix.scales}
    )


def _embedding(ids: Tensor, weight: Weight, storage: Storage) -> Tensor:
    if storage == "float":
        return stored_rows(weight, ids)
    graph, scheme = graph_of("embedding", ids), FORMATS[storage]
    in_words = not graph.target.has(Capability.BYTE_TENSORS)
    table = quantized(
        weight, scheme.enclosing(range(weight.width)), scheme, _scale_dtype(graph), in_words=in_words
    )
    dtype = table.scales.dtype
    if table.rotation is not None:
        # The codes are transposed, so the rows that are asked for come out along the last axes.
        codes = transpose(gather(table.codes, ids, 1), [*range(1, ids.rank + 1), 0])
        rotated = (cast(codes, dtype) - scheme.middle) * unsqueeze(gather(table.scales, ids), -1)
        values = reshape(matmul(reshape(rotated, (-1, GRID)), table.rotation), rotated.shape)
    elif in_words or graph.target.has(Capability.CONTRIB_OPS):
        # Not GatherBlockQuantized, which transformers.js lacks under WebAssembly.
        zeros = None if table.zeros is None else gather(table.zeros, ids)
        values = unpacked(gather(table.codes, ids), gather(table.scales, ids), zeros, scheme)
    else:
        values = gather(_dequantized(table, scheme), ids)
    return narrow(values, -1, 0, weight.width)


def _digits(words: Tensor, bits: int) -> Tensor:
    """The codes in each int32, lowest first, along a new axis. Division would misread the sign's bit."""
    graph, words, base = words.graph, unsqueeze(words, -1), 1 << bits
    places = base ** np.arange(32 // bits)
    sign = cast(words < 0, INT32)
    shifted = (words - sign * -(1 << 31)).divide_towards_zero(graph.constant(places, INT32))
    return (
        shifted
        - shifted.divide_towards_zero(base) * base
        + sign * graph.constant((places == places[-1]) * base // 2, INT32)
    )


def unpacked(packed: Tensor, scales: Tensor, zeros: Tensor | None, scheme: WeightFormat) -> Tensor:
    """The rows that these bytes or words stand for. `scales` and any float `zeros` are [..., blocks]."""
    if packed.dtype == INT32:
        codes = cast(_digits(packed, scheme.bits) - scheme.middle, scales.dtype)
    elif scheme.bits == 8:
        codes = cast(packed, scales.dtype) - scheme.middle
    else:
        codes = gather(packed.graph.constant(_HALVES, scales.dtype), cast(packed, INT32))
    blocks = reshape(codes, (*scales.shape, -1))
    blocks = blocks if zeros is None else blocks + unsqueeze(scheme.middle - zeros, -1)
    return reshape(blocks * unsqueeze(scales, -1), (*scales.shape[:-1], -1))


def _dequantized(matrix: Quantized, scheme: WeightFormat) -> Tensor:
    codes, scales, zeros = matrix.codes, matrix.scales, matrix.zeros
    inputs = [codes, scales, zeros if scheme.zero_points == "codes" else None]
    values = codes.graph.emit(
        "DequantizeLinear", inputs, scales.dtype, codes.shape, axis=1, block_size=scheme.block_size
    )
    if zeros is None or scheme.zero_points == "codes":
        return values
    # DequantizeLinear takes only codes as zero points.
    offsets = unsqueeze((scheme.middle - zeros) * scales, -1)
    return reshape(reshape(values, (*scales.shape, -1)) + offsets, codes.shape)


def _scale_dtype(graph: Graph) -> DType:
    """The dtype of the scales. Off the GPU, quantized kernels are fast only in float32."""
    return graph.dtype if graph.target.has(Capability.HALF_KERNELS) else FLOAT32
