"""Checks what callers pass to a model, and says what is wrong with it."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from graphbuilder.core.dtypes import BFLOAT16, DType
from graphbuilder.util.errors import InputError

TokenIds = Sequence[Sequence[int]] | NDArray[np.integer]


def token_rows(rows: TokenIds, vocab_size: int, least: int = 0) -> list[list[int]]:
    try:
        lists = [[operator.index(token) for token in row] for row in rows]
    except TypeError:
        lists = []
    if not lists:
        raise InputError("token ids must be a list of rows of whole numbers, such as [[1, 2, 3], [4]]")
    for index, row in enumerate(lists):
        if outside := [token for token in row if not least <= token < vocab_size]:
            raise InputError(
                f"token id {outside[0]} in row {index} is outside the vocabulary of {vocab_size}"
            )
    return lists


def array_of(name: str, values: ArrayLike, kinds: str, expected: str) -> NDArray[Any]:
    """`kinds` are NumPy's letters for the dtypes that are allowed."""
    try:
        array = np.asarray(values)
    except (TypeError, ValueError):
        raise InputError(f"{name} must be {expected}, with rows of one length") from None
    if array.dtype == BFLOAT16:
        array = array.astype(np.float32)
    if array.dtype.kind not in kinds:
        raise InputError(f"{name} must be {expected}, not {array.dtype}")
    return array


def unpadded_rows(arrays: Mapping[str, ArrayLike], name: str) -> list[list[int]]:
    """The rows of `arrays[name]`, each cut to its entry in `arrays["lengths"]` if there is that."""
    rows = np.atleast_2d(array_of(name, arrays[name], "iu", "whole numbers"))
    lengths = array_of("lengths", arrays.get("lengths", [rows.shape[1]] * len(rows)), "iu", "whole numbers")
    if lengths.shape != rows.shape[:1] or not ((lengths >= 0) & (lengths <= rows.shape[1])).all():
        raise InputError(f"lengths must be {len(rows)} numbers from 0 to {rows.shape[1]}")
    return [row[:length].tolist() for row, length in zip(rows, lengths, strict=True)]


def is_float(dtype: DType) -> bool:
    return dtype.kind == "f" or dtype == BFLOAT16


def converted(name: str, values: ArrayLike, dtype: DType) -> NDArray[Any]:
    """The values in a dtype that can hold them. Floats may be rounded, and a mask's may be infinite."""
    array = array_of(name, values, "fiub", "an array of numbers")
    with np.errstate(all="ignore"):
        result = array.astype(dtype, copy=False)
    if not np.array_equal(
        *((np.isfinite(array), np.isfinite(result)) if is_float(dtype) else (array, result))
    ):
        raise InputError(f"{name} holds a number that {dtype} cannot")
    if np.isnan(array).any():
        raise InputError(f"{name} holds NaN")
    return result


def sequences(
    name: str, values: ArrayLike, lengths: ArrayLike | None, width: int, dtype: DType
) -> tuple[NDArray[Any], NDArray[np.int64]]:
    """[batch, seq, width] in `dtype` with its padding zeroed, and its rows' lengths."""
    array = array_of(name, values, "fiu", "an array of numbers")
    if array.ndim != 3 or array.shape[2] != width or 0 in array.shape:
        raise InputError(f"{name} must be [batch, seq, {width}] with some tokens, not {list(array.shape)}")
    batch, seq, _ = array.shape
    counts = np.full(batch, seq, np.int64)
    if lengths is not None:
        counts = array_of(f"the lengths of {name}", lengths, "iu", "whole numbers").astype(np.int64)
        if counts.shape != (batch,) or counts.min() < 0 or counts.max() > seq:
            raise InputError(f"the lengths of {name} must be {batch} numbers from 0 to {seq}, not {lengths}")
        array = np.where((np.arange(seq) < counts[:, None])[..., None], array, 0)
    return finite(name, array, dtype), counts


def finite(name: str, array: NDArray[Any], dtype: DType) -> NDArray[Any]:
    with np.errstate(over="ignore"):
        converted = np.ascontiguousarray(array, dtype)
    if not np.isfinite(converted).all():
        raise InputError(f"{name} holds NaN, infinity, or a number too large for {dtype}")
    return converted


def attention_mask(values: ArrayLike, shape: tuple[int, ...], *, boolean: bool) -> NDArray[Any]:
    """Broadcast to [batch, heads, seq, keys]. Three axes are [batch, seq, keys]."""
    mask = array_of(
        "mask", values, "b" if boolean else "bf", "boolean" if boolean else "boolean or additive floats"
    )
    if mask.dtype != bool and not (mask < np.inf).all():
        raise InputError("mask holds NaN or +infinity")
    if not boolean:
        with np.errstate(over="ignore"):
            mask = (np.where(mask, 0, -np.inf) if mask.dtype == bool else mask).astype(np.float32)
    try:
        return np.broadcast_to(mask[:, None] if mask.ndim == 3 else mask, shape)
    except ValueError:
        raise InputError(
            f"mask {list(mask.shape)} does not broadcast to [batch, heads, seq, keys] = {list(shape)}"
        ) from None
