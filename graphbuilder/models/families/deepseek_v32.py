"""DeepSeek-V3.2: DeepSeek-V3, in which a learned index chooses each query's keys."""

from collections.abc import Sequence

from graphbuilder.checkpoint.config import Config
from graphbuilder.checkpoint.layouts import Renamer
from graphbuilder.models.families import deepseek_v3
from graphbuilder.specs.layers import IndexerSpec, NormSpec
from graphbuilder.specs.models import DecoderSpec

PREFIX = "model."


def describe(config: Config, weights: Renamer) -> DecoderSpec:
    config = config.with_defaults(max_position_embeddings=163840)
    return with_indexers(
        config, weights, [True for _ in config.layers("num_hidden_layers")], interleaved=False
    )


def with_indexers(
    config: Config, weights: Renamer, chooses: Sequence[bool], *, interleaved: bool
) -> DecoderSpec:
    """DeepSeek-V3 with an indexer in each layer that `chooses`. The others share the last choice."""
    config.require(mlp_bias=False)
    spec, head_dim = deepseek_v3.describe(config, weights), config.integer("index_head_dim", 128)
    first = spec.attention[0]
    assert first.rotary is not None and first.latent is not None
    indexer = IndexerSpec(
        heads=config.integer("index_n_heads", 64),
        head_dim=head_dim,
        top_k=config.integer("index_topk", 2048),
        rotary=first.rotary.replace(
            fraction=first.latent.rotary_dim / head_dim,
            interleaved=config.flag("indexer_rope_interleave", interleaved),
        ),
        k_norm=NormSpec(kind="layer", eps=1e-6),
        relu=True,
        weighted=True,
    )
    weights.replace_in_names(".indexer.wq_b.", ".indexer.q_proj.")
    weights.replace_in_names(".indexer.wk.", ".indexer.k_proj.")
    weights.drop(*(f"layers.{i}.self_attn.indexer." for i, own in enumerate(chooses) if not own))
    return spec.replace(layers=[first.replace(indexer=indexer if own else "shared") for own in chooses])
