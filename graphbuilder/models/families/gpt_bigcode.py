"""GPTBigCode (StarCoder): GPT-2 with matrices stored [out, in], and usually one KV head."""

from graphbuilder.checkpoint.config import Config
from graphbuilder.checkpoint.layouts import Renamer
from graphbuilder.models.families.gpt2 import gpt2_like
from graphbuilder.specs.models import DecoderSpec

PREFIX = "transformer."


def describe(config: Config, weights: Renamer) -> DecoderSpec:
    multi_query = config.flag("multi_query", True)
    return gpt2_like(config, weights, multi_query=multi_query, per_head=not multi_query)
