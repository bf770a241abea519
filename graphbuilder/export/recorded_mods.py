"""Records a build's `score_mod` and `mask_mod` as ONNX models of their own, which `verify` evaluates."""

import base64
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import onnx
import onnx_ir as ir

from graphbuilder.core.annotations import RecordedMods
from graphbuilder.core.dims import Shape
from graphbuilder.core.target import TARGETS
from graphbuilder.ops.mods import Mods
from graphbuilder.tracing.graph import Graph, current_graph
from graphbuilder.tracing.model_scope import MaskMod, ScoreMod
from graphbuilder.tracing.tensor import Tensor
from graphbuilder.util.errors import GraphError

MAX_MOD_BYTES = 1 << 24
_ARGUMENTS: dict[str, tuple[str, Shape]] = {
    "score": ("float32", (1, "heads", "queries", "keys")),
    "head": ("int64", (1, "heads", 1, 1)),
    "query": ("int64", (1, 1, "queries", 1)),
    "key": ("int64", (1, 1, 1, "keys")),
}


def record_mods(
    score_mod: ScoreMod | None, mask_mod: MaskMod | None, token_inputs: Mapping[str, str]
) -> RecordedMods | None:
    def visible(score: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return mods.narrowed(key >= 0, score.shape, head, query, key)

    if not (mods := Mods(score_mod, mask_mod)):
        return None
    return RecordedMods(
        score_mod=None if score_mod is None else _recorded("score_mod", mods.scores, token_inputs),
        mask_mod=None if mask_mod is None else _recorded("mask_mod", visible, token_inputs),
        token_inputs=token_inputs,
    )


def replayed(recorded: RecordedMods | None) -> dict[str, Any]:
    """The `score_mod` and `mask_mod` that emit a build's recorded ones again, for a batch of one row."""

    def score_mod(score: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        assert recorded and recorded.score_mod
        changed = _replay(recorded.score_mod, {"score": score, "head": head, "query": query, "key": key})
        return replace(changed, shape=score.shape)

    def mask_mod(head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        assert recorded and recorded.mask_mod
        return _replay(recorded.mask_mod, {"head": head, "query": query, "key": key}) & (
            head + query + key >= 0
        )

    return {
        "score_mod": score_mod if recorded and recorded.score_mod else None,
        "mask_mod": mask_mod if recorded and recorded.mask_mod else None,
    }


def _replay(recorded: str, arguments: Mapping[str, Tensor]) -> Tensor:
    """Emits a recorded model's nodes, and returns its result. Their shapes are left to onnxruntime."""
    graph, body = current_graph(), ir.from_proto(onnx.load_from_string(base64.b64decode(recorded))).graph
    tensors = {**graph.model.token_inputs, **arguments}
    tensors |= {
        name: graph.array(x.const_value.numpy()) for name, x in body.initializers.items() if x.const_value
    }
    for node in body:
        inputs = [tensors[str(x.name)] if x else None for x in node.inputs]
        types = [((y.dtype or ir.DataType.FLOAT).numpy(), ()) for y in node.outputs]
        attributes: dict[str, Any] = dict(node.attributes)
        results = graph.emit_many(node.op_type, inputs, types, unique=True, **attributes)
        for y, result in zip(node.outputs, results, strict=True):
            tensors[str(y.name)], result.value.shape = result, None
    return tensors[str(body.outputs[0].name)]


def _recorded(name: str, function: Callable[..., Tensor], token_inputs: Mapping[str, str]) -> str:
    with Graph(replace(TARGETS["portable"], features=frozenset())) as graph:
        tables = {key: graph.input(key, dtype, (1, "all_tokens")) for key, dtype in token_inputs.items()}
        with graph.within(is_pointwise=True, token_inputs=tables):
            graph.output(
                "mod/result", function(*(graph.input(key, *kind) for key, kind in _ARGUMENTS.items()))
            )
    with TemporaryDirectory() as scratch:
        graph.save(path := Path(scratch, "mod.onnx"))
        content = onnx.load_model(path).SerializeToString()
    if len(content) > MAX_MOD_BYTES:
        raise GraphError(f"{name}: its constants are past the limit of {MAX_MOD_BYTES >> 20} MiB")
    return base64.b64encode(content).decode()
