"""Reads ONNX files without their weights, and refuses one whose weights lie outside its folder."""

import math
import os
from collections.abc import Iterable, Iterator
from copy import deepcopy
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError
from onnx.helper import get_attribute_value
from onnx_ir import DataType

from graphbuilder.util.errors import DamageError


def read_model(path: Path) -> onnx.ModelProto:
    try:
        model = onnx.load_model(path, format="protobuf", load_external_data=False)
    except OSError as error:
        raise DamageError(f"cannot read {path}: {error.strerror}") from None
    except DecodeError:
        model = onnx.ModelProto()
    if not (model.graph.node and model.graph.output and model.opset_import):
        raise DamageError(f"{path} is truncated or is not an ONNX model")
    for name, needed in data_files(model).items():
        data = path.parent / name
        # In Hugging Face's cache, both files are links into one other folder.
        homes = (path.parent.resolve(), path.resolve().parent)
        if Path(name).is_absolute() or not any(map(data.resolve().is_relative_to, homes)):
            raise DamageError(f"{path} has a data path that leaves its folder: {name}")
        if not data.is_file():
            raise DamageError(f"{data} is missing")
        if data.stat().st_size < needed:
            raise DamageError(f"{data} is truncated: it has {data.stat().st_size} bytes of {needed}")
    return model


def model_like(model: onnx.ModelProto, graph: onnx.GraphProto) -> onnx.ModelProto:
    """A model of the graph, with another's versions and producer."""
    header = {key: getattr(model, key) for key in ("ir_version", "producer_name", "producer_version")}
    return onnx.helper.make_model(graph, opset_imports=model.opset_import, **header)


def data_files(model: onnx.ModelProto) -> dict[str, int]:
    """The least size of each file that the model's tensors lie in."""
    sizes: dict[str, int] = {}
    for tensor in all_tensors(model):
        if place := external_place(tensor):
            name, offset, size = place
            sizes[name] = max(offset + size, sizes.get(name, 0))
    return sizes


def with_links_followed(model: onnx.ModelProto, folder: Path) -> tuple[onnx.ModelProto, Path]:
    """The model and the folder of its data, such that no data file is a link out of that folder.

    onnxruntime refuses such links, of which Hugging Face's cache is made.
    """
    targets = {name: (folder / name).resolve() for name in data_files(model)}
    if all(target.is_relative_to(folder.resolve()) for target in targets.values()):
        return model, folder.absolute()
    home, moved = Path(os.path.commonpath([target.parent for target in targets.values()])), deepcopy(model)
    for entry in (entry for tensor in all_tensors(moved) for entry in tensor.external_data):
        if entry.key == "location":
            entry.value = str(targets[entry.value].relative_to(home))
    return moved, home


def all_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    yield from (tensor for graph in all_graphs(model.graph) for tensor in graph.initializer)
    yield from (attribute.t for node in all_nodes(model.graph.node) for attribute in node.attribute)


def external_place(tensor: onnx.TensorProto) -> tuple[str, int, int] | None:
    """The file that the tensor lies in, and its offset and length there."""
    place = {entry.key: entry.value for entry in tensor.external_data}
    if "location" not in place:
        return None
    offset, size = (int(place[key]) if place.get(key, "").isdecimal() else 0 for key in ("offset", "length"))
    return place["location"].replace("\0", ""), offset, size


def bodies(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.type == onnx.AttributeProto.GRAPH]


def all_graphs(graph: onnx.GraphProto) -> list[onnx.GraphProto]:
    """The bodies of its branches and loops, innermost first, and then the graph itself."""
    return [*(inner for node in graph.node for body in bodies(node) for inner in all_graphs(body)), graph]


def all_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """With those inside branches and loops."""
    for node in nodes:
        yield node
        for body in bodies(node):
            yield from all_nodes(body.node)


def attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {attribute.name: get_attribute_value(attribute) for attribute in node.attribute}


def value_types(graph: onnx.GraphProto) -> dict[str, onnx.ValueInfoProto]:
    return {value.name: value for value in (*graph.input, *graph.value_info, *graph.output)}


def shape_of(value: onnx.ValueInfoProto) -> tuple[int | str, ...]:
    dims = value.type.tensor_type.shape.dim
    return tuple(dim.dim_value if dim.HasField("dim_value") else dim.dim_param or "?" for dim in dims)


def dtype_of(value: onnx.ValueInfoProto) -> Any:
    """None for anything but a tensor."""
    kind = value.type.tensor_type.elem_type
    return onnx.helper.tensor_dtype_to_np_dtype(kind) if kind in onnx.helper.get_all_tensor_dtypes() else None


def tensor_bytes(tensor: onnx.TensorProto) -> int:
    """The size of a tensor's data, in which 4-bit numbers lie two to a byte."""
    return math.ceil(math.prod(tensor.dims) * DataType(tensor.data_type).itemsize)
