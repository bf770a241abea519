"""Where a model runs. Each backend has its memory, its sessions and its load passes."""

import re

from graphbuilder.runtime.backends.base import Backend
from graphbuilder.runtime.backends.cpu import HOST
from graphbuilder.runtime.backends.cuda import CUDA
from graphbuilder.runtime.backends.webgpu import WebGPU
from graphbuilder.util.errors import OptionError


def choose_device(name: str, local_rank: int = 0) -> Backend:
    """The backend that a `--device` names, for one of this host's ranks."""
    if name == "cpu":
        return HOST
    if name == "webgpu":
        return WebGPU.choose()
    if match := re.fullmatch(r"cuda(?::(\d+))?", str(name)):
        return CUDA.choose(None if match[1] is None else int(match[1]), local_rank)
    raise OptionError(f"the device {name!r} is not cpu, cuda, cuda:N or webgpu")
