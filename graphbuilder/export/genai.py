"""`genai_config.json`, with which onnxruntime-genai loads a growing-cache build."""

import json

from graphbuilder.core.errors import OptionError
from graphbuilder.core.options import Options
from graphbuilder.core.signature import Signature
from graphbuilder.folder.manifest import RankEntry
from graphbuilder.models import Definition

GENAI_CONFIG = "genai_config.json"


def has_usual_caches(rank: RankEntry) -> bool:
    """The ecosystem's configs assume that layers 0, 1, ... each have keys and values of one shape."""
    shapes = {(cache.heads, cache.head_dim, cache.value_dim) for cache in rank.caches}
    in_order = [cache.index for cache in rank.caches] == [*range(len(rank.caches))]
    return in_order and len(shapes) == 1 and rank.caches[0].value_dim is None


def cache_layout(rank: RankEntry) -> dict[str, int]:
    """As the ecosystem's configs state it."""
    if not has_usual_caches(rank):
        raise OptionError(
            "this runtime needs a KV cache of one shape in every layer, with keys and values of one size; "
            "use --runtime onnxruntime-X.Y"
        )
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
    assert signature.vocab_size is not None
    # It requires a stop token and a padding token, and in a batch it masks every token that equals the
    # second.
    stops = list(model.stop_tokens) or [signature.vocab_size - 1]
    providers: list[object] = [{"cuda": {}}] if options.target == "cuda" else []
    description = {
        "type": "decoder",
        "vocab_size": signature.vocab_size,
        "context_length": signature.max_length,
        "eos_token_id": stops,
        "pad_token_id": stops[0],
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
