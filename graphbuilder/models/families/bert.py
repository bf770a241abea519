"""BERT, alone or with a head that classifies a text or its tokens."""

import re
from collections.abc import Mapping

from graphbuilder.checkpoint.classifiers import with_classifier
from graphbuilder.checkpoint.config import Config
from graphbuilder.checkpoint.layouts import Renamer
from graphbuilder.specs.layers import AttentionSpec
from graphbuilder.specs.models import ClassifierSpec, EncoderSpec, Encoding, MLPSpec, NormSpec

PREFIX = "bert."
_EMBEDDINGS = {
    "word_embeddings": "embed_tokens",
    "position_embeddings": "embed_positions",
    "token_type_embeddings": "embed_types",
    "LayerNorm": "embedding_norm",
}
_MODULES = {
    "attention.self.query": "self_attn.q_proj",
    "attention.self.key": "self_attn.k_proj",
    "attention.self.value": "self_attn.v_proj",
    "attention.output.dense": "self_attn.o_proj",
    "attention.output.LayerNorm": "post_attention_layernorm",
    "intermediate.dense": "mlp.up_proj",
    "output.dense": "mlp.down_proj",
    "output.LayerNorm": "post_mlp_layernorm",
}


def describe(config: Config, weights: Renamer) -> EncoderSpec:
    return bert_like(config, weights, head={"pooler.dense": "pooler"})


def bert_like(
    config: Config,
    weights: Renamer,
    *,
    head: Mapping[str, str],
    classifier: ClassifierSpec | None = None,
    padding_token: int | None = None,
) -> EncoderSpec:
    """`head` renames the modules of a `classifier` of texts, which is BERT's by default."""
    config.refuse("is_decoder", "is_causal")
    config.require(position_embedding_type="absolute")
    hidden, positions = config.integer("hidden_size"), config.integer("max_position_embeddings", 512)
    layers = config.layers("num_hidden_layers")

    # The first releases called a norm's weights gamma and beta.
    weights.weights = {
        re.sub(r"\.gamma$", ".weight", re.sub(r"\.beta$", ".bias", n)): w for n, w in weights.weights.items()
    }
    for old, new in _EMBEDDINGS.items():
        weights.move(f"embeddings.{old}", new)
    weights.move_in_layers(len(layers), _MODULES, within="encoder.layer")
    encoding = Encoding(
        vocab_size=config.integer("vocab_size"),
        token_types=config.integer("type_vocab_size", 2),
        padding_token=padding_token,
    )
    encoding = with_classifier(
        encoding, config, classifier or ClassifierSpec(), ClassifierSpec(activation=None)
    )
    for old, new in head.items() if encoding.labels and encoding.classifier.activation else ():
        weights.move(old, new)
    # The heads of pre-training, and a pooler that nothing reads.
    weights.drop("cls.", "lm_head.", "pooler.dense.")

    layer = AttentionSpec(
        hidden_size=hidden,
        heads=config.integer("num_attention_heads"),
        causal=False,
        qkv_bias=True,
        out_bias=True,
    )
    activation = config.activation("hidden_act", "gelu")
    return EncoderSpec(
        family=config.typed("model_type", str),
        hidden_size=hidden,
        max_length=positions if padding_token is None else positions - padding_token - 1,
        learned_positions=positions,
        norm=NormSpec(kind="layer", eps=config.number("layer_norm_eps", 1e-12)),
        mlp=MLPSpec(
            hidden_size=hidden,
            inner_size=config.integer("intermediate_size"),
            activation=activation,
            gated=False,
            bias=True,
        ),
        layers=[layer] * len(layers),
        encoding=encoding,
    )
