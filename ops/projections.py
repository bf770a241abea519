"""The ops that hold a model's large matrices, in floats or quantized as the graph says."""

from graphbuilder.core.dtypes import FLOAT32, INTEGERS, DType
from graphbuilder.core.graph import Graph
from graphbuilder.core.quantization import BLOCK, SCHEMES, enclosing_blocks
from graphbuilder.core.target import MICROSOFT
from graphbuilder.core.tensor import Tensor
from graphbuilder.core.weights import Weight
from graphbuilder.ops.arithmetic import cast, matmul
from graphbuilder.ops.checks import require, require_type
from graphbuilder.ops.parameters import parameter, quantized
from graphbuilder.ops.shapes import narrow, pad, reshape, unsqueeze

# MatMulNBits then rounds activations to 8 bits too, which is its only fast path on the CPU.
_INT8_ARITHMETIC = 4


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
    inputs = [matrix.codes, matrix.scales, matrix.zeros]
    if not graph.target.fused:
        floats = graph.emit(
            "DequantizeLinear",
            inputs,
            matrix.scales.dtype,
            matrix.codes.shape,
            axis=1,
            block_size=BLOCK,
        )
        return matmul(x, cast(floats, x.dtype), transpose_b=True)
    y = graph.emit(
        "MatMulNBits",
        [cast(x, matrix.scales.dtype), *inputs],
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


def embedding(ids: Tensor, weight: Weight, *, quantize: bool = True) -> Tensor:
    """The rows `ids` of a table. A quantized graph stores it in 8 bits."""
    graph = require_type("embedding", ids, dtypes=INTEGERS)

    def rows(table: Tensor) -> Tensor:
        return graph.emit("Gather", [table, ids], table.dtype, (*ids.shape, *table.shape[1:]), axis=0)

    if graph.quantize is None or not quantize:
        return rows(parameter(weight))
    table = quantized(weight, SCHEMES["int8"], _scale_dtype(graph))
    codes = reshape(cast(rows(table.codes), FLOAT32), (*ids.shape, -1, BLOCK))
    zeros, scales = (unsqueeze(cast(rows(part), FLOAT32), -1) for part in (table.zeros, table.scales))
    values = reshape((codes - zeros) * scales, (*ids.shape, -1))
    return cast(narrow(values, -1, 0, weight.shape[1]), graph.dtype)


def _scale_dtype(graph: Graph) -> DType:
    """Off the GPU, quantized kernels are fast only in float32."""
    return graph.dtype if graph.target.gpu else FLOAT32
