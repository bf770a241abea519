"""onnxruntime-genai and graphbuilder behind the same two calls."""

import json
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime as ort
import onnxruntime_genai as og
from numpy.typing import NDArray

import graphbuilder as gb
from benchmarks.common import THREADS, Figure, in_turns, seconds
from graphbuilder.kernels.library import Kernels
from graphbuilder.runtime.engine.engine import Engine
from graphbuilder.runtime.engine.sampling_params import SamplingParams
from graphbuilder.text.prompts import Prompt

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


def ours(folder: Path, device: str = "cpu", kernels: Kernels = "auto") -> Start:
    model = gb.load(folder, threads=THREADS, device=device, kernels=kernels)

    def start(prompt: NDArray[np.int64], steps: int) -> Callable[[], object]:
        # The loop behind `generate`, a step at a time.
        task = model._generation
        params = SamplingParams(max_new_tokens=steps + 2, stop_tokens=[], lookup=False)
        tokens = Engine(task).run([task.sequence(Prompt(prompt.tolist()), params, with_text=False)])
        next(tokens)
        return tokens.__next__

    return start


def prompt_feeds(session: ort.InferenceSession, ids: NDArray[np.int64]) -> dict[str, NDArray[np.generic]]:
    """The inputs of genai's graph of SmolLM2, with an empty cache."""
    pasts = {x.name: np.zeros((len(ids), x.shape[1], 0, 64), np.float32) for x in session.get_inputs()[2:]}
    return pasts | {"input_ids": ids, "attention_mask": np.ones_like(ids)}


def race(
    starts: Mapping[str, Start], prompt: NDArray[np.int64], rounds: int, steps: int, decode_rounds: int
) -> tuple[dict[str, Figure], dict[str, Figure]]:
    """Tokens a second in prefill, which includes making the cache, and in decode after that."""
    decoders, room = {}, steps * (decode_rounds + 1)

    def prefill(name: str) -> list[float]:
        # The first call only warms up, which a short prompt does as well as a long one.
        tokens = prompt if decoders.pop(name, None) else prompt[:64]
        return [len(tokens) / seconds(lambda: decoders.update({name: starts[name](tokens, room)}))]

    prefills = in_turns({name: partial(prefill, name) for name in starts}, rounds)
    decodes = in_turns(
        {name: partial(lambda step: [1 / seconds(step, steps)], decoders[name]) for name in starts},
        decode_rounds,
    )
    return {name: figures[0] for name, figures in prefills.items()}, {
        name: figures[0] for name, figures in decodes.items()
    }
