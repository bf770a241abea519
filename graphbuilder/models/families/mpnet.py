"""MPNet: RoBERTa without token types, and with one relative position bias for all layers."""

from graphbuilder.checkpoint.config import Config
from graphbuilder.checkpoint.layouts import Renamer
from graphbuilder.models.families.bert import bert_like
from graphbuilder.models.families.roberta import HEAD
from graphbuilder.specs.layers import RelativeBiasSpec
from graphbuilder.specs.models import EncoderSpec

PREFIX = "mpnet."
_MODULES = {
    **{f"attention.attn.{part}": f"self_attn.{part}_proj" for part in "qkvo"},
    "attention.LayerNorm": "post_attention_layernorm",
}


def describe(config: Config, weights: Renamer) -> EncoderSpec:
    # transformers has these two built in, whatever a config says.
    config.require(relative_attention_num_buckets=32, pad_token_id=1)
    indices = config.layers("num_hidden_layers")
    weights.move_in_layers(len(indices), _MODULES, within="encoder.layer")
    weights.share("encoder.relative_attention_bias", [f"layers.{i}.self_attn.relative_bias" for i in indices])
    spec = bert_like(config.with_values(type_vocab_size=1), weights, head=HEAD, padding_token=1)
    layers = [layer.replace(relative_bias=RelativeBiasSpec()) for layer in spec.layers]
    return spec.replace(learned_types=False, layers=layers)
