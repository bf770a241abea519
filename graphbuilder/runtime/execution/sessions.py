"""Opens onnxruntime sessions, and refuses one that would not run where it was asked to."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import onnx
import onnxruntime as ort

from graphbuilder.core.cores import usable_cores
from graphbuilder.core.errors import PROGRAMMING_ERRORS, DamageError, DeviceError, summary
from graphbuilder.kernels.library import Library
from graphbuilder.runtime.execution.devices import CUDA_PROVIDER, HOST, Device

# onnxruntime keeps these on the host by design when they work on shapes.
SHAPE_ARITHMETIC = frozenset(
    {
        "Add",
        "Cast",
        "Concat",
        "Div",
        "Equal",
        "Gather",
        "Mul",
        "Reshape",
        "Slice",
        "Squeeze",
        "Sub",
        "Unsqueeze",
        "Where",
    }
)
_WARNINGS, _ERRORS, _FATAL_ONLY = 2, 3, 4
# Nothing else in our graphs calls cuDNN.
_NEEDS_CUDNN = {"BiasSoftmaxFusion"}


@dataclass(frozen=True)
class Settings:
    device: Device = HOST
    # 0 leaves the choice to onnxruntime.
    threads: int = 0
    # Let a step be captured as a CUDA graph.
    capture: bool = False
    # A folder for onnxruntime's profiles.
    profile: Path | None = None
    # Other ranks in this process have the same weights.
    has_twins: bool = False
    # It is one of a rank's several segments.
    one_of_many: bool = False
    # Our kernels, or None for onnxruntime's own.
    library: Library | None = None


def open_session(
    model: onnx.ModelProto, path: Path, settings: Settings, given: Mapping[str, Any] | None = None
) -> Any:
    """`path` is the file that `model` came from, beside which its data lies.

    The OrtValues in `given` stand in for the initializers of those names, and must outlive the session.
    """
    options = ort.SessionOptions()
    options.intra_op_num_threads = settings.threads
    options.log_severity_level = _FATAL_ONLY
    # As bytes, since a folder's name need not be UTF-8.
    entries: dict[str, str | bytes] = {
        "session.model_external_initializers_file_folder_path": os.fsencode(path.parent.absolute())
    }
    for name, tensor in (given or {}).items():
        options.add_initializer(name, tensor)
    if settings.one_of_many:
        # Sessions that take turns should neither spin against each other nor each keep their peak memory.
        _register_shared_arena(settings.device)
        entries |= {"session.force_spinning_stop": "1", "session.use_env_allocators": "1"}
    if settings.profile:
        options.enable_profiling = True
        options.profile_file_prefix = str(settings.profile / f"{path.stem}-{model.graph.name}")
    providers: list[Any] = ["CPUExecutionProvider"]
    if settings.device != HOST:
        entries["session.record_ep_graph_assignment_info"] = "1"
        # In the arena, the weights would be rounded up to a power of two.
        entries["session.use_device_allocator_for_initializers"] = "1"
        cuda = {"use_tf32": 0, "enable_cuda_graph": int(settings.capture)}
        # One stream, and so one set of cuBLAS handles, for loading and for running.
        cuda["use_ep_level_unified_stream"] = 1
        providers = [
            (CUDA_PROVIDER, cuda | ({"device_id": settings.device.index} if settings.device.index else {}))
        ]
    for key, value in entries.items():
        options.add_session_config_entry(key, value)
    packed: list[object] = []
    if settings.library:
        threads = settings.threads or usable_cores()
        model, packed = settings.library.prepare(model, path.parent, options, threads)

    try:
        with _without_plugin_warning(settings.device):
            session = ort.InferenceSession(
                model.SerializeToString(),
                options,
                providers,
                enable_fallback=0,
                disabled_optimizers=_NEEDS_CUDNN,
            )
    except (MemoryError, *PROGRAMMING_ERRORS):
        raise
    except Exception as error:  # onnxruntime's errors share no base class
        blames_device = "NOT_IMPLEMENTED" in str(error) or "CUDA" in str(error)
        raise (DeviceError if blames_device else DamageError)(
            f"onnxruntime cannot load {path} on {settings.device.kind}: {summary(error)}"
        ) from None
    if settings.device != HOST:
        _check_placement(session, path)
    # A session does not keep the tensors that it was given alive.
    session._packed_weights = packed
    return session


@contextmanager
def _without_plugin_warning(device: Device) -> Iterator[None]:
    """Given a device_id, onnxruntime warns on the whole process's log that no plugin has that device.

    That log's level cannot be read, so it is left alone for the first GPU, which needs no device_id.
    """
    if not device.index:
        yield
        return
    ort.set_default_logger_severity(_ERRORS)
    try:
        yield
    finally:
        ort.set_default_logger_severity(_WARNINGS)


def _check_placement(session: Any, path: Path) -> None:
    if CUDA_PROVIDER not in session.get_providers():
        raise DeviceError(
            "the CUDA provider did not load; onnxruntime-gpu needs CUDA 13 and cuDNN 9 on the library path"
        )
    on_host = Counter(
        node.op_type
        for part in session.get_provider_graph_assignment_info()
        if part.ep_name.startswith("CPU")
        for node in part.get_nodes()
        if node.op_type not in SHAPE_ARITHMETIC
    )
    if on_host:
        nodes = ", ".join(f"{count} {op}" for op, count in on_host.most_common(4))
        raise DeviceError(f"{path} would run nodes on the CPU ({nodes}); build it with --target cuda")


@cache
def _register_shared_arena(device: Device) -> None:
    """Only sessions that ask for it use it, so other code in the process is not affected."""
    name, provider = ("Cpu", "CPUExecutionProvider") if device == HOST else ("Cuda", CUDA_PROVIDER)
    arena = ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR
    memory = ort.OrtMemoryInfo(name, arena, device.index, ort.OrtMemType.DEFAULT)
    ort.create_and_register_allocator_v2(provider, memory, {}, ort.OrtArenaCfg({}))
