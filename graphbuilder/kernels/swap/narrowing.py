"""What a quantized graph gains on our kernels: attention in 16-bit products, and a cache of codes."""

from collections.abc import Iterable, Iterator, Sequence

import onnx
import onnx_ir as ir

from graphbuilder.core.regions import REGION_KEY
from graphbuilder.core.target import INT8_ARITHMETIC
from graphbuilder.folder.protos import all_nodes, attributes
from graphbuilder.kernels.swap.editing import DOMAIN, FLOAT, Swap, set_attributes

# A model with this entry in its metadata is narrow whatever its nodes are, as a segment of a larger one is.
_NARROW_KEY = "graphbuilder.narrow"
_INTEGER_PRODUCTS = ("DynamicQuantizeMatMul", "MatMulInteger", "MatMulIntegerToFloat", "QLinearMatMul")
ATTENTION_OPS = ("Attention", "ChooseKeys", "GroupQueryAttention")
# For each input of our ops that may be a cache, the output that is the same cache after the step.
_CACHE_PORTS = {
    ("Attention", 1): None,
    ("Attention", 2): None,
    ("CacheWrite", 0): 0,
    ("ChooseKeys", 1): None,
    ("GroupQueryAttention", 3): 1,
    ("GroupQueryAttention", 4): 2,
}
_SCALE_BYTES = 4


def is_narrow(model: onnx.ModelProto) -> bool:
    """Whether a model's products round their activations to 8 bits, beside which 16 lose nothing."""
    return any(entry.key == _NARROW_KEY for entry in model.metadata_props) or any(
        map(_rounds_activations, all_nodes(model.graph.node))
    )


def mark_as_narrow(model: onnx.ModelProto) -> None:
    model.metadata_props.add(key=_NARROW_KEY, value="1")


def _rounds_activations(node: onnx.NodeProto) -> bool:
    if node.op_type not in ("MatMulNBits", "QMoE"):
        return node.op_type in _INTEGER_PRODUCTS
    is_region = any(entry.key == REGION_KEY for entry in node.metadata_props)
    return bool(
        attributes(node).get("accuracy_level", INT8_ARITHMETIC if is_region else 0) == INT8_ARITHMETIC
    )


def narrow_attention(swap: Swap) -> None:
    for node in swap.model.graph.all_nodes():
        if node.domain == DOMAIN and node.op_type in ATTENTION_OPS:
            set_attributes(node, is_narrow=True)


def code_caches(swap: Swap, caches: Iterable[Sequence[str]], *, narrows_floats: bool) -> None:
    """Gives each token of a cache a scale, which follows its codes. A cache of floats becomes one of int16.

    `caches` has the names of each layer's inputs. One that any stock node reads stays as it is.
    """
    inputs = {value.name: value for value in swap.model.graph.inputs}
    kinds = {ir.DataType.INT8: ir.DataType.INT8} | ({FLOAT: ir.DataType.INT16} if narrows_floats else {})
    for names in caches:
        values = [value for name in names if name in inputs for value in _stages(inputs[name])]
        if all(value.dtype in kinds and value.shape and _is_all_ours(value) for value in values):
            for value in values:
                _hold_as_codes(value, kinds[value.dtype or FLOAT])


def _stages(cache: ir.Value) -> Iterator[ir.Value]:
    """A cache as it comes in, and as our nodes give it out."""
    yield cache
    for node, index in cache.uses():
        if node.domain == DOMAIN and (output := _CACHE_PORTS.get((node.op_type, index))) is not None:
            yield from _stages(node.outputs[output])


def _is_all_ours(cache: ir.Value) -> bool:
    return bool(cache.uses() or cache.is_graph_output()) and all(
        (node.domain == DOMAIN and (node.op_type, index) in _CACHE_PORTS)
        or (node.op_type == "Shape" and 0 <= node.attributes.get_int("end", 4) < 4)
        for node, index in cache.uses()
    )


def _hold_as_codes(cache: ir.Value, dtype: ir.DataType) -> None:
    assert cache.shape is not None
    *leading, width = cache.shape
    assert isinstance(width, int)
    cache.type = ir.TensorType(dtype)
    cache.shape = ir.Shape([*leading, width + _SCALE_BYTES // int(dtype.itemsize)])
    for node, _ in cache.uses():
        if node.domain == DOMAIN:
            set_attributes(node, has_token_scales=True)
