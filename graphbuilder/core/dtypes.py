"""Element types, under each of their names."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from graphbuilder.util.errors import GraphError

DType = np.dtype[Any]

FLOAT32: DType = np.dtype(np.float32)
FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
INT8: DType = np.dtype(np.int8)
UINT8: DType = np.dtype(np.uint8)
BOOL: DType = np.dtype(np.bool_)

PRECISIONS = {"fp32": FLOAT32, "fp16": FLOAT16, "bf16": BFLOAT16}
FLOATS = tuple(PRECISIONS.values())
INTEGERS = (INT32, INT64)
NUMBERS = (*FLOATS, *INTEGERS)
_ALL = (*NUMBERS, INT8, UINT8, BOOL)


def as_dtype(name: DTypeLike) -> DType:
    """Takes "fp16" as well as anything that NumPy takes."""
    try:
        dtype = PRECISIONS[name] if isinstance(name, str) and name in PRECISIONS else np.dtype(name)
    except TypeError:
        dtype = None
    if dtype is None or dtype not in _ALL:
        raise GraphError(f"the dtype {name!s} is not one of {', '.join(map(str, _ALL))}")
    return dtype
