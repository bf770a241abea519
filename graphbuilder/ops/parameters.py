"""Declares weights to the graph. Their numbers are read, converted and quantized only as it is saved."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray
from onnx_ir import DataType

from graphbuilder.core.annotations import Placement, Slice
from graphbuilder.core.dtypes import FLOAT32, DType, as_dtype
from graphbuilder.core.sharding import consecutive
from graphbuilder.core.target import Capability
from graphbuilder.core.weights import Floats, Rounded, Segment, Weight
from graphbuilder.ops.arithmetic import cast
from graphbuilder.ops.shapes import gather
from graphbuilder.quantization.formats import FORMATS, GRID, WeightFormat
from graphbuilder.quantization.rounding import hadamard, pack, quantize
from graphbuilder.tracing.data_file import Stored
from graphbuilder.tracing.graph import current_graph
from graphbuilder.tracing.tensor import Tensor
from graphbuilder.util.cores import on_all_cores
from graphbuilder.util.errors import SourceError


def parameter(weight: Weight, dtype: DTypeLike | None = None) -> Tensor:
    """A weight as a tensor, in the graph's dtype unless another is given."""
    if not isinstance(weight, Weight):
        current_graph().refuse(
            "parameter", "it takes what weights.take gives; for an array, see ops.constant"
        )
    current_graph().note_weight(weight.segments[0].name)
    return _parameter(weight, weight.shape, None if dtype is None else as_dtype(dtype))


def stacked_parameter(weight: Weight, count: int, dtype: DType | None = None) -> Tensor:
    """A matrix that is `count` equal ones, one below another, as [count, rows, columns]."""
    return _parameter(weight, (count, weight.height // count, weight.width), dtype)


def stored_rows(weight: Weight, ids: Tensor) -> Tensor:
    """The rows `ids` of a table of floats. One that is kept in 16 bits is not widened whole."""
    graph = current_graph()
    graph.note_weight(weight.segments[0].name)
    return cast(gather(_as_stored(weight, weight.shape, graph.dtype), ids), graph.dtype)


def _parameter(weight: Weight, shape: tuple[int, ...], dtype: DType | None) -> Tensor:
    dtype = current_graph().dtype if dtype is None else dtype
    return cast(_as_stored(weight, shape, dtype), dtype)


def _as_stored(weight: Weight, shape: tuple[int, ...], dtype: DType) -> Tensor:
    graph, (half, *others) = current_graph(), {segment.half for segment in weight.segments}
    kind = half if half is not None and not others and dtype == FLOAT32 else dtype
    name = weight.name if dtype == graph.dtype else f"{weight.name}.{dtype}"

    def chunks() -> Iterator[NDArray[Any]]:
        return (_narrowed(weight, chunk, kind) for chunk in weight.chunks())

    placement = Placement(tensor=name, slices=_slices(weight))
    return graph.store(Stored(name, DataType.from_numpy(kind), shape, chunks, weight.identity, placement))


def named_constant(name: str, values: Floats) -> Tensor:
    """Numbers that were worked out at build time, under a name by which `verify` can find them."""
    return current_graph().store(Stored(name, DataType.FLOAT, values.shape, lambda: [values]))


@dataclass(frozen=True)
class Quantized:
    """A matrix as codes and scales, with what undoes the steps that prepared it.

    `Placement` has the formula.
    """

    codes: Tensor
    scales: Tensor
    zeros: Tensor | None
    column_scales: Tensor | None
    mean_row: Tensor | None
    rotation: Tensor | None


def quantized(
    weight: Weight,
    held: range,
    scheme: WeightFormat,
    scale_dtype: DType,
    *,
    stacked: int | None = None,
    in_words: bool = False,
) -> Quantized:
    """The columns `held` of a matrix, in the layout of the kernel that this target has for the scheme.

    A matrix that is `stacked` equal ones gives bytes and scales with that many on a first axis.
    `in_words` declares each row's bytes as int32.
    """
    graph, rows, rounding = current_graph(), weight.height, weight.segments[0].rounding
    share = weight.columns(range(held.start, min(held.stop, weight.width)))
    column_scales, mean_row = (
        None if w is None else parameter(w, scale_dtype) for w in (rounding.column_scales, rounding.mean_row)
    )
    rotation = (
        None
        if scheme.block_size
        else parameter(Weight("hadamard", (GRID, GRID), lambda a, b: hadamard()[a:b]), FLOAT32)
    )
    scales: list[NDArray[Any]] = []
    zeros: list[NDArray[Any]] = []
    # MatMulNBits takes bytes. DequantizeLinear takes signed codes, which differ from those in their top bit.
    is_signed = not (graph.target.has(Capability.CONTRIB_OPS) or stacked)

    # One pass makes both. The codes are streamed, and the scales, which are few, wait until they are written.
    def code_chunks() -> Iterator[NDArray[np.uint8]]:
        scales.clear()
        zeros.clear()
        for rounded in _rounded_chunks(weight, scheme):
            kept = rounded.columns(held, scheme.block_size)
            zeros.extend([] if kept.zeros is None else [kept.zeros])
            scales.append(_narrowed(weight, kept.scales, scale_dtype))
            yield pack(kept.codes ^ np.uint8(scheme.middle) if is_signed else kept.codes, scheme.bits)

    def transposed_codes() -> Iterator[NDArray[np.uint8]]:
        yield np.concatenate([chunk.T for chunk in code_chunks()], axis=1)

    def scale_chunks() -> Iterator[NDArray[Any]]:
        while scales:
            yield scales.pop(0)

    def zero_chunks() -> Iterator[NDArray[Any]]:
        every = np.concatenate(zeros)
        zeros.clear()
        if scheme.zero_points == "floats":
            yield _narrowed(weight, every, scale_dtype)
            return
        # DequantizeLinear packs them end to end, and MatMulNBits row by row.
        every = every.reshape(1, -1) ^ np.uint8(scheme.middle) if is_signed else every
        yield pack(np.pad(every, ((0, 0), (0, every.shape[1] % (8 // scheme.bits)))), scheme.bits)

    code_shape: tuple[int, ...]
    scale_shape: tuple[int, ...]
    if (size := scheme.block_size) is None:
        code_shape, scale_shape = (len(held), rows), (rows,)
    elif stacked:
        scale_shape = (stacked, rows // stacked, len(held) // size)
        code_shape = (stacked, rows // stacked, len(held) * scheme.bits // 8)
    else:
        scale_shape = (rows, len(held) // size)
        code_shape = (rows, len(held)) if is_signed else (*scale_shape, size * scheme.bits // 8)
    kind = DataType.UINT8 if not is_signed else DataType.INT4 if scheme.bits == 4 else DataType.INT8
    codes = Stored(
        f"{share.name}.codes", kind, code_shape, code_chunks if size else transposed_codes, weight.identity
    )
    if in_words:
        words = (rows, len(held) * scheme.bits // 32)
        codes = replace(
            codes, name=f"{share.name}.words", dtype=DataType.INT32, shape=words, alias=codes.name
        )
    helpers = {"column_scales": column_scales, "mean_row": mean_row, "rotation": rotation}
    placement = Placement(
        tensor=codes.name,
        scales=f"{share.name}.scales",
        zeros=f"{share.name}.zeros" if scheme.zero_points else None,
        slices=_slices(share),
        storage=next(name for name, each in FORMATS.items() if each == scheme),
        bits=scheme.bits,
        block_size=size,
        **{key: tensor.value.name for key, tensor in helpers.items() if tensor is not None},
    )

    def stored(
        part: str, kind: DataType, shape: tuple[int, ...], chunks: Callable[[], Iterator[NDArray[Any]]]
    ) -> Tensor:
        return graph.store(Stored(f"{share.name}.{part}", kind, shape, chunks, weight.identity))

    zero_shape = scale_shape if is_signed else (rows, -(-scale_shape[-1] * scheme.bits // 8))
    zero_type = (
        (DataType.from_numpy(scale_dtype), scale_shape)
        if scheme.zero_points == "floats"
        else (kind, zero_shape)
    )
    return Quantized(
        graph.store(replace(codes, placement=placement)),
        stored("scales", DataType.from_numpy(scale_dtype), scale_shape, scale_chunks),
        stored("zeros", *zero_type, zero_chunks) if scheme.zero_points else None,
        **helpers,
    )


def prepared_rows(weight: Weight, rows: range) -> Floats:
    """The numbers that are rounded: these rows, after the steps that the weight's Rounding asks for."""
    values, rounding = (
        _narrowed(weight, weight.read(rows.start, rows.stop), FLOAT32),
        weight.segments[0].rounding,
    )
    if rounding.mean_row:
        values = values - rounding.mean_row.numpy()
    return values / rounding.column_scales.numpy() if rounding.column_scales else values


def _rounded_chunks(weight: Weight, scheme: WeightFormat) -> Iterator[Rounded]:
    def rounded(segment: Segment, part: Weight, rows: range) -> Rounded:
        rounding = segment.rounding
        # A weight that a user has cut by columns no longer lines up with what is known of them.
        if (
            rounding.prepared
            and rounding.prepared_as
            and FORMATS[rounding.prepared_as] == scheme
            and segment.columns.start == 0
        ):
            return rounding.prepared(segment.rows[rows.start : rows.stop])
        if scheme.zero_points:
            raise SourceError(
                f"the pre-quantized '{weight.name}' can be cut by columns only through `columns=`"
            )
        importance = (
            rounding.importance and rounding.importance.numpy()[segment.columns.start : segment.columns.stop]
        )
        return quantize(prepared_rows(part, rows), scheme, importance)  # type: ignore[arg-type]

    parts = map(weight.rows, consecutive([len(segment.rows) for segment in weight.segments]))
    pairs = zip(weight.segments, parts, strict=True)
    return on_all_cores(
        partial(rounded, segment, part, rows) for segment, part in pairs for rows in part.chunk_ranges()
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
