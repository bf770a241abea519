"""The ops that hold a model's large matrices, in floats or quantized as each weight's storage says."""

from graphbuilder.core.dtypes import FLOAT32, INT32, INTEGERS, DType
from graphbuilder.core.quantization import BLOCK, SCHEMES, enclosing_blocks
from graphbuilder.core.target import MICROSOFT
from graphbuilder.core.weights import Storage, Weight
from graphbuilder.ops.arithmetic import cast, matmul, maximum, minimum
from graphbuilder.ops.checks import graph_of, require, require_type
from graphbuilder.ops.parameters import Quantized, parameter, quantized
from graphbuilder.ops.shapes import concat, gather, narrow, pad, reshape, unsqueeze
from graphbuilder.tracing.graph import Graph, current_graph
from graphbuilder.tracing.tensor import Tensor

# MatMulNBits then rounds activations to 8 bits too, which is its only fast path on the CPU.
_INT8_ARITHMETIC = 4
# The two 4-bit codes in each possible byte.
_HALVES = [(byte & 15, byte >> 4) for byte in range(256)]


def linear(x: Tensor, weight: Weight, *, columns: range | None = None) -> Tensor:
    """`x @ weight.T` for a weight stored [out, in]. `x` may hold only the input channels `columns`."""
    graph = require_type("linear", x)
    require("linear", len(weight.shape) == 2, f"'{weight.name}' is not a matrix", x)
    columns = range(weight.width) if columns is None else columns
    require("linear", x.shape[-1:] == (len(columns),), f"'{weight.name}' takes {len(columns)} channels", x)
    return concat([_linear(x, weight.rows(rows), columns, storage) for rows, storage in _runs(graph, weight)])


def _linear(x: Tensor, weight: Weight, columns: range, storage: Storage) -> Tensor:
    graph, (rows, width) = graph_of("linear", x), weight.shape
    if storage == "float":
        return matmul(x, parameter(weight.columns(columns), x.dtype), transpose_b=True)

    # A share that cuts through a block keeps all of it and gets zeros for the rest, so sharding is exact.
    scheme, held = SCHEMES[storage], enclosing_blocks(columns)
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
    (rows, storage), *later_runs = _runs(graph, weight)
    vectors = _embedding(minimum(ids, rows.stop - 1) if later_runs else ids, weight.rows(rows), storage)
    for rows, storage in later_runs:
        found = _embedding(minimum(maximum(ids - rows.start, 0), len(rows) - 1), weight.rows(rows), storage)
        chosen = cast(unsqueeze(ids >= rows.start, -1), vectors.dtype)
        # Not Where, which CUDA lacks in bfloat16.
        vectors = found * chosen + vectors * (1 - chosen)
    return vectors


def is_quantized(weight: Weight) -> bool:
    return any(storage != "float" for _, storage in _runs(current_graph(), weight))


def _runs(graph: Graph, weight: Weight) -> list[tuple[range, Storage]]:
    return weight.runs(graph.quantize or "float")


def _embedding(ids: Tensor, weight: Weight, storage: Storage) -> Tensor:
    if storage == "float":
        return gather(parameter(weight), ids)
    graph, scheme = graph_of("embedding", ids), SCHEMES[storage]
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
