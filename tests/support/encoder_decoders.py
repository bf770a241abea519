"""Holds an encoder-decoder's build to transformers, and makes speech to try it on."""

import subprocess

import numpy as np

from tests.support import tiny

SENTENCE = "The weather is very nice today, and I want to go for a walk in the park."


def sources_for(oracle):
    """Three rows for the encoder, and the inputs of `model.run` that hold them."""
    if oracle.config.model_type == "whisper":
        rows = np.random.default_rng(0).standard_normal((3, 10, 60), np.float32)
        return rows, {"input_features": rows}
    rows = tiny.rows(40, 1, 13, seed=1)
    return rows, {"input_ids": [row + [0] * (40 - len(row)) for row in rows], "lengths": [40, 1, 13]}


def logits_after(oracle, source, answer):
    import torch

    with torch.no_grad():
        return (
            oracle(torch.tensor(np.array([source])), decoder_input_ids=torch.tensor([answer]))
            .logits[0]
            .numpy()
        )


def assert_both_halves_match(model, oracle):
    """Whole, and then a step at a time on transformers' own context."""
    import torch

    (sources, inputs), answers = sources_for(oracle), tiny.rows(20, 20, 20)
    whole = model.run(inputs | {"decoder_input_ids": answers}, all_positions=True)["logits"]
    with torch.no_grad():
        states = [oracle.get_encoder()(torch.tensor(np.array([each])))[0][0].numpy() for each in sources]
    padded = [np.pad(each, ((0, 40 - len(each)), (0, 0)), constant_values=3) for each in states]
    state = model.start(context=padded, context_lengths=list(map(len, states)))
    cuts = [(0, 1), (1, 2), (2, 3), (3, 19), (19, 20)]
    steps = np.concatenate(
        [state.feed([row[a:b] for row in answers], all_positions=True) for a, b in cuts], 1
    )
    for row, (source, answer) in enumerate(zip(sources, answers, strict=True)):
        expected = logits_after(oracle, source, answer)
        assert tiny.relative_error(whole[row], expected) < 1e-4
        assert tiny.relative_error(steps[row], expected) < 1e-4


def spoken(path, text=SENTENCE):
    """A WAV file of 22,050 Hz."""
    subprocess.run(["espeak-ng", "-v", "en-us", "-s", "140", "-w", path, text], check=True)
    return path
