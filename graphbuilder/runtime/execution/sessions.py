"""Opens onnxruntime sessions on a backend."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
import onnxruntime as ort

from graphbuilder.folder.protos import with_links_followed
from graphbuilder.kernels.library import Caches
from graphbuilder.runtime.backends.base import Backend, Load, LoadPass
from graphbuilder.runtime.backends.cpu import HOST
from graphbuilder.util.cores import usable_cores
from graphbuilder.util.errors import PROGRAMMING_ERRORS, DamageError, DeviceError, Error, summary

_LOG_FATAL_ONLY = 4
# onnxruntime names the loop that a failing node lies in first, and that node last.
_FAILED_MOD = re.compile(
    r".*Name:'(?:([^']*)/)?(score_mod|mask_mod)/(\w+)_\d+' Status Message: (.*)", re.DOTALL
)


@dataclass(frozen=True)
class Settings:
    device: Backend = HOST
    # 0 stands for every usable core.
    threads: int = 0
    passes: tuple[LoadPass, ...] = ()
    # Let a step be captured and replayed.
    capture: bool = False
    # A folder for onnxruntime's profiles.
    profile: Path | None = None
    # Other ranks in this process have the same weights.
    shares_weights: bool = False
    # The session is one of a rank's several segments.
    is_segment: bool = False
    # Compute nodes may run on the CPU beside a GPU.
    falls_back: bool = False
    # The caches that will be held in whatever type and width the session takes them.
    caches: Caches = ()


def open_session(
    model: onnx.ModelProto, path: Path, settings: Settings, given: Mapping[str, Any] | None = None
) -> Any:
    """A session of `model`, whose data lies beside `path`.

    The OrtValues in `given` stand in for the initializers of those names, and must outlive the session.
    """
    device, options = settings.device, ort.SessionOptions()
    # Left to choose, onnxruntime would pin a thread to every core of the host, whichever are allowed.
    threads = (settings.threads or usable_cores()) if device.is_host or settings.falls_back else 1
    options.intra_op_num_threads = threads
    options.log_severity_level = _LOG_FATAL_ONLY
    if settings.is_segment:
        # Sessions that take turns should not spin against each other.
        options.add_session_config_entry("session.force_spinning_stop", "1")
    for name, tensor in (given or {}).items():
        options.add_initializer(name, tensor)
    if settings.profile:
        options.enable_profiling = True
        options.profile_file_prefix = str(settings.profile / f"{path.stem}-{model.graph.name}")
    load = Load(model, path, options, settings.capture, settings.is_segment, settings.caches)
    for load_pass in settings.passes:
        load_pass(load)

    load.model, folder = with_links_followed(load.model, path.parent)
    # As bytes, since a folder's name need not be UTF-8.
    options.add_session_config_entry(
        "session.model_external_initializers_file_folder_path", os.fsencode(folder)
    )
    try:
        session = device.open(load)
    except (Error, MemoryError, *PROGRAMMING_ERRORS):
        raise
    except Exception as error:  # onnxruntime's errors share no base class
        blames_device = any(word in str(error) for word in ("NOT_IMPLEMENTED", "CUDA", "WebGPU"))
        raise (DeviceError if blames_device else DamageError)(
            f"onnxruntime cannot load {path} on {device.name}: {summary(error)}"
        ) from None
    if not settings.falls_back and (nodes := device.misplaced(session)):
        raise DeviceError(
            f"{path} would run nodes on the CPU ({nodes}); build it with --target {device.name}, "
            "or if it is such a build, use --device cpu"
        )
    session._keep_alive = load.keep_alive
    return session


@contextmanager
def explaining_failures() -> Iterator[None]:
    """Turns what a session raises while it runs into one of our errors."""
    try:
        with naming_failed_mods():
            yield
    except (Error, MemoryError, *PROGRAMMING_ERRORS):
        raise
    except Exception as error:  # onnxruntime's errors share no base class
        raise Error(f"onnxruntime failed: {summary(error)}") from None


@contextmanager
def naming_failed_mods() -> Iterator[None]:
    """Turns a failure inside a mod into an error that names it, and lets any other pass."""
    try:
        yield
    except Exception as error:
        if isinstance(error, Error) or not (match := _FAILED_MOD.fullmatch(str(error))):
            raise
        layer, mod, op, message = match.groups()
        place = f" of {layer}" if layer else ""
        raise Error(f"the {mod}{place} failed in its {op}: {summary(Error(message))}") from None
