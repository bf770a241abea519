"""OLMo 2: Llama with its norms after attention and the MLP, and one over all heads of Q and of K."""

from graphbuilder.checkpoint.config import Config
from graphbuilder.checkpoint.layouts import Renamer
from graphbuilder.models.families.llama import llama_like
from graphbuilder.specs.models import DecoderSpec

PREFIX = "model."
_NORMS = {
    "post_attention_layernorm": "attention_output_norm",
    "post_feedforward_layernorm": "mlp_output_norm",
}


def describe(config: Config, weights: Renamer) -> DecoderSpec:
    config = config.with_defaults(rms_norm_eps=1e-5)
    bias, eps = config.flag("attention_bias", False), config.number("rms_norm_eps")
    spec = llama_like(
        config, weights, qkv_bias=bias, out_bias=bias, qk_norm=True, qk_norm_over="width", qk_norm_eps=eps
    )
    weights.move_in_layers(len(spec.layers), _NORMS)
    return spec.replace(input_norms=False, output_norms=True)
