"""`genai_config.json`, with which onnxruntime-genai loads a growing-cache build."""

import json
from collections.abc import Sequence

from graphbuilder.core.errors import OptionError
from graphbuilder.core.options import Options
from graphbuilder.core.signature import CacheEntry, Signature
from graphbuilder.folder.manifest import RankEntry
from graphbuilder.models import Definition

GENAI_CONFIG = "genai_config.json"


def has_usual_caches(caches: Sequence[CacheEntry]) -> bool:
    """True if layers 0, 1, ... each have keys and values of one shape, as other runtimes' configs assume."""
    shapes = {(cache.heads, cache.head_dim, cache.value_dim) for cache in caches}
    in_order = [cache.index for cache in caches] == [*range(len(caches))]
    return in_order and len(shapes) == 1 and caches[0].value_dim is None


def require_usual_caches(caches: Sequence[CacheEntry]) -> None:
    if not has_usual_caches(caches):
        raise OptionError(
            "this runtime needs a KV cache of one shape in every layer, with keys and values of one size; "
            "use --runtime onnxruntime-X.Y"
        )


def cache_layout(rank: RankEntry) -> dict[str, int]:
    """The cache's sizes, under the keys of genai's and transformers.js's configs."""
    require_usual_caches(rank.caches)
    kv_heads, head_dim = rank.caches[0].heads, rank.caches[0].head_dim
    heads = len(range(*rank.query_heads)) if rank.query_heads else kv_heads
    return {
        "hidden_size": heads * head_dim,
        "num_hidden_layers": len(rank.caches),
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_size": head_dim,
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
            "session_options": {"provider_options": providers},
        },
    }
    # Only GroupQueryAttention stops reading a full-length buffer where its tokens end.
    share = all(lowering.chosen == "group_query" for lowering in rank.lowerings)
    search = {"max_length": signature.max_length, "past_present_share_buffer": share}
    search |= model.penalties.model_dump(include={"repetition_penalty"}, exclude_defaults=True)
    return json.dumps({"model": description, "search": search}, indent=1).encode() + b"\n"
