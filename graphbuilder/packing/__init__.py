"""`gb.pack`: a folder that has our speed and our shards in any onnxruntime host."""

from graphbuilder.packing.folders import pack

__all__ = ["pack"]
