"""`graphbuilder demo`: the whole job on one layer, with nothing to download."""

import tempfile
from pathlib import Path

import numpy as np

import graphbuilder as gb
from graphbuilder.kernels.library import Kernels
from graphbuilder.models.presets import PRESETS
from graphbuilder.tools.commands.inspection import inspect
from graphbuilder.tools.output import display, tables

_PROMPT, _STEPS = 16, 4


def run_demo(kernels: Kernels) -> bool:
    """Runs the demo, and returns True if its build verified."""
    with tempfile.TemporaryDirectory() as scratch:
        print("1. Build ChatGLM2's multi-query attention on 2 ranks, with seeded random weights")
        print("   graphbuilder build chatglm2 -o DIR --tp 2\n")
        folder = gb.build("chatglm2", Path(scratch, "chatglm2"), tp=2)
        for table in tables.inspection_tables(inspect(folder))[:2]:
            display.show_table(table)

        print(f"2. Run a prompt of {_PROMPT} tokens, then {_STEPS} more one at a time from the KV cache\n")
        x = np.random.default_rng(0).standard_normal(
            (1, _PROMPT + _STEPS, PRESETS["chatglm2"]["hidden_size"])
        )
        with gb.load(folder, kernels=kernels) as model:
            state = model.start()
            for step in np.split(x, range(_PROMPT, _PROMPT + _STEPS), axis=1):
                y = state.feed(step)
                sent = tables.size(model.bytes_sent[0])
                print(f"   y {list(np.shape(y))}, {state.lengths[0]} tokens cached, rank 0 has sent {sent}")

        print("\n3. Verify it against a float64 reference")
        print("   graphbuilder verify DIR\n")
        report = gb.verify(folder, kernels=kernels)
        display.show_report(report)
    return report.ok
