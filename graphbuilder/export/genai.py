"""`genai_config.json`, with which onnxruntime-genai loads a growing-cache build."""

import json

from graphbuilder.core.manifest import RankEntry
from graphbuilder.core.options import Options
from graphbuilder.core.specs import DecoderSpec

GENAI_CONFIG = "genai_config.json"


def genai_config(spec: DecoderSpec, options: Options, rank: RankEntry, stop_tokens: tuple[int, ...]) -> bytes:
    layer = spec.layers[0]
    # It requires a stop token and a padding token, and it masks every token that equals the second.
    stops = list(stop_tokens) or [spec.vocab_size - 1]
    model = {
        "type": "decoder",
        "vocab_size": spec.vocab_size,
        "context_length": spec.max_length,
        "eos_token_id": stops,
        "pad_token_id": stops[0],
        "decoder": {
            "filename": rank.graph,
            "hidden_size": spec.hidden_size,
            "num_hidden_layers": len(spec.layers),
            "num_attention_heads": layer.heads,
            "num_key_value_heads": layer.kv_heads,
            "head_size": layer.head_dim,
            "session_options": {"provider_options": [{"cuda": {}}] if options.target == "cuda" else []},
        },
    }
    # Only GroupQueryAttention stops reading a full-length buffer where its tokens end.
    share = all(lowering.chosen == "group_query" for lowering in rank.lowerings)
    search = {"max_length": spec.max_length, "past_present_share_buffer": share}
    return json.dumps({"model": model, "search": search}, indent=1).encode() + b"\n"
