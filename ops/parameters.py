"""Declares weights to the graph. Their numbers are read, converted and quantized only as it is saved."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx_ir import DataType

from graphbuilder.core.annotations import Placement, Slice
from graphbuilder.core.dtypes import DType
from graphbuilder.core.errors import SourceError
from graphbuilder.core.quantization import BLOCK, Scheme, pack, quantize
from graphbuilder.core.weights import Floats, Weight
from graphbuilder.tracing.data_file import Stored
from graphbuilder.tracing.graph import current_graph
from graphbuilder.tracing.tensor import Tensor


def parameter(weight: Weight, dtype: DType | None = None) -> Tensor:
    """A weight as a tensor, in the graph's dtype unless another is given."""
    graph = current_graph()
    kind = graph.dtype if dtype is None else dtype
    name = weight.name if kind == graph.dtype else f"{weight.name}.{kind}"

    def chunks() -> Iterator[NDArray[Any]]:
        return (_narrowed(weight, chunk, kind) for chunk in weight.chunks())

    placement = Placement(tensor=name, slices=_slices(weight))
    return graph.store(
        Stored(name, DataType.from_numpy(kind), weight.shape, chunks, weight.identity, placement)
    )


@dataclass(frozen=True)
class Quantized:
    """A matrix [rows, blocks * block] as codes, with a scale and a zero for each block."""

    codes: Tensor
    scales: Tensor
    zeros: Tensor


def quantized(weight: Weight, scheme: Scheme, scale_dtype: DType) -> Quantized:
    """In MatMulNBits' layout where the target has it, and otherwise in DequantizeLinear's."""
    graph = current_graph()
    rows, blocks = weight.shape[0], -(-weight.shape[1] // BLOCK)
    scales: list[NDArray[Any]] = []
    zeros: list[NDArray[np.uint8]] = []

    # One pass makes all three. The codes are streamed, and the small two are kept until they are written.
    def code_chunks() -> Iterator[NDArray[np.uint8]]:
        scales.clear()
        zeros.clear()
        for chunk in weight.chunks():
            rounded = quantize(_narrowed(weight, chunk, chunk.dtype), scheme)
            scales.append(_narrowed(weight, rounded.scales, scale_dtype))
            zeros.append(rounded.zeros)
            yield pack(rounded.codes, scheme.bits)

    def scale_chunks() -> Iterator[NDArray[Any]]:
        while scales:
            yield scales.pop(0)

    def zero_chunks() -> Iterator[NDArray[np.uint8]]:
        whole = np.concatenate(zeros)
        zeros.clear()
        yield pack(whole if graph.target.fused else whole.reshape(-1), scheme.bits)

    names = {part: f"{weight.name}.{part}" for part in ("codes", "scales", "zeros")}
    placement = Placement(
        tensor=names["codes"],
        slices=_slices(weight),
        bits=scheme.bits,
        block_size=BLOCK,
        scales=names["scales"],
        zeros=names["zeros"],
    )

    def store(part: str, kind: DataType, shape: tuple[int, ...], source: Any) -> Tensor:
        return graph.store(
            Stored(names[part], kind, shape, source, weight.identity, placement if part == "codes" else None)
        )

    code_shape: tuple[int, ...]
    if graph.target.fused:
        kind = DataType.UINT8
        code_shape = (rows, blocks, BLOCK * scheme.bits // 8)
        zero_shape = (rows, -(-blocks * scheme.bits // 8))
    else:
        kind = DataType.UINT4 if scheme.bits == 4 else DataType.UINT8
        code_shape, zero_shape = (rows, blocks * BLOCK), (rows, blocks)
    return Quantized(
        store("codes", kind, code_shape, code_chunks),
        store("scales", DataType.from_numpy(scale_dtype), (rows, blocks), scale_chunks),
        store("zeros", kind, zero_shape, zero_chunks),
    )


def _slices(weight: Weight) -> list[Slice]:
    return [
        Slice(
            weight=part.name,
            rows=(part.rows.start, part.rows.stop),
            columns=(part.columns.start, part.columns.stop),
        )
        for part in weight.segments
    ]


def _narrowed(weight: Weight, chunk: Floats, dtype: DType) -> NDArray[Any]:
    with np.errstate(over="ignore"):
        result = chunk.astype(dtype, copy=False)
    if not np.isfinite(result).all():
        fault = f"is too large for {dtype}" if np.isfinite(chunk).all() else "holds NaN or infinity"
        raise SourceError(f"the weight '{weight.name}' {fault}")
    return result
