"""Three variants of attention on SmolLM2, each on four ranks, and checked against transformers with a mask.

Only the check needs torch and transformers.
"""

import tempfile

import numpy as np
import torch
from transformers import AutoModelForCausalLM

import graphbuilder as gb
from graphbuilder import ops

MODEL, HEADS = "HuggingFaceTB/SmolLM2-135M-Instruct", 9
SLOPES = [2 ** (-8 * (head + 1) / HEADS) for head in range(HEADS)]


def alibi(score, head, query, key):
    return score + ops.gather(ops.constant(SLOPES), head) * ops.cast(key - query, "float32")


def prefix_and_window(head, query, key):
    return (key < 4) | (query - key < 16)


def dilated(head, query, key):
    return (key == 0) | ((query - key) % (head % 3 + 1) == 0)


ids = np.random.default_rng(0).integers(100, 5000, (1, 48))
head, query, key = np.ogrid[:HEADS, :48, :48]
# Each variant, and what it adds to the scores, spelled out.
VARIANTS = {
    "ALiBi": ({"score_mod": alibi}, np.array(SLOPES)[head] * (key - query)),
    "a prefix and a window": (
        {"mask_mod": prefix_and_window},
        np.where(prefix_and_window(head, query, key), 0, -np.inf),
    ),
    "dilated": ({"mask_mod": dilated}, np.where(dilated(head, query, key), 0, -np.inf)),
}

oracle = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, attn_implementation="eager")
for name, (mods, bias) in VARIANTS.items():
    with (
        tempfile.TemporaryDirectory() as folder,
        gb.load(gb.build(MODEL, folder, ring=2, tp=2, **mods)) as model,
    ):
        state = model.start()
        logits = np.concatenate(
            [state.feed(step, all_positions=True) for step in np.split(ids, [40, 47], 1)], 1
        )
    mask = torch.tensor(np.where(key <= query, bias, -np.inf), dtype=torch.float32)
    with torch.no_grad():
        expected = oracle(torch.tensor(ids), attention_mask=mask[None]).logits.numpy()
    error = np.abs(logits - expected).max() / np.abs(expected).max()
    print(f"{name}: a relative error of {error:.1e} from transformers")
    assert error < 1e-4
