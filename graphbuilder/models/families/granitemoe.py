"""Granite with Mixtral's experts."""

from graphbuilder.checkpoint.config import Config
from graphbuilder.checkpoint.layouts import Renamer
from graphbuilder.models.families import granite
from graphbuilder.models.families.mixtral import mixtral_like
from graphbuilder.specs.models import DecoderSpec

PREFIX = "model."


def describe(config: Config, weights: Renamer) -> DecoderSpec:
    config.refuse("mlp_bias")
    return mixtral_like(config, weights, granite.describe(config, weights))
