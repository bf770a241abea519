"""DistilBERT: BERT under other names, without token types."""

from graphbuilder.checkpoint.config import Config
from graphbuilder.checkpoint.layouts import Renamer
from graphbuilder.models.families.bert import bert_like
from graphbuilder.specs.models import ClassifierSpec, EncoderSpec

PREFIX = "distilbert."
_MODULES = {
    **{f"attention.{part}_lin": f"self_attn.{part[0]}_proj" for part in ("q", "k", "v", "out")},
    "sa_layer_norm": "post_attention_layernorm",
    "ffn.lin1": "mlp.up_proj",
    "ffn.lin2": "mlp.down_proj",
    "output_layer_norm": "post_mlp_layernorm",
}


def describe(config: Config, weights: Renamer) -> EncoderSpec:
    config = config.with_values(type_vocab_size=1, layer_norm_eps=1e-12).with_aliases(
        dim="hidden_size",
        hidden_dim="intermediate_size",
        n_heads="num_attention_heads",
        n_layers="num_hidden_layers",
        activation="hidden_act",
    )
    weights.drop("vocab_")
    weights.move_in_layers(len(config.layers("num_hidden_layers")), _MODULES, within="transformer.layer")
    head, classifier = {"pre_classifier": "pooler"}, ClassifierSpec(activation="relu")
    return bert_like(config, weights, head=head, classifier=classifier).replace(learned_types=False)
