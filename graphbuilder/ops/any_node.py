"""Emits an ONNX node that has no op of its own."""

from collections.abc import Sequence
from typing import Any

import onnx
import onnx_ir as ir
from numpy.typing import DTypeLike

from graphbuilder.core.dims import Dim
from graphbuilder.core.dtypes import as_dtype
from graphbuilder.core.graphs import ELEMENTWISE
from graphbuilder.core.target import MICROSOFT, NEWEST_OPSET, Capability, Feature
from graphbuilder.ops.checks import graph_of, mixed_axis
from graphbuilder.tracing.graph import Graph, Type, current_graph
from graphbuilder.tracing.tensor import Tensor
from graphbuilder.util.errors import summary

# Any graph can have the ops of this opset.
_USUAL_OPSET = 21


def onnx_node(
    op: str,
    *inputs: Tensor | None,
    domain: str = "",
    outputs: int | Sequence[tuple[DTypeLike, Sequence[Dim]]] = 1,
    per_token: bool = False,
    **attributes: Any,
) -> Any:
    """Emits any node of ONNX or of onnxruntime's `com.microsoft`, and gives its result, or a list of several.

    `outputs` is their count, or each one's dtype and shape where ONNX cannot infer those. An op that is not
    elementwise is taken to mix tokens, unless `per_token` promises that it treats each alone.
    """
    graph, given = current_graph(), [x for x in inputs if x is not None]
    if domain and not (domain == MICROSOFT and graph.target.has(Capability.CONTRIB_OPS)):
        graph.refuse("onnx_node", f"the {graph.target.name} target has no ops of the domain {domain!r:.40}")
    if not (domain or onnx.defs.has(op, NEWEST_OPSET)):
        graph.refuse("onnx_node", f"ONNX has no op {op!r:.40} up to opset {NEWEST_OPSET}")
    for x in given:
        graph_of("onnx_node", x)
        for axis in () if per_token or (op in ELEMENTWISE and not domain) else range(x.rank):
            mixed_axis(f"{op}, without per_token=True", x, axis)
    is_recent = not (domain or onnx.defs.has(op, _USUAL_OPSET)) or op == "GroupNormalization"
    if not isinstance(outputs, int):
        types = [(as_dtype(dtype), tuple(shape)) for dtype, shape in outputs]
    elif domain:
        graph.refuse(op, "ONNX cannot infer its results; pass outputs=[(dtype, shape)]")
    else:
        types = _inferred(graph, op, inputs, outputs, attributes, NEWEST_OPSET if is_recent else _USUAL_OPSET)
    # That feature stands for the newest opset.
    needs = [Feature.ATTENTION] if is_recent else []
    results = graph.emit_many(op, inputs, types, domain=domain, needs=needs, unique=True, **attributes)
    return results[0] if len(results) == 1 else results


def _inferred(
    graph: Graph, op: str, inputs: Sequence[Tensor | None], count: int, attributes: dict[str, Any], opset: int
) -> list[Type]:
    names = ["" if x is None else f"x{place}" for place, x in enumerate(inputs)]
    given = {name: x for name, x in zip(names, inputs, strict=True) if x is not None}
    types = {
        name: onnx.helper.make_tensor_type_proto(
            ir.DataType.from_numpy(x.dtype), [dim if isinstance(dim, int) else str(dim) for dim in x.shape]
        )
        for name, x in given.items()
    }
    constants = {
        name: ir.to_proto(x.value.const_value) for name, x in given.items() if x.value.const_value is not None
    }
    try:
        node = onnx.helper.make_node(op, names, [f"y{place}" for place in range(count)], **attributes)
        found = onnx.shape_inference.infer_node_outputs(
            onnx.defs.get_schema(op, opset), node, types, constants
        )
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError) as error:
        graph.refuse(op, summary(error), *given.values())
    results = []
    for tensor in (found.get(name, onnx.TypeProto()).tensor_type for name in node.output):
        dims = [dim.dim_value if dim.HasField("dim_value") else dim.dim_param for dim in tensor.shape.dim]
        if "" in dims or not tensor.HasField("shape"):
            graph.refuse(op, "ONNX cannot infer its results; pass outputs=[(dtype, shape)]", *given.values())
        results.append((ir.DataType(tensor.elem_type).numpy(), tuple(dims)))
    return results
