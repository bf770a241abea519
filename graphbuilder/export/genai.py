"""`genai_config.json`, with which onnxruntime-genai loads a growing-cache build."""

import json
from collections.abc import Sequence

from graphbuilder.core.errors import OptionError
from graphbuilder.core.options import Options
from graphbuilder.core.signature import CacheEntry, Signature
from graphbuilder.folder.manifest import RankEntry
from graphbuilder.models import Definition

GENAI_CONFIG = "genai_config.json"


def has_usual_caches(caches: Sequence[CacheEntry], runtime: str | None = "genai") -> bool:
    """True if there are keys and values of one size, which for genai must be the same in every layer."""
    shapes = {(cache.heads, cache.head_dim, cache.value_dim) for cache in caches if cache.kind == "self"}
    return {value_dim for *_, value_dim in shapes} == {None} and (len(shapes) == 1 or runtime != "genai")


def require_usual_caches(caches: Sequence[CacheEntry], runtime: str | None) -> None:
    if not has_usual_caches(caches, runtime):
        raise OptionError(
            "this runtime needs a KV cache of one shape in every layer, with keys and values of one size; "
            "use --runtime onnxruntime-X.Y"
        )


def cache_layout(rank: RankEntry, runtime: str = "genai") -> dict[str, int]:
    """The cache's sizes, under the keys of genai's and transformers.js's configs."""
    require_usual_caches(rank.caches, runtime)
    first = next(cache for cache in rank.caches if cache.kind == "self")
    heads = len(range(*rank.query_heads)) if rank.query_heads else first.heads
    return {
        "hidden_size": heads * first.head_dim,
        "num_hidden_layers": 1 + max(cache.index for cache in rank.caches),
        "num_attention_heads": heads,
        "num_key_value_heads": first.heads,
        "head_size": first.head_dim,
    }


def genai_config(model: Definition, signature: Signature, options: Options, rank: RankEntry) -> bytes:
    # genai requires a stop token and a padding token, and takes any token that equals the second for padding.
    stops = list(model.stop_tokens) or [signature.input_vocabulary - 1]
    providers: list[object] = [{"cuda": {}}] if options.target == "cuda" else []
    description = {
        "type": "decoder",
        "vocab_size": signature.input_vocabulary,
        "context_length": signature.max_length,
        "eos_token_id": stops,
        "pad_token_id": stops[0],
        **{key: value for key, value in model.runtime_config.items() if key.endswith("_token_id")},
        "decoder": {
            "filename": rank.graph,
            **cache_layout(rank),
            **_state_names(rank),
            "session_options": {"provider_options": providers},
        },
    }
    # Only GroupQueryAttention stops reading a full-length buffer where its tokens end.
    share = all(lowering.chosen == "group_query" for lowering in rank.lowerings)
    search = {"max_length": signature.max_length, "past_present_share_buffer": share}
    search |= model.penalties.model_dump(include={"repetition_penalty"}, exclude_defaults=True)
    return json.dumps({"model": description, "search": search}, indent=1).encode() + b"\n"


def _state_names(rank: RankEntry) -> dict[str, dict[str, str]]:
    kinds = sorted({cache.kind for cache in rank.caches if cache.slots})
    ends = {"inputs": "past", "outputs": "present"} if kinds else {}
    return {
        key: {f"{when}_{kind}_names": f"{when}.%d.{kind}" for kind in kinds} for key, when in ends.items()
    }
