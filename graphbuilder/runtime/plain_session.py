"""`gb.open_session`: anyone's graph, on our kernels."""

from os import PathLike
from pathlib import Path

import onnxruntime as ort

from graphbuilder.core.target import COLLECTIVES
from graphbuilder.folder.protos import read_model
from graphbuilder.kernels.library import Kernels, choose_library
from graphbuilder.runtime.backends.cpu import HOST
from graphbuilder.runtime.execution import sessions
from graphbuilder.util.cores import check_threads
from graphbuilder.util.errors import InputError


def open_session(
    path: str | PathLike[str], *, threads: int | None = None, kernels: Kernels = "auto"
) -> ort.InferenceSession:
    """A plain session of an .onnx file on the CPU, in which our kernels run the nodes that they can.

    `threads` and `kernels` are as for `gb.load`.
    """
    check_threads(threads)
    model = read_model(Path(path))
    if any(node.domain == COLLECTIVES for node in model.graph.node):
        raise InputError(f"{path} is one rank of a sharded build; open its folder with gb.load")
    settings = sessions.Settings(threads=threads or 0, passes=HOST.load_passes(choose_library(kernels)))
    return sessions.open_session(model, Path(path), settings)
