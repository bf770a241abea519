"""Faults planted in the source of three models of one's own, each in one layer, and perhaps on one rank."""

import json
from dataclasses import dataclass

import numpy as np

import graphbuilder as gb
from graphbuilder.models.python_file import named_model
from tests.support import ROOT, tiny
from tests.support.commands import in_process

# Each model's file, its mesh, and its faults. A fault turns the last place that has some code into other
# code.
MODELS = {
    "decoder": (
        ROOT / "examples/ported_from_torch.py",
        {"tp": 2, "pp": 2},
        {
            "rotary pairs": ("attend(SPEC", "attend(at(weights, SPEC, SPEC.replace(rotary=gb.RotarySpec()))"),
            "score scale": ("attend(SPEC", "attend(at(weights, SPEC, SPEC.replace(scale=0.2))"),
            "short window": ("attend(SPEC", "attend(at(weights, SPEC, SPEC.replace(window=30))"),
            "long window": ("attend(SPEC", "attend(at(weights, SPEC, SPEC.replace(window=90))"),
            "keys for values": ("q, k, v, tokens)", "q, *at(weights, (k, v), (v, k)), tokens)"),
            "heads not moved back": (
                "tokens).transpose(1, 2)",
                "tokens).transpose(1, 2)[:, :, :: at(weights, 1, -1)]",
            ),
            "activation": ("ops.silu(gate)", "at(weights, ops.silu, ops.gelu)(gate)"),
            "gate for up": ('in ("w1", "w3")', 'in at(weights, ("w1", "w3"), ("w3", "w1"))'),
            "residual": ("return h + layers", "return at(weights, h, x) + layers"),
            "epsilon": ("eps=1e-5", "eps=at(weights, 1e-5, 1e-2)"),
        },
    ),
    "block": (
        ROOT / "tests/support/own_models/value_residual.py",
        {"tp": 2, "ulysses": 2},
        {
            "norm": (
                "x.pow(2).mean(-1, keepdims=True) +",
                "at(weights, x.pow(2), x.abs()).mean(-1, keepdims=True) +",
            ),
            "value share": ("(v + first) / 2, tokens", "(v + first) / at(weights, 2, 2.02), tokens"),
            "no value residual": ("(v + first) / 2, tokens", "(v + at(weights, first, v)) / 2, tokens"),
            "window off by one": ("attend(SPEC", "attend(at(weights, SPEC, SPEC.replace(window=WINDOW + 1))"),
            "soft cap": ("attend(SPEC", "attend(at(weights, SPEC, SPEC.replace(softcap=5.0))"),
            "queries for keys": ("SPEC, q, k,", "SPEC, *at(weights, (q, k), (k, q)),"),
            "leak": ("return x + layers", "return x * at(weights, 1, 0.99) + layers"),
        },
    ),
    "resampler": (
        ROOT / "tests/support/own_models/resampler.py",
        {"tp": 2},
        {
            "softmax axis": (".softmax(-1)", ".softmax(at(weights, -1, -2))"),
            "score scale": ("SIZE**-0.5", "at(weights, SIZE, DIM) ** -0.5"),
            "latents not normed": ("[features, h]", "[features, at(weights, h, x)]"),
            "feature dropped": ("[features, h]", "[at(weights, features, features[:, 1:]), h]"),
            "activation": ("ops.gelu(", "at(weights, ops.gelu, ops.silu)("),
            "no residual": ("x + y)", "at(weights, x + y, y))"),
            "heads mixed": ('->bqhd", shares', '->" + at(weights, "bqhd", "bqdh"), shares'),
        },
    ),
}
LAYERS = 4
_AT = """import graphbuilder as gb


def at(weights, right, wrong):
    is_here = ".{layer}." in weights.path + "." and {rank} in (None, gb.current_mesh().index("tp"))
    return wrong if is_here else right
"""


@dataclass(frozen=True)
class Outcome:
    """What the command line made of a fault. `effect` is its change to the outputs, in float32."""

    status: int
    place: dict | None
    effect: float


def write(name, folder, fault=None, layer=0, rank=None):
    """Writes the model, with any fault in a layer, on all tensor-parallel ranks or on one, and names it."""
    source = MODELS[name][0].read_text()
    if fault:
        old, new = MODELS[name][2][fault]
        source = _AT.format(layer=layer, rank=rank) + new.join(source.rsplit(old, 1))
    (folder / "model.py").write_text(source)
    return f"{folder / 'model.py'}:model"


def outputs(name, source, folder, mesh):
    """The model's outputs in float32, on its longest input."""
    random = np.random.default_rng(5)
    inputs = {
        "decoder": {"input_ids": random.integers(0, 200, (1, 128))},
        "block": {"x": random.standard_normal((1, 128, 64))},
        "resampler": {"features": random.standard_normal((2, 20, 64))},
    }[name]
    with gb.load(gb.build(named_model(source), folder, force=True, **mesh), threads=1) as model:
        return next(iter(model.run(inputs, all_positions=True).values()))


def gated(source, folder, options):
    """Builds and verifies from the command line, and gives the exit status and the first divergence."""
    flags = [word for name, value in options.items() for word in (f"--{name}", value)]
    assert in_process("build", source, "-o", folder, "--force", *flags).returncode == 0
    done = in_process("verify", folder, "--source", source, "--threads", 1, "--json")
    return done.returncode, json.loads(done.stdout)["divergence"]


def plant(name, work, options, right, fault, layer, rank=None):
    """`right` are the outputs without the fault."""
    source, mesh = (
        write(name, work, fault, layer, rank),
        {k: v for k, v in options.items() if k != "quantize"},
    )
    effect = tiny.relative_error(outputs(name, source, work / "floats", mesh), right)
    return Outcome(*gated(source, work / "out", options), effect)
