"""GLM-4-0414: GLM with norms after attention and the MLP too."""

from graphbuilder.checkpoint.config import Config
from graphbuilder.checkpoint.layouts import Renamer
from graphbuilder.models.families import glm
from graphbuilder.specs.models import DecoderSpec

PREFIX = "model."
MAY_OVERFLOW_FP16 = True
_NORMS = {"post_self_attn_layernorm": "attention_output_norm", "post_mlp_layernorm": "mlp_output_norm"}


def describe(config: Config, weights: Renamer) -> DecoderSpec:
    spec = glm.describe(config, weights)
    weights.move_in_layers(len(spec.layers), _NORMS)
    return spec.replace(output_norms=True)
