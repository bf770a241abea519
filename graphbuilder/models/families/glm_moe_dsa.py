"""GLM-5: DeepSeek-V3.2, whose layers may share the choice of an earlier one."""

from graphbuilder.checkpoint.config import Config
from graphbuilder.checkpoint.layouts import Renamer
from graphbuilder.models.families.deepseek_v32 import with_indexers
from graphbuilder.models.families.llama import by_layer_type
from graphbuilder.specs.models import DecoderSpec

PREFIX = "model."
_CHOOSES = {"full": True, "shared": False, "F": True, "S": False}


def describe(config: Config, weights: Renamer) -> DecoderSpec:
    config = config.with_defaults(
        max_position_embeddings=202752,
        rms_norm_eps=1e-5,
        q_lora_rank=2048,
        qk_nope_head_dim=192,
        v_head_dim=256,
        n_group=1,
        topk_group=1,
        index_n_heads=32,
    )
    period = max(config.integer("index_topk_freq", 1, least=0), 1)
    offset = config.integer("index_skip_topk_offset", 2, least=0)
    usual = ["S" if max(i - offset + 1, 0) % period else "F" for i in config.layers("num_hidden_layers")]
    if pattern := config.get("index_topk_pattern"):
        usual = list(pattern if isinstance(pattern, str) else config.typed("index_topk_pattern", list))
    return with_indexers(
        config, weights, by_layer_type(config, _CHOOSES, usual, "indexer_types"), interleaved=True
    )
