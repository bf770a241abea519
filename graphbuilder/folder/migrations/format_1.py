"""Reads builds of format 1, which left to tensors' names what later formats record."""

import re
from typing import TYPE_CHECKING, Any, get_args

from graphbuilder.core.annotations import Annotations, Placement, Probe, ProbeStep, Slice, probed_tokens
from graphbuilder.core.options import Options
from graphbuilder.core.sharding import HeadPlan
from graphbuilder.core.signature import Role, Signature, Task
from graphbuilder.folder.manifest import span
from graphbuilder.specs.layers import AttentionSpec
from graphbuilder.specs.models import DecoderSpec

if TYPE_CHECKING:
    import onnx

_BLOCK_SIZE = 64
_LAYER_KEYS = ("causal", "max_length", "context_size")


def upgraded_manifest(old: dict[str, Any]) -> dict[str, Any]:
    """The same manifest in format 2."""
    options, ranks = Options(**old["options"]), [dict(rank) for rank in old["ranks"]]
    first_layer, layers = None, 0
    if old.get("decoder"):
        decoder = DecoderSpec(**old["decoder"])
        name, first_layer, layers = decoder.family, decoder.attention[0], len(decoder.layers)
        signature = Signature(
            task=Task.GENERATE, vocab_size=decoder.vocab_size, causal=True, max_length=decoder.max_length
        )
    elif old.get("attention"):
        name, first_layer = "attention", AttentionSpec(**old["attention"])
        signature = Signature.of_attention(first_layer)
    else:
        name, fields = "block", {key: old["block"][key] for key in _LAYER_KEYS}
        signature = Signature(
            task=Task.TENSORS, width=old["block"]["hidden_size"], any_length=not fields["causal"], **fields
        )
    for index, rank in enumerate(ranks[: options.ranks]):
        mesh = options.mesh(index)
        if layers:
            rank["layers"] = span(mesh.stages(layers)[mesh.index("pp")])
        if first_layer:
            heads = HeadPlan.for_rank(first_layer, mesh).attended
            rank |= {"query_heads": span(heads.query), "kv_heads": span(heads.kv)}
    inputs, outputs = _roles(signature, options)
    return {key: value for key, value in old.items() if key != "block"} | {
        "model": name,
        # A portable graph loads from 1.25, but misplaces a chunk on a filled cache until 1.28.
        "lowest_onnxruntime": "1.28" if options.target == "portable" else "1.32",
        "signature": signature.model_dump(exclude={"task"}),
        "inputs": {role: role.value for role in inputs},
        "outputs": {role: role.value for role in outputs},
        "ranks": ranks,
    }


def _roles(signature: Signature, options: Options) -> tuple[list[Role], list[Role]]:
    tokens, static = signature.takes_tokens, signature.causal and options.cache == "static"
    growing = signature.causal and not static
    inputs = {
        Role.TOKEN_IDS: tokens,
        Role.VECTORS: not tokens,
        Role.CONTEXT: signature.context_size,
        Role.CONTEXT_LENGTHS: signature.context_size,
        Role.MASK: signature.mask,
        Role.HEAD_MASK: signature.head_mask,
        Role.PAST_LENGTHS: static,
        Role.LENGTHS: not growing,
        Role.TOTAL_LENGTH: static,
        Role.LOGIT_POSITIONS: tokens and static,
        Role.ATTENTION_MASK: growing,
        Role.POSITION_IDS: growing,
    }
    outputs = {
        Role.LOGITS: tokens,
        Role.NEXT_TOKEN: tokens and static and options.target == "cuda",
        Role.OUTPUT_VECTORS: not tokens,
        Role.PROBABILITIES: signature.probabilities,
    }
    return [role for role in inputs if inputs[role]], [role for role in outputs if outputs[role]]


def annotations(graph: "onnx.GraphProto", shapes: dict[str, tuple[int, ...]]) -> Annotations:
    """`shapes` are those of the source's weights."""
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    placements = [_placement(tensor, tensors, shapes) for tensor in tensors.values()]
    return Annotations(probes=_probes(graph), placements=[found for found in placements if found])


def _probes(graph: "onnx.GraphProto") -> list[Probe]:
    """A value's metadata had "probe:SCOPE:STEP" = "START STOP FIRST_CHANNEL"."""
    probes = []
    for value in (*graph.value_info, *graph.output):
        for entry in value.metadata_props:
            mark = re.fullmatch(r"probe:(?:layers\.(\d+)\.)?.*:(\w+)", entry.key)
            if mark and mark[2] in get_args(ProbeStep) and re.fullmatch(r"(\d+ \d+ \d+)?", entry.value):
                channels = dict(zip(("start", "stop", "first_channel"), entry.value.split(), strict=False))
                tokens = probed_tokens(value.type.tensor_type.shape.dim[1].dim_param)
                probes.append(
                    Probe(value=value.name, layer=mark[1] or 0, step=mark[2], tokens=tokens, **channels)
                )
    return probes


def _placement(
    tensor: "onnx.TensorProto", tensors: dict[str, "onnx.TensorProto"], shapes: dict[str, tuple[int, ...]]
) -> Placement | None:
    """Names were like "q.weight[0:64]+k.weight[0:32]" or "o.weight[:,0:64]", then perhaps ".codes"."""
    stem = re.sub(r"\.(codes|float32|float16|bfloat16)$", "", tensor.name)
    slices = []
    for part in stem.split("+"):
        match = re.fullmatch(r"([^\[]*)(?:\[(\d+):(\d+)\])?(?:\[:,(\d+):(\d+)\])?", part)
        if match is None or match[1] not in shapes:
            return None
        height, width = (*shapes[match[1]], 1)[:2]
        rows, columns = (match[2] or 0, match[3] or height), (match[4] or 0, match[5] or width)
        slices.append(Slice(weight=match[1], rows=rows, columns=columns))
    if f"{stem}.scales" not in tensors:
        return Placement(tensor=tensor.name, slices=slices)
    # MatMulNBits packs two 4-bit codes in a byte, and DequantizeLinear has a 4-bit type.
    narrow = tensor.dims[2:] == [_BLOCK_SIZE // 2] or tensor.data_type == tensor.UINT4
    return Placement(
        tensor=tensor.name,
        slices=slices,
        bits=4 if narrow else 8,
        block_size=_BLOCK_SIZE,
        scales=f"{stem}.scales",
        zeros=f"{stem}.zeros",
    )
