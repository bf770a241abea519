"""Lets GroupQueryAttention take its fastest CUDA kernels.

Its `query_seqlens` input rules out XQA, cuDNN and Flash's fast decode. Only several rows that each add
several tokens to a filled cache need that input, and those can go a row at a time instead.
"""

import onnx

from graphbuilder.folder.manifest import Manifest
from graphbuilder.runtime.execution.protos import all_nodes

_QUERY_LENGTHS = 16


def gains_without_query_lengths(manifest: Manifest, device: str) -> bool:
    return device != "cpu" and any(
        lowering.chosen == "group_query" for rank in manifest.ranks for lowering in rank.lowerings
    )


def drop_query_lengths(model: onnx.ModelProto) -> None:
    """After a first step, every row must then fill the step's whole width."""
    for node in all_nodes(model.graph.node):
        if node.op_type == "GroupQueryAttention":
            del node.input[_QUERY_LENGTHS:]
            while not node.input[-1]:
                del node.input[-1]
