"""The ops that hold a model's large matrices, in floats or quantized as the graph says."""

from graphbuilder.core.dtypes import FLOAT32, INT32, INTEGERS, DType
from graphbuilder.core.graph import Graph
from graphbuilder.core.quantization import BLOCK, SCHEMES, enclosing_blocks
from graphbuilder.core.target import MICROSOFT
from graphbuilder.core.tensor import Tensor
from graphbuilder.core.weights import Weight
from graphbuilder.ops.arithmetic import cast, matmul
from graphbuilder.ops.checks import require, require_type
from graphbuilder.ops.parameters import Quantized, parameter, quantized
from graphbuilder.ops.shapes import gather, narrow, pad, reshape, unsqueeze

# MatMulNBits then rounds activations to 8 bits too, which is its only fast path on the CPU.
_INT8_ARITHMETIC = 4
# The two 4-bit codes in each possible byte.
_HALVES = [(byte & 15, byte >> 4) for byte in range(256)]


def linear(x: Tensor, weight: Weight, *, columns: range | None = None) -> Tensor:
    """`x @ weight.T` for a weight stored [out, in]. `x` may hold only the input channels `columns`."""
    graph = require_type("linear", x)
    rows, width = weight.shape
    columns = range(width) if columns is None else columns
    require("linear", x.shape[-1:] == (len(columns),), f"'{weight.name}' takes {len(columns)} channels", x)
    if graph.quantize is None:
        return matmul(x, parameter(weight.columns(columns), x.dtype), transpose_b=True)

    # A share that cuts through a block keeps all of it and gets zeros for the rest, so sharding is exact.
    scheme, held = SCHEMES[graph.quantize], enclosing_blocks(columns)
    x = pad(x, -1, len(held), before=columns.start - held.start)
    matrix = quantized(weight.columns(range(held.start, min(held.stop, width))), scheme, _scale_dtype(graph))
    if not graph.target.fused:
        return matmul(x, cast(_dequantized(matrix), x.dtype), transpose_b=True)
    y = graph.emit(
        "MatMulNBits",
        [cast(x, matrix.scales.dtype), matrix.codes, matrix.scales, matrix.zeros],
        matrix.scales.dtype,
        (*x.shape[:-1], rows),
        domain=MICROSOFT,
        K=len(held),
        N=rows,
        bits=scheme.bits,
        block_size=BLOCK,
        accuracy_level=None if graph.target.gpu else _INT8_ARITHMETIC,
    )
    return cast(y, x.dtype)


def embedding(ids: Tensor, weight: Weight) -> Tensor:
    """The rows `ids` of a table. It shares its storage with a `linear` of the same weight."""
    graph = require_type("embedding", ids, dtypes=INTEGERS)
    if graph.quantize is None:
        return gather(parameter(weight), ids)
    scheme = SCHEMES[graph.quantize]
    table = quantized(weight, scheme, _scale_dtype(graph))
    if graph.target.fused:

        def unpacked(packed: Tensor) -> Tensor:
            rows = gather(packed, ids)
            if scheme.bits == 8:
                return cast(rows, table.scales.dtype)
            return gather(graph.constant(_HALVES, table.scales.dtype), cast(rows, INT32))

        codes = reshape(unpacked(table.codes), (*ids.shape, -1, BLOCK))
        zeros = narrow(reshape(unpacked(table.zeros), (*ids.shape, -1, 1)), -2, 0, codes.shape[-2])
        values = reshape((codes - zeros) * unsqueeze(gather(table.scales, ids), -1), (*ids.shape, -1))
    else:
        values = gather(_dequantized(table), ids)
    return cast(narrow(values, -1, 0, weight.shape[1]), graph.dtype)


def _dequantized(matrix: Quantized) -> Tensor:
    codes, inputs = matrix.codes, [matrix.codes, matrix.scales, matrix.zeros]
    return codes.graph.emit(
        "DequantizeLinear", inputs, matrix.scales.dtype, codes.shape, axis=1, block_size=BLOCK
    )


def _scale_dtype(graph: Graph) -> DType:
    """Off the GPU, quantized kernels are fast only in float32."""
    return graph.dtype if graph.target.gpu else FLOAT32
