"""Reads manifests of format 2, which had one graph, gave only its tensors' names, and stated no task."""

from typing import Any

from graphbuilder.core.dtypes import PRECISIONS
from graphbuilder.core.options import Options
from graphbuilder.core.signature import CONTEXT_TOKENS, MAIN_GRAPH, WANTED_TOKENS, Port, Role, Signature, Task


def upgraded_manifest(old: dict[str, Any]) -> dict[str, Any]:
    """The same manifest in format 3."""
    new, fields = dict(old), dict(old["signature"])
    task = (
        Task.GENERATE if fields.get("vocab_size") else Task.EMBED if fields.get("encoding") else Task.TENSORS
    )
    signature, options = Signature(task=task, **fields), Options(**old["options"])
    types, axes = _types(signature, options), options.axis_names

    def port(role: Role, name: str) -> Port:
        dtype, *shape = types[role]
        return Port(name=name, dtype=dtype, shape=[axes.get(axis, axis) for axis in shape])

    graph = {
        side: {role: port(Role(role), name) for role, name in dict(new.pop(side)).items()}
        for side in ("inputs", "outputs")
    }
    main = {**graph, "batched_chunks": new.pop("batched_chunks", True)}
    return new | {"signature": signature, "graphs": {MAIN_GRAPH: main}}


def _types(signature: Signature, options: Options) -> dict[Role, tuple[Any, ...]]:
    """The dtype and the axes that each role had."""
    floats, tokens, encoding = PRECISIONS[options.dtype].name, ("batch", "seq"), signature.encoding
    keys = "keys" if signature.causal or signature.context_size else "seq"
    logits = (encoding.labels,) if encoding else (WANTED_TOKENS, signature.vocab_size)
    return {
        **dict.fromkeys((Role.TOKEN_IDS, Role.TOKEN_TYPES, Role.POSITION_IDS), ("int64", *tokens)),
        **dict.fromkeys((Role.LENGTHS, Role.PAST_LENGTHS, Role.CONTEXT_LENGTHS), ("int64", "batch")),
        **dict.fromkeys((Role.VECTORS, Role.OUTPUT_VECTORS), (floats, *tokens, signature.width)),
        Role.CONTEXT: (floats, "batch", CONTEXT_TOKENS, signature.context_size),
        Role.MASK: (
            "bool" if signature.mask == "boolean" else "float32",
            "batch",
            signature.heads,
            "seq",
            keys,
        ),
        Role.HEAD_MASK: (floats, signature.heads),
        Role.TOTAL_LENGTH: ("int32", 1),
        Role.LOGIT_POSITIONS: ("int64", "batch", WANTED_TOKENS),
        Role.EVICTED: ("int64", "evicted_rows"),
        Role.ATTENTION_MASK: ("int64", "batch", "seq" if encoding else "total"),
        Role.LOGITS: ("float32", "batch", *logits),
        Role.NEXT_TOKEN: ("int64", "batch", WANTED_TOKENS, 1),
        Role.HIDDEN_STATES: ("float32", *tokens, signature.width),
        Role.PROBABILITIES: (floats, "batch", signature.heads, "seq", _scored_keys(signature, options)),
    }


def _scored_keys(signature: Signature, options: Options) -> str:
    if signature.context_size:
        return "context_capacity"
    return "seq" if not signature.causal else "capacity" if options.cache == "static" else "present"
