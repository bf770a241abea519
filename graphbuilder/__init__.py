"""Builds attention and whole models as ONNX graphs, and shards, runs and verifies them."""

import os
import sys
from importlib import import_module
from typing import TYPE_CHECKING

from graphbuilder.util.errors import (
    DamageError,
    DeviceError,
    Error,
    FolderError,
    GraphError,
    InputError,
    NumericError,
    OptionError,
    RankError,
    SourceError,
)

if TYPE_CHECKING:
    from graphbuilder import layers, ops
    from graphbuilder.checkpoint.opening import read_checkpoint
    from graphbuilder.export.build import build
    from graphbuilder.models.custom import Block, Function, LanguageModel
    from graphbuilder.packing import pack
    from graphbuilder.runtime.chat import Chat
    from graphbuilder.runtime.engine.sequence import Completion
    from graphbuilder.runtime.model import Model, load
    from graphbuilder.runtime.plain_session import open_session
    from graphbuilder.runtime.state import State
    from graphbuilder.specs.layers import AttentionSpec, LatentSpec, RotarySpec
    from graphbuilder.specs.models import MLPSpec, NormSpec
    from graphbuilder.specs.recurrent import LinearAttentionSpec, ShortConvSpec
    from graphbuilder.tracing.graph import Graph, current_mesh
    from graphbuilder.tracing.tensor import Tensor
    from graphbuilder.verification import Report, check_graph, verify

__version__ = "0.3.0"

# onnxruntime's wheels upload telemetry by default, and read this variable only as they are imported.
if os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1") == "1" and "onnxruntime" in sys.modules:
    sys.modules["onnxruntime"].disable_telemetry_events()

__all__ = [
    "AttentionSpec",
    "Block",
    "Chat",
    "Completion",
    "DamageError",
    "DeviceError",
    "Error",
    "FolderError",
    "Function",
    "Graph",
    "GraphError",
    "InputError",
    "LanguageModel",
    "LatentSpec",
    "LinearAttentionSpec",
    "MLPSpec",
    "Model",
    "NormSpec",
    "NumericError",
    "OptionError",
    "RankError",
    "Report",
    "RotarySpec",
    "ShortConvSpec",
    "SourceError",
    "State",
    "Tensor",
    "build",
    "check_graph",
    "current_mesh",
    "layers",
    "load",
    "open_session",
    "ops",
    "pack",
    "read_checkpoint",
    "verify",
]

# Resolved on first use, so that `--help` is quick and importing `core` pulls in nothing above it.
_HOMES = {
    "checkpoint.opening": ("read_checkpoint",),
    "specs.models": ("MLPSpec", "NormSpec"),
    "specs.recurrent": ("LinearAttentionSpec", "ShortConvSpec"),
    "specs.layers": ("AttentionSpec", "LatentSpec", "RotarySpec"),
    "export.build": ("build",),
    "models.custom": ("Block", "Function", "LanguageModel"),
    "packing": ("pack",),
    "runtime.engine.sequence": ("Completion",),
    "runtime.chat": ("Chat",),
    "runtime.model": ("Model", "load"),
    "runtime.plain_session": ("open_session",),
    "runtime.state": ("State",),
    "tracing.graph": ("Graph", "current_mesh"),
    "tracing.tensor": ("Tensor",),
    "verification": ("Report", "check_graph", "verify"),
}


def __getattr__(name: str) -> object:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    if name in __all__:
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
