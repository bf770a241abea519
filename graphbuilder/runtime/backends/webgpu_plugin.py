"""onnxruntime's WebGPU plugin: its device, and a lock around it, since two threads in it crash it."""

from collections.abc import Callable
from functools import cache
from threading import RLock
from typing import Any

import onnx
import onnxruntime as ort

from graphbuilder.core.errors import DeviceError

PROVIDER = "WebGpuExecutionProvider"
_LOCK = RLock()


class Locked:
    """A session, a binding or a tensor of the plugin, which is called and freed only under the lock.

    `maker` is what it came from, which must outlive it.
    """

    def __init__(self, inner: Any, maker: object = None) -> None:
        self._inner, self._maker = inner, maker

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return lambda *arguments: call(getattr(type(self._inner), method), self, *arguments, maker=self)

    def __del__(self) -> None:
        with _LOCK:
            self._inner = None


def call(function: Callable[..., Any], *arguments: Any, maker: object = None, **options: Any) -> Any:
    """Calls onnxruntime under the lock, with `Locked` objects in place of the plugin's own."""

    def unwrapped(x: Any) -> Any:
        return list(map(unwrapped, x)) if isinstance(x, list) else x._inner if isinstance(x, Locked) else x

    def wrapped(x: Any) -> Any:
        if isinstance(x, list):
            return list(map(wrapped, x))
        return Locked(x, maker) if isinstance(x, ort.InferenceSession | ort.IOBinding | ort.OrtValue) else x

    with _LOCK:
        return wrapped(function(*map(unwrapped, arguments), **options))


@cache
def device() -> Any:
    """The plugin's OrtEpDevice. It offers a software one only if its own variable asks for that."""
    try:
        import onnxruntime_ep_webgpu
    except ImportError:
        raise DeviceError('--device webgpu needs its plugin: `pip install "graphbuilder[webgpu]"`') from None
    with _LOCK:
        if PROVIDER not in ort.get_available_providers():
            ort.register_execution_provider_library("webgpu", onnxruntime_ep_webgpu.get_library_path())
    if offered := [each for each in ort.get_ep_devices() if each.ep_name == PROVIDER]:
        return offered[0]
    raise DeviceError(
        "no GPU was found for WebGPU; check its driver, or use --device cpu. "
        "ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER=1 allows a software device, which is slow"
    )


def open_session(model: onnx.ModelProto, options: Any, *, capture: bool = False) -> Any:
    # A pattern puts several tensors into one allocation, which needs addresses.
    options.enable_mem_pattern = False
    options.add_provider_for_devices([device()], {"enableInt64": "1", "enableGraphCapture": str(int(capture))})
    return call(ort.InferenceSession, model.SerializeToString(), options, enable_fallback=0)
