"""Qwen4: Qwen3.5 with several residual streams, and attention that chooses blocks of keys."""

from graphbuilder.checkpoint.config import Config
from graphbuilder.checkpoint.layouts import Renamer
from graphbuilder.models.families import qwen3_5_text
from graphbuilder.specs.layers import AttentionSpec, IndexerSpec
from graphbuilder.specs.models import DecoderSpec, StreamsSpec
from graphbuilder.util.errors import SourceError

PREFIX = "model."


def describe(config: Config, weights: Renamer) -> DecoderSpec:
    config = config.with_defaults(num_key_value_heads=2, default_partial_rotary_factor=1.0)
    config.require(indexer_kv_heads=1)
    if config.has("layer_types"):
        kinds = config.typed("layer_types", list)
        config = config.with_values(layer_types=[str(kind).replace("indexed", "full") for kind in kinds])
    spec = qwen3_5_text.describe(config, weights)
    heads, head_dim = config.integer("indexer_n_heads", 16), config.integer("indexer_head_dim", 256)
    block = config.integer("indexer_compress_ratio", 4)
    top_k, left_over = divmod(config.integer("indexer_budget", 2048), block)
    if left_over:
        raise SourceError("indexer_budget must be a multiple of indexer_compress_ratio")
    gate = config.choice("output_gate_type", {"silu": "silu", "sigmoid": "sigmoid"}, "silu")

    def with_indexer(index: int, layer: AttentionSpec) -> AttentionSpec:
        assert layer.rotary is not None
        scope = f"layers.{index}.self_attn.indexer."
        weights.unstack(
            f"{scope}index_qk_proj", [f"{scope}q_proj", f"{scope}k_proj"], [heads * head_dim, head_dim]
        )
        for name in "qk":
            weights.move(f"{scope}{name}_layernorm", f"{scope}{name}_norm")
        indexer = IndexerSpec(
            heads=heads,
            head_dim=head_dim,
            top_k=top_k,
            rotary=layer.rotary.replace(fraction=layer.rotary.size(layer.head_dim) / head_dim),
            q_norm=spec.norm,
            k_norm=spec.norm,
            relu=True,
            block=block,
            pooled=True,
        )
        return layer.replace(indexer=indexer)

    layers = [
        with_indexer(index, layer) if isinstance(layer, AttentionSpec) else layer.replace(gate=gate)
        for index, layer in enumerate(spec.layers)
    ]
    streams = StreamsSpec(count=config.integer("hc_count", 4), rank=config.integer("hc_lowrank", 320))
    return spec.replace(layers=layers, streams=streams)
