"""onnxruntime-genai and graphbuilder behind the same two calls."""

import json
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime_genai as og
from numpy.typing import NDArray

import graphbuilder as gb
from benchmarks.common import THREADS, seconds

# Feeds a prompt and picks a token, and returns the function that makes each later token.
Start = Callable[[NDArray[np.int64], int], Callable[[], object]]


def genai(folder: Path) -> Start:
    config = og.Config(str(folder))
    config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": THREADS}}}}))
    model = og.Model(config)

    def start(prompt: NDArray[np.int64], steps: int) -> Callable[[], object]:
        options = og.GeneratorParams(model)
        length = len(prompt) + steps + 2
        options.set_search_options(max_length=length, min_length=length, do_sample=False)
        generator = og.Generator(model, options)
        generator.append_tokens(prompt.astype(np.int32))
        generator.generate_next_token()
        return generator.generate_next_token

    return start


def ours(folder: Path) -> Start:
    model = gb.load(folder, threads=THREADS)

    def start(prompt: NDArray[np.int64], steps: int) -> Callable[[], object]:
        # The loop behind `generate`, a step at a time.
        tokens = model._generate([prompt], {"max_new_tokens": steps + 2, "stop_tokens": ()})
        next(tokens)
        return tokens.__next__

    return start


def rates(start: Start, prompt: NDArray[np.int64], steps: int) -> tuple[float, float]:
    """Tokens a second in prefill, which includes making the cache, and in decode."""
    started = []
    prefill = seconds(lambda: started.append(start(prompt, steps)))
    return len(prompt) / prefill, 1 / seconds(started[0], steps)
