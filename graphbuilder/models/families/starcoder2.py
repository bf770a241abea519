"""StarCoder2: Llama with layer norm, biases, and an MLP without a gate."""

from graphbuilder.checkpoint.config import Config
from graphbuilder.checkpoint.layouts import Renamer
from graphbuilder.models.families.llama import llama_like, sliding_windows
from graphbuilder.specs.models import DecoderSpec, NormSpec

PREFIX = "model."


def describe(config: Config, weights: Renamer) -> DecoderSpec:
    config = config.with_defaults(
        hidden_act="gelu_pytorch_tanh",
        max_position_embeddings=4096,
        num_key_value_heads=2,
        tie_word_embeddings=True,
    )
    config.require(norm_type="layer_norm", mlp_type="default")
    bias = config.flag("use_bias", True)
    spec = llama_like(
        config, weights, windows=sliding_windows(config), mlp_bias=bias, qkv_bias=bias, out_bias=bias
    )
    weights.move_in_layers(len(spec.layers), {"mlp.c_fc": "mlp.up_proj", "mlp.c_proj": "mlp.down_proj"})
    norm = NormSpec(kind="layer", eps=config.number("norm_epsilon", 1e-5))
    return spec.replace(norm=norm, mlp=spec.mlp.replace(gated=False))
