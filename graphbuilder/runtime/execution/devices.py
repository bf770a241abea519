"""Where a model runs."""

import re
from dataclasses import dataclass

import onnxruntime as ort

from graphbuilder.core.errors import DeviceError, OptionError
from graphbuilder.runtime.execution import cudart

CUDA_PROVIDER = "CUDAExecutionProvider"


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
            f"this onnxruntime has no CUDA provider; `pip uninstall onnxruntime`, then {cudart.INSTALL}"
        )
    count = cudart.gpu_count()
    if count == 0:
        raise DeviceError(
            "no GPU was found; check `nvidia-smi` and CUDA_VISIBLE_DEVICES, or use --device cpu"
        )
    if match[1] is not None and int(match[1]) >= count:
        raise DeviceError(f"there is no {name}: the last GPU is cuda:{count - 1}")
    return Device("cuda", local_rank % count if match[1] is None else int(match[1]))
