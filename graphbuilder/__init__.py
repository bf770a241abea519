"""Builds attention and whole models as ONNX graphs, and shards, runs and verifies them."""

import os
import sys

import lazy_loader

__version__ = "0.3.0"

# onnxruntime's wheels upload telemetry by default, and read this variable only as they are imported.
if os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1") == "1" and "onnxruntime" in sys.modules:
    sys.modules["onnxruntime"].disable_telemetry_events()

# So that `--help` is quick, and importing one package pulls in none above it.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
