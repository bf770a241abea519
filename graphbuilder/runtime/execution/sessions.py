"""Opens onnxruntime sessions on a backend."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import onnx
import onnxruntime as ort

from graphbuilder.core.errors import PROGRAMMING_ERRORS, DamageError, DeviceError, summary
from graphbuilder.runtime.backends.base import Backend, Load, LoadPass
from graphbuilder.runtime.backends.cpu import HOST

_LOG_FATAL_ONLY = 4
# Nothing else in our graphs calls cuDNN.
_NEEDS_CUDNN = {"BiasSoftmaxFusion"}


@dataclass(frozen=True)
class Settings:
    device: Backend = HOST
    # 0 leaves the choice to onnxruntime.
    threads: int = 0
    passes: tuple[LoadPass, ...] = ()
    # Let a step be captured as a CUDA graph.
    capture: bool = False
    # A folder for onnxruntime's profiles.
    profile: Path | None = None
    # Other ranks in this process have the same weights.
    shares_weights: bool = False
    # The session is one of a rank's several segments.
    is_segment: bool = False


def open_session(
    model: onnx.ModelProto, path: Path, settings: Settings, given: Mapping[str, Any] | None = None
) -> Any:
    """A session of `model`, whose data lies beside `path`.

    The OrtValues in `given` stand in for the initializers of those names, and must outlive the session.
    """
    device, options = settings.device, ort.SessionOptions()
    options.intra_op_num_threads = settings.threads
    options.log_severity_level = _LOG_FATAL_ONLY
    entries, provider_options = device.session_options(capture=settings.capture)
    if settings.is_segment:
        # Sessions that take turns should neither spin against each other nor each keep their peak memory.
        _register_shared_arena(device)
        entries |= {"session.force_spinning_stop": "1", "session.use_env_allocators": "1"}
    for key, value in entries.items():
        options.add_session_config_entry(key, value)
    # As bytes, since a folder's name need not be UTF-8.
    options.add_session_config_entry(
        "session.model_external_initializers_file_folder_path", os.fsencode(path.parent.absolute())
    )
    for name, tensor in (given or {}).items():
        options.add_initializer(name, tensor)
    if settings.profile:
        options.enable_profiling = True
        options.profile_file_prefix = str(settings.profile / f"{path.stem}-{model.graph.name}")
    load = Load(model, path.parent, options, settings.threads)
    for load_pass in settings.passes:
        load_pass(load)

    try:
        with device.opening():
            session = ort.InferenceSession(
                load.model.SerializeToString(),
                options,
                [(device.provider, provider_options)],
                enable_fallback=0,
                disabled_optimizers=_NEEDS_CUDNN,
            )
    except (MemoryError, *PROGRAMMING_ERRORS):
        raise
    except Exception as error:  # onnxruntime's errors share no base class
        blames_device = "NOT_IMPLEMENTED" in str(error) or "CUDA" in str(error)
        raise (DeviceError if blames_device else DamageError)(
            f"onnxruntime cannot load {path} on {device.name}: {summary(error)}"
        ) from None
    device.check_placement(session, path)
    session._keep_alive = load.keep_alive
    return session


@cache
def _register_shared_arena(device: Backend) -> None:
    """Registers an arena that only the sessions that ask for it use, so other code is not affected."""
    arena = ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR
    memory = ort.OrtMemoryInfo(device.memory_name, arena, device.index, ort.OrtMemType.DEFAULT)
    ort.create_and_register_allocator_v2(device.provider, memory, {}, ort.OrtArenaCfg({}))
