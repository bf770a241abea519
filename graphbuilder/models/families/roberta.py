"""RoBERTa and XLM-RoBERTa: BERT with positions that start after the padding token's id."""

from graphbuilder.checkpoint.config import Config
from graphbuilder.checkpoint.layouts import Renamer
from graphbuilder.models.families.bert import bert_like
from graphbuilder.specs.models import EncoderSpec

PREFIX = "roberta."
HEAD = {"classifier.dense": "pooler", "classifier.out_proj": "classifier"}


def describe(config: Config, weights: Renamer) -> EncoderSpec:
    return bert_like(config, weights, head=HEAD, padding_token=config.integer("pad_token_id", 1, least=0))
