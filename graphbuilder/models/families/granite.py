"""Granite: Llama with a multiplier on the embedding, the scores, each residual branch and the logits."""

from graphbuilder.checkpoint.config import Config
from graphbuilder.checkpoint.layouts import Renamer
from graphbuilder.models.families import llama
from graphbuilder.specs.models import DecoderSpec
from graphbuilder.util.errors import SourceError

PREFIX = "model."


def describe(config: Config, weights: Renamer) -> DecoderSpec:
    spec = llama.describe(config, weights)
    if (divisor := config.number("logits_scaling", 1)) <= 0:
        raise SourceError("logits_scaling must be above 0")
    return spec.replace(
        embedding_scale=config.number("embedding_multiplier", 1),
        scales_given_embeddings=True,
        residual_scale=config.number("residual_multiplier", 1),
        logit_scale=1 / divisor,
    ).with_attention(scale=config.number("attention_multiplier", 1))
