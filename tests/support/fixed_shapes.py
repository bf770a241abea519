"""What a file with fixed shapes must be."""

import onnx

FIXED = {"target": "portable", "opset": 17, "shapes": {"batch": 1, "seq": 4, "wanted": 4, "capacity": 32}}


def assert_static(path, opset=None):
    onnx.checker.check_model(path, full_check=True)
    model = onnx.load(path, load_external_data=False)
    assert not {node.op_type for node in model.graph.node} & {
        "Shape",
        "Size",
        "Range",
        "If",
        "Loop",
        "Scan",
        "NonZero",
    }
    values = (*model.graph.input, *model.graph.output, *model.graph.value_info)
    assert not [
        value.name for value in values if any(dim.dim_param for dim in value.type.tensor_type.shape.dim)
    ]
    assert opset is None or [(each.domain, each.version) for each in model.opset_import] == [("", opset)]


def fixed_steps(row):
    """A prompt, chunks, and single tokens up to the last of 32 slots."""
    return [row[:10], row[10:11], row[11:29], row[29:30], row[30:31], row[31:]]
