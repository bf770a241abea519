"""Finds the nodes of a graph that the CUDA provider leaves on the host, and the copies that it adds."""

import tempfile
from collections import Counter
from pathlib import Path

import onnx
import onnxruntime as ort

from graphbuilder.folder.protos import all_nodes, read_model
from graphbuilder.runtime.execution.segments import cut, make_inputs, movable_weights

# What onnxruntime keeps on the host by design. Spelled out here, so that the runtime's own list is checked.
ON_SHAPES = {"Add", "Cast", "Concat", "Div", "Equal", "Gather", "Mul"}
ON_SHAPES |= {"Reshape", "Slice", "Squeeze", "Sub", "Unsqueeze", "Where"}


def misplaced(path):
    """Over all segments of one rank's graph."""
    model = read_model(path)
    parts = cut(model, [value.name for value in model.graph.output])
    segments = [part for part in parts if isinstance(part, onnx.ModelProto)]
    for segment in segments if len(parts) > 1 else ():
        make_inputs(segment, {tensor.name for tensor in movable_weights(model.graph)})
    return sum((_misplaced(segment, path.parent) for segment in segments), Counter())


def _misplaced(model, folder):
    with tempfile.TemporaryDirectory() as scratch:
        options = ort.SessionOptions()
        options.log_severity_level = 3
        options.optimized_model_filepath = str(Path(scratch, "placed.onnx"))
        for key, value in {
            "model_external_initializers_file_folder_path": str(folder),
            "optimized_model_external_initializers_file_name": "placed.data",
            "record_ep_graph_assignment_info": "1",
        }.items():
            options.add_session_config_entry(f"session.{key}", value)
        session = ort.InferenceSession(
            model.SerializeToString(), options, ["CUDAExecutionProvider"], enable_fallback=0
        )
        placed = onnx.load(options.optimized_model_filepath, load_external_data=False)
    assert "CUDAExecutionProvider" in session.get_providers()
    parts = [part for part in session.get_provider_graph_assignment_info() if part.ep_name.startswith("CPU")]
    on_host = Counter(
        node.op_type for part in parts for node in part.get_nodes() if node.op_type not in ON_SHAPES
    )
    return on_host + Counter(
        node.op_type for node in all_nodes(placed.graph.node) if node.op_type.startswith("Memcpy")
    )
