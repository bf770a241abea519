"""A period of Qwen3.5-0.8B's layers in int4 beside onnxruntime-genai, and how a linear layer scales.

python -m benchmarks.hybrid [FOLDER], in which builds are kept and used again.
"""

import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

import graphbuilder as gb
from benchmarks import peers
from benchmarks.common import SMOLLM, THREADS, in_turns, print_machine, print_table, run_process, seconds
from tests.support.internals import cache_buffers
from tests.support.peers import genai_command

# The real vocabulary of 248,320 is cut as the 24 layers are, so that the head keeps its share of the work.
SHAPE = {
    "vocab_size": 41_472,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention"] * 3 + ["full_attention"],
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "max_position_embeddings": 16384,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_section": [11, 11, 10],
        "mrope_interleaved": True,
    },
    "tie_word_embeddings": True,
    "eos_token_id": 2,
}
PROMPT, STEPS, ROUNDS, LENGTHS = 512, 12, 9, (1000, 10_000)


def beside_genai(work: Path) -> None:
    source, ours, theirs = work / "source", work / "ours", work / "genai"
    if not theirs.exists():
        vision = {
            "depth": 1,
            "hidden_size": 32,
            "intermediate_size": 32,
            "num_heads": 2,
            "out_hidden_size": 1024,
        }
        config = AutoConfig.for_model(
            "qwen3_5", text_config=SHAPE, vision_config=vision, tie_word_embeddings=True
        )
        AutoModelForImageTextToText.from_config(config).save_pretrained(source)
        AutoTokenizer.from_pretrained(SMOLLM).save_pretrained(source)
        run_process(genai_command(source, theirs, "int4", "exclude_embeds=false"))
    gb.build(source, ours, quantize="int4", force=True)
    starts = {
        "genai": peers.genai(theirs),
        "ours": peers.ours(ours, kernels="native"),
        "ours on stock kernels": peers.ours(ours, kernels="stock"),
    }
    prompt = np.random.default_rng(0).integers(100, 40000, PROMPT)
    figures = peers.race(starts, prompt, ROUNDS, STEPS, 3 * ROUNDS)
    rows = [
        (name, *(cell for rates in figures for cell in (rates[name], rates[name].over(rates["genai"]))))
        for name in starts
    ]
    print_table(
        f"Tokens a second, with a prompt of {PROMPT}", ("", "prefill", "ratio", "decode", "ratio"), rows
    )


def scaling(work: Path) -> None:
    one_layer = SHAPE | {"num_hidden_layers": 1, "layer_types": ["linear_attention"], "vocab_size": 256}
    AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen3_5_text", **one_layer)).save_pretrained(
        work / "layer"
    )
    model = gb.load(gb.build(work / "layer", work / "linear", quantize="int4", force=True), threads=THREADS)

    def prefill(length: int) -> list[float]:
        state = model.start()
        elapsed = seconds(lambda: state.feed([[7] * length]))
        return [1000 * elapsed, sum(buffer.nbytes for buffer in cache_buffers(state).values()) / 1024]

    figures = in_turns({str(length): partial(prefill, length) for length in LENGTHS}, 5)
    rows = [
        (name, time, time.over(figures[str(LENGTHS[0])][0]), state) for name, (time, state) in figures.items()
    ]
    print_table("One linear layer with its MLP", ("tokens", "milliseconds", "ratio", "state in KiB"), rows)


if __name__ == "__main__":
    print_machine()
    with tempfile.TemporaryDirectory() as scratch:
        for part in (beside_genai, scaling):
            part(Path(sys.argv[1] if sys.argv[1:] else scratch))
