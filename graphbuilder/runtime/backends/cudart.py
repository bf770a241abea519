"""The few calls of CUDA's runtime that onnxruntime does not pass on.

Each returns once the card has finished, since onnxruntime's streams do not wait for the default one.
"""

import ctypes
import sys
import weakref
from functools import cache
from importlib.util import find_spec

import onnxruntime as ort

from graphbuilder.util.errors import DeviceError

INSTALL = '`pip install "onnxruntime-gpu[cuda,cudnn]"` (in a checkout, `make gpu` does it)'
# cudaMemcpyDefault: the addresses say which side is on the host.
_ANY_DIRECTION = 4
_OUT_OF_MEMORY, _OLD_DRIVER, _NO_DEVICE = 2, 35, 100
# An address, and the bytes from one run to the next.
Strided = tuple[int, int]


class Allocation:
    """Memory on a GPU, which goes back to the driver with this object."""

    def __init__(self, gpu: int, size: int) -> None:
        address = ctypes.c_size_t()
        _call(gpu, "cudaMalloc", ctypes.addressof(address), size)
        self.pointer = address.value
        weakref.finalize(self, _call, gpu, "cudaFree", self.pointer).atexit = False


@cache
def gpu_count() -> int:
    count = ctypes.c_int(0)
    if (status := _library().cudaGetDeviceCount(ctypes.byref(count))) in (0, _NO_DEVICE):
        return 0 if status else count.value
    advice = (
        "; CUDA 13 needs NVIDIA's driver 580 or later, or use --device cpu" if status == _OLD_DRIVER else ""
    )
    raise DeviceError(f"no GPU can be used: {_described(status)}{advice}")


def copy(gpu: int, target: int, source: int, size: int) -> None:
    _call(gpu, "cudaMemcpy", target, source, size, _ANY_DIRECTION)


def zero(gpu: int, target: int, size: int) -> None:
    _call(gpu, "cudaMemset", target, 0, size)


def copy_strided(gpu: int, target: Strided, source: Strided, size: int, count: int) -> None:
    """Copies `count` runs of `size` bytes."""
    _call(gpu, "cudaMemcpy2DAsync", *target, *source, size, count, _ANY_DIRECTION, 0)


def zero_strided(gpu: int, target: Strided, size: int, count: int) -> None:
    _call(gpu, "cudaMemset2DAsync", *target, 0, size, count, 0)


def _call(gpu: int, name: str, *arguments: int) -> None:
    library = _library()
    # On every 64-bit platform, a narrower argument is read from the low half of the same slot.
    if status := (
        library.cudaSetDevice(gpu)
        or getattr(library, name)(*map(ctypes.c_size_t, arguments))
        or library.cudaStreamSynchronize(None)
    ):
        # Or onnxruntime's next check would find this error.
        library.cudaGetLastError()
        kind = MemoryError if status == _OUT_OF_MEMORY else DeviceError
        raise kind(f"{name} failed on cuda:{gpu}: {_described(status)}")


def _described(status: int) -> str:
    describe = _library().cudaGetErrorString
    describe.restype = ctypes.c_char_p
    return f"{(describe(status) or b'').decode(errors='replace')} (CUDA error {status})"


@cache
def _library() -> ctypes.CDLL:
    if find_spec("nvidia"):
        # CUDA from NVIDIA's wheels is not on the library path.
        ort.preload_dlls()
    try:
        return ctypes.CDLL("cudart64_13.dll" if sys.platform == "win32" else "libcudart.so.13")
    except OSError:
        raise DeviceError(f"CUDA 13 was not found; install it, or {INSTALL}") from None
