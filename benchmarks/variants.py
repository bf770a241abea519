"""What ten times the tokens cost: under a sliding window, and in a layer with a score_mod and a mask_mod."""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import graphbuilder as gb
from benchmarks.checkpoints import write_random_llama
from benchmarks.common import THREADS, in_turns, peak_above_idle, print_machine, print_table, seconds
from graphbuilder import ops
from tests.support.internals import cache_buffers

WINDOW, WINDOW_TOKENS, STEPS, ROUNDS = 64, (512, 5120), 96, 7
HIDDEN, PROGRAMMED_TOKENS = 512, (2048, 20480)


def costs(model: gb.Model, tokens: int) -> list[float]:
    """Milliseconds of prefill and of a step, and the cache's kilobytes. The steps take in an eviction."""
    state = model.start()
    prefill = seconds(lambda: state.feed([[5] * tokens]))
    step = seconds(lambda: state.feed([[7]]), STEPS)
    held = sum(buffer.nbytes for buffer in set(cache_buffers(state).values()))
    return [prefill * 1e3, step * 1e3, held / 1e3]


def window(work: Path) -> None:
    checkpoint = write_random_llama(
        work / "checkpoint",
        model_type="mistral",
        sliding_window=WINDOW,
        hidden_size=HIDDEN,
        intermediate_size=1024,
        num_attention_heads=8,
        num_key_value_heads=4,
        num_hidden_layers=4,
        vocab_size=1024,
        max_position_embeddings=8192,
    )
    model = gb.load(gb.build(checkpoint, work / "window"), threads=THREADS)
    short, long = in_turns({str(n): partial(costs, model, n) for n in WINDOW_TOKENS}, ROUNDS).values()
    rows = [
        (name, a, b, b.over(a))
        for name, a, b in zip(("prefill, ms", "a step, ms", "cache, KB"), short, long, strict=True)
    ]
    print_table(f"A window of {WINDOW}", ("", *(f"{n} tokens" for n in WINDOW_TOKENS), "growth"), rows)


def programmed(work: Path) -> None:
    rows = []
    for causal in (True, False):
        folder = gb.build(
            gb.AttentionSpec(hidden_size=HIDDEN, heads=2, causal=causal, max_length=max(PROGRAMMED_TOKENS)),
            work / str(causal),
            score_mod=lambda score, head, query, key: score - abs(ops.cast(key - query, "float32")) * 0.1,
            mask_mod=lambda head, query, key: (key < 4) | (query - key < 512),
        )
        command = [sys.executable, "-m", __spec__.name, str(folder)]
        short, long = (float(subprocess.check_output([*command, str(n)])) for n in PROGRAMMED_TOKENS)
        rows.append(("causal" if causal else "not causal", round(short), round(long), f"{long / short:.1f}x"))
    print_table(
        "A programmed layer's peak MB above idle",
        ("", *(f"{n} tokens" for n in PROGRAMMED_TOKENS), "growth"),
        rows,
    )


if __name__ == "__main__":
    if sys.argv[1:]:
        print(peak_above_idle(gb.load(sys.argv[1], threads=THREADS), int(sys.argv[2]), HIDDEN))
        sys.exit()
    print_machine()
    with tempfile.TemporaryDirectory() as scratch:
        window(Path(scratch))
        programmed(Path(scratch))
