"""MiniMax-M3: experts with a clamped gate, and attention in which each KV head chooses blocks of keys."""

from graphbuilder.checkpoint.config import Config
from graphbuilder.checkpoint.experts import with_experts
from graphbuilder.checkpoint.layouts import Renamer
from graphbuilder.checkpoint.rotary import read_rotary
from graphbuilder.models.families.deepseek_v3 import expert_layers
from graphbuilder.models.families.llama import by_layer_type, llama_like
from graphbuilder.specs.layers import IndexerSpec
from graphbuilder.specs.models import ClampedGate, DecoderSpec, ExpertsSpec

PREFIX = "model."


def describe(config: Config, weights: Renamer) -> DecoderSpec:
    # transformers reads neither: the gate is always clamped, and partial_rotary_factor says what is turned.
    config.asked.update(("hidden_act", "rotary_dim"))
    config = config.with_values(hidden_act="silu").with_aliases(num_experts="num_local_experts")
    config = config.with_defaults(
        head_dim=128, num_key_value_heads=4, max_position_embeddings=524288, default_rope_theta=5e6
    )
    rotary = read_rotary(config, config.integer("max_position_embeddings"))
    spec = llama_like(
        config, weights, rotary=rotary, qk_norm=True, qk_norm_eps=config.number("rms_norm_eps", 1e-6)
    )
    gate = ClampedGate(alpha=config.number("swiglu_alpha", 1.702), limit=config.number("swiglu_limit", 7.0))
    experts = ExpertsSpec(
        mlp=spec.mlp.replace(clamped=gate),
        count=config.integer("num_local_experts", 128),
        chosen=config.integer("num_experts_per_tok", 4),
        scoring="sigmoid",
        scale=config.number("routed_scaling_factor", 2.0),
        shared_size=config.integer("shared_intermediate_size", 3072),
        clamped=gate,
    )
    dense = experts.mlp.replace(inner_size=config.integer("dense_intermediate_size", 12288))
    spec = spec.replace(mlp=dense, layers=_attention(config, spec))
    weights.replace_in_names(".block_sparse_moe.", ".mlp.")
    weights.replace_in_names(".self_attn.index_", ".self_attn.indexer.")
    weights.add_one_to_norms()
    for index in range(len(spec.layers)):
        for part, size in (("mlp", dense.inner_size), ("mlp.shared_experts", experts.shared_size or 0)):
            scope = f"layers.{index}.{part}."
            weights.unstack(f"{scope}gate_up_proj", [f"{scope}gate_proj", f"{scope}up_proj"], [size] * 2)
    usual = config.typed("moe_layer_freq", list, [True] * len(spec.layers))
    return with_experts(spec, weights, experts, expert_layers(config, usual))


def _attention(config: Config, spec: DecoderSpec) -> list[object]:
    """Each layer.

    The first checkpoints state the index in a table of its own, which overrules the other keys.
    """
    layer, table = spec.attention[0], Config(config.typed("sparse_attention_config", dict, {}))
    assert layer.rotary is not None

    def setting(key: str, in_table: str, default: int, least: int = 1) -> int:
        return table.integer(
            f"sparse_{in_table}", config.integer(f"index_{key}", default, least=least), least=least
        )

    head_dim = setting("head_dim", "index_dim", 128)
    indexer = IndexerSpec(
        heads=setting("n_heads", "num_index_heads", 4),
        head_dim=head_dim,
        top_k=setting("topk_blocks", "topk_blocks", 16),
        rotary=layer.rotary.replace(fraction=layer.rotary.size(layer.head_dim) / head_dim),
        q_norm=spec.norm,
        k_norm=spec.norm,
        block=setting("block_size", "block_size", 128),
        recent=setting("local_blocks", "local_block", 1, least=0),
        per_kv_head=True,
    )
    chooses = table.typed("sparse_attention_freq", list, [False] * len(spec.layers))
    usual = ["indexed_attention" if each else "full_attention" for each in chooses]
    return by_layer_type(
        config, {"full_attention": layer, "indexed_attention": layer.replace(indexer=indexer)}, usual
    )
