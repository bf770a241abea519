"""onnxruntime's WebGPU plugin: its device, and a lock around it, since two threads in it crash it."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache
from threading import RLock
from typing import Any

import onnx
import onnxruntime as ort

from graphbuilder.core.target import MICROSOFT, OLDEST_ONNXRUNTIME, file_format
from graphbuilder.util.errors import DeviceError

PROVIDER = "WebGpuExecutionProvider"
_LOCK = RLock()


class Locked:
    """A session, a binding or a tensor of the plugin, which is called and freed only under the lock.

    `sessions` are those whose memory it may hold. Freeing that after its session crashes too.
    """

    def __init__(self, inner: Any, sessions: Iterable[object]) -> None:
        self._inner, self._sessions = inner, set(sessions)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def method(*arguments: Any) -> Any:
            if isinstance(self._inner, ort.IOBinding):
                self._sessions.update(*(each._sessions for each in arguments if isinstance(each, Locked)))
            return call(getattr(type(self._inner), name), self, *arguments)

        return method

    def __del__(self) -> None:
        with _LOCK:
            self._inner = None
            self._sessions.clear()


def call(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Calls onnxruntime under the lock, with `Locked` objects in place of the plugin's own."""
    with _LOCK:
        result = function(*map(_unlocked, arguments), **options)
        return _locked(result, arguments[0]._sessions if isinstance(arguments[0], Locked) else ())


def _unlocked(x: Any) -> Any:
    return list(map(_unlocked, x)) if isinstance(x, list) else x._inner if isinstance(x, Locked) else x


def _locked(x: Any, sessions: Iterable[object]) -> Any:
    if isinstance(x, list):
        return [_locked(each, sessions) for each in x]
    if isinstance(x, ort.InferenceSession):
        return Locked(x, [x])
    return Locked(x, sessions) if isinstance(x, ort.IOBinding | ort.OrtValue) else x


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


def open_session(model: onnx.ModelProto, options: Any = None, *, capture: bool = False) -> Any:
    """A `Locked` session on the device."""
    options = options or ort.SessionOptions()
    # A pattern puts several tensors into one allocation, which needs addresses.
    options.enable_mem_pattern = False
    options.add_provider_for_devices(
        [device()], {"enableInt64": "1", "enableGraphCapture": str(int(capture))}
    )
    return call(ort.InferenceSession, model.SerializeToString(), options, enable_fallback=0)


def small_model(
    nodes: Sequence[onnx.NodeProto],
    inputs: Sequence[onnx.ValueInfoProto],
    outputs: Sequence[onnx.ValueInfoProto],
) -> onnx.ModelProto:
    """A model of a few nodes, for the runtime's own use."""
    ir_version, opset = file_format(OLDEST_ONNXRUNTIME)
    opsets = [onnx.helper.make_opsetid("", opset), onnx.helper.make_opsetid(MICROSOFT, 1)]
    graph = onnx.helper.make_graph(nodes, "graphbuilder", inputs, outputs)
    return onnx.helper.make_model(graph, ir_version=ir_version, opset_imports=opsets)
