"""Holds a build's results on the WebGPU provider to transformers'."""

import numpy as np

import graphbuilder as gb
from tests.support import tiny
from tests.support.parity import feed_in_steps
from tests.support.peers import genai_build
from tests.support.reports import assert_all_passed

# It cannot hold a latent cache.
FOR_TRANSFORMERS_JS = [family for family in tiny.FAMILIES if family != "deepseek_v3"]
# A prompt long enough for the flash shader, tokens, and a chunk.
ONE_ROW = [(37,), (1,), (1,), (1,), (9,), (1,)]
# The same for a ragged batch, with idle rows.
THREE_ROWS = [(35, 4, 1), (1, 1, 1), (1, 1, 1), (1, 1, 1), (2, 9, 0), (1, 0, 1), (1, 1, 1)]


def on_webgpu(folder):
    return gb.load(folder, device="webgpu")


def assert_matches(folder, oracle, scripts=(ONE_ROW, THREE_ROWS)):
    with on_webgpu(folder) as model:
        for feeds in scripts:
            rows = tiny.rows(*np.sum(feeds, axis=0))
            for row, logits in zip(rows, feed_in_steps(model, rows, feeds), strict=True):
                assert tiny.relative_error(logits, tiny.logits(oracle, row)) < 1e-4, (feeds, len(row))


def assert_verifies(folder):
    assert_all_passed(gb.verify(folder, device="webgpu"), on_gpu=True)


def genai_export(folder, precision, *extra):
    """A tiny Llama checkpoint under `folder`, and onnxruntime-genai's export of it for WebGPU."""
    source = folder / "source"
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
    tiny.make_model("llama", vocab_size=tiny.VOCAB, num_hidden_layers=2, **sizes).save_pretrained(source)
    tiny.write_word_tokenizer(source)
    return source, genai_build(source, folder / "genai", precision, *extra, provider="webgpu")
