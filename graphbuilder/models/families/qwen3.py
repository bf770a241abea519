"""Qwen3: Qwen2 with an RMS norm on each head of Q and K."""

from graphbuilder.checkpoint.config import Config
from graphbuilder.checkpoint.layouts import Renamer
from graphbuilder.models.families.qwen2 import qwen_like
from graphbuilder.specs.models import DecoderSpec

PREFIX = "model."


def describe(config: Config, weights: Renamer) -> DecoderSpec:
    bias, eps = config.flag("attention_bias", False), config.number("rms_norm_eps", 1e-6)
    config = config.with_defaults(head_dim=128)
    return qwen_like(config, weights, qkv_bias=bias, out_bias=bias, qk_norm=True, qk_norm_eps=eps)
