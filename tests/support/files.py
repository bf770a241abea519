"""Checkpoints and tokenizers, opened by their ids and folders."""

from graphbuilder.checkpoint.opening import locate
from graphbuilder.core.source import read_text_files
from graphbuilder.text.tokenizer import tokenizer_from


def download(model_id):
    (location := locate(model_id)).with_processor()
    return location.with_weights()


def load_tokenizer(folder):
    return tokenizer_from(read_text_files(folder))
