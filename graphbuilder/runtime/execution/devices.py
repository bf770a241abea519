"""Where a model runs, and tensors that live there at a fixed address."""

import ctypes
import math
import re
import sys
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from typing import Any

import numpy as np
import onnxruntime as ort
from numpy.typing import ArrayLike, NDArray
from onnx.helper import np_dtype_to_tensor_dtype, tensor_dtype_to_np_dtype

from graphbuilder.core.dtypes import DType
from graphbuilder.core.errors import DeviceError, OptionError

CUDA_PROVIDER = "CUDAExecutionProvider"
_GPU_INSTALL = '`pip install "onnxruntime-gpu[cuda,cudnn]"` (in a checkout, `make gpu` does it)'
_ALIGNMENT = 64


@dataclass(frozen=True)
class Device:
    kind: str
    index: int = 0


HOST = Device("cpu")


def choose_device(name: str, local_rank: int = 0) -> Device:
    """Plain "cuda" deals the host's GPUs out to its ranks, which share them if there are too few."""
    if name == "cpu":
        return HOST
    if not (match := re.fullmatch(r"cuda(?::(\d+))?", str(name))):
        raise OptionError(f"the device {name!r} is not cpu, cuda or cuda:N")
    if CUDA_PROVIDER not in ort.get_available_providers():
        raise DeviceError(
            f"this onnxruntime has no CUDA provider; `pip uninstall onnxruntime`, then {_GPU_INSTALL}"
        )
    count = _gpu_count()
    if count == 0:
        raise DeviceError(
            "no GPU was found; check `nvidia-smi` and CUDA_VISIBLE_DEVICES, or use --device cpu"
        )
    if match[1] is not None and int(match[1]) >= count:
        raise DeviceError(f"there is no {name}: the last GPU is cuda:{count - 1}")
    return Device("cuda", local_rank % count if match[1] is None else int(match[1]))


@cache
def _gpu_count() -> int:
    if find_spec("nvidia"):
        # CUDA from NVIDIA's wheels is not on the library path.
        ort.preload_dlls()
    try:
        runtime = ctypes.CDLL("cudart64_13.dll" if sys.platform == "win32" else "libcudart.so.13")
    except OSError:
        raise DeviceError(f"CUDA 13 was not found; install it, or {_GPU_INSTALL}") from None
    count = ctypes.c_int(0)
    return 0 if runtime.cudaGetDeviceCount(ctypes.byref(count)) else count.value


class Buffer:
    """A tensor whose address never changes, so that a session can be bound to it once."""

    def __init__(self, device: Device, dtype: DType, shape: tuple[int, ...], memory: Any) -> None:
        """`memory` is a contiguous array on the host, or an OrtValue."""
        self.device, self.dtype, self.shape, self._memory = device, dtype, shape, memory
        self.nbytes = math.prod(shape) * dtype.itemsize
        self.pointer: int = memory.ctypes.data if isinstance(memory, np.ndarray) else memory.data_ptr()
        self._array: NDArray[Any] | None = None
        if isinstance(memory, np.ndarray):
            self._array = memory
        elif device == HOST:
            raw = (ctypes.c_byte * self.nbytes).from_address(self.pointer)
            raw.owner = memory  # type: ignore[attr-defined]
            self._array = np.frombuffer(memoryview(raw), dtype).reshape(shape)

    @staticmethod
    def zeros(device: Device, dtype: DType, shape: tuple[int, ...]) -> "Buffer":
        nbytes = math.prod(shape) * dtype.itemsize
        raw = np.zeros(nbytes + _ALIGNMENT, np.uint8)
        aligned = raw[-raw.ctypes.data % _ALIGNMENT :][:nbytes]
        return Buffer.holding(device, aligned.view(dtype).reshape(shape))

    @staticmethod
    def holding(device: Device, array: NDArray[Any]) -> "Buffer":
        """On the host it uses the array's own memory."""
        if device == HOST:
            return Buffer(HOST, array.dtype, array.shape, np.ascontiguousarray(array))
        # An empty tensor still needs an address to be bound to.
        shape, kind = array.shape if array.size else (1,), np_dtype_to_tensor_dtype(array.dtype)
        memory = ort.OrtValue.ortvalue_from_shape_and_type(shape, kind, device.kind, device.index)
        buffer = Buffer(device, array.dtype, array.shape, memory)
        buffer.write(array)
        return buffer

    @staticmethod
    def adopt(device: Device, value: Any) -> "Buffer":
        """Takes over an output that onnxruntime allocated."""
        dtype, shape = tensor_dtype_to_np_dtype(value.element_type()), tuple(value.shape())
        return Buffer(device, dtype, shape, value) if math.prod(shape) else Buffer.zeros(device, dtype, shape)

    def read(self) -> NDArray[Any]:
        """On the host this is the memory itself, which the next step may overwrite."""
        if self._array is not None:
            return self._array
        array = np.empty(self.shape, self.dtype)
        if array.size:
            _as_value(array).update_inplace(self._memory)
        return array

    def write(self, array: ArrayLike) -> None:
        if self._array is not None:
            self._array[...] = array
        elif self.nbytes:
            whole = np.ascontiguousarray(np.broadcast_to(array, self.shape), self.dtype)
            self._memory.update_inplace(_as_value(whole))

    def bind(self, bind: Any, name: str) -> None:
        """`bind` is an IOBinding's `bind_input` or `bind_output`."""
        kind = np_dtype_to_tensor_dtype(self.dtype)
        bind(name, self.device.kind, self.device.index, kind, self.shape, self.pointer)

    def flat(self, dtype: type[np.generic]) -> Any:
        """The memory itself as one axis of `dtype`, for a communicator."""
        if self._array is not None:
            return self._array.reshape(-1).view(dtype)
        kind = np.dtype(dtype)
        interface = {"version": 3, "data": (self.pointer, False), "typestr": kind.str}
        return _DeviceMemory({**interface, "shape": (self.nbytes // kind.itemsize,)}, self)


@dataclass(frozen=True)
class _DeviceMemory:
    __cuda_array_interface__: dict[str, Any]
    owner: Buffer


def _as_value(array: NDArray[Any]) -> Any:
    """Shares the array's memory. It goes as bits, since onnxruntime's NumPy side has no bfloat16."""
    bits = array.view(f"u{array.itemsize}")
    return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, np_dtype_to_tensor_dtype(array.dtype))
