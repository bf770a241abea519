"""A graph compiler for attention: build, shard, run and verify ONNX models."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from graphbuilder import layers, ops
    from graphbuilder.core.errors import Error
    from graphbuilder.core.graph import Graph
    from graphbuilder.core.specs import AttentionSpec, MLPSpec, NormSpec, RotarySpec
    from graphbuilder.core.tensor import Tensor
    from graphbuilder.export.build import build
    from graphbuilder.export.graphs import Block
    from graphbuilder.runtime.model import load
    from graphbuilder.verification import check_graph, verify

__version__ = "0.2.0"
__all__ = [
    "AttentionSpec",
    "Block",
    "Error",
    "Graph",
    "MLPSpec",
    "NormSpec",
    "RotarySpec",
    "Tensor",
    "build",
    "check_graph",
    "layers",
    "load",
    "ops",
    "verify",
]

# Resolved on first use, so that `--help` is quick and importing `core` pulls in nothing above it.
_HOMES = {
    "AttentionSpec": "core.specs",
    "Block": "export.graphs",
    "Error": "core.errors",
    "Graph": "core.graph",
    "MLPSpec": "core.specs",
    "NormSpec": "core.specs",
    "RotarySpec": "core.specs",
    "Tensor": "core.tensor",
    "build": "export.build",
    "check_graph": "verification",
    "load": "runtime.model",
    "verify": "verification",
}


def __getattr__(name: str) -> object:
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    if name in __all__:
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
