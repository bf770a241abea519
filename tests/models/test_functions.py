"""`gb.Function`, the ops for images, and `layers.attend`."""

import numpy as np
import pytest

import graphbuilder as gb
from graphbuilder import layers, ops
from tests.support.parity import KERNELS, label
from tests.support.tiny import relative_error

SPEC = gb.AttentionSpec(hidden_size=32, heads=4, causal=False)
RANDOM = np.random.default_rng(0)
WEIGHTS = {"patches": RANDOM.normal(0, 0.3, (32, 3, 3, 2)), "gain": RANDOM.normal(1, 0.2, 32)}
WEIGHTS |= {f"{name}_proj.weight": RANDOM.normal(0, 0.2, (32, 32)) for name in "qkvo"}
INPUTS = {"image": ("float32", ["batch", 3, "height", "width"]), "timestep": ("int64", ["batch"])}


def forward(weights, image, timestep):
    gain = ops.parameter(weights.take("gain", (32,)))
    x = ops.conv(image, ops.parameter(weights.take("patches", (32, 3, 3, 2))), gain, stride=2, padding=(1, 0))
    x = ops.transpose(ops.reshape(ops.group_norm(x, 4, gain, gain), ("batch", 32, -1)), (0, 2, 1))
    tokens, step = layers.Tokens(*x.shape[:2]), ops.cast(timestep, "float32")
    y = layers.Attention(SPEC, weights)(tokens.split(x) + ops.unsqueeze(step, 1, 2), tokens)
    return {"y": tokens.join(y), "next": timestep - 1}


def in_torch(image, timestep):
    import torch
    from torch.nn import functional

    w = {name: torch.tensor(value) for name, value in WEIGHTS.items()}
    x = functional.conv2d(torch.tensor(image), w["patches"], w["gain"], stride=2, padding=(1, 0))
    x = (
        functional.group_norm(x, 4, w["gain"], w["gain"]).flatten(2).mT
        + torch.tensor(timestep)[:, None, None]
    )
    q, k, v = ((x @ w[f"{name}_proj.weight"].T).unflatten(2, (4, 8)).transpose(1, 2) for name in "qkv")
    y = functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2) @ w["o_proj.weight"].T
    return {"y": y.numpy(), "next": timestep - 1}


FUNCTION = gb.Function(forward, INPUTS, WEIGHTS, reference=in_torch)


@pytest.mark.parametrize(
    "mesh", [{}, {"patch": 3}, {"ring": 2, "tp": 2}, {"ulysses": 2, "target": "portable"}], ids=label
)
@pytest.mark.slow
def test_a_function_runs_and_verifies(tmp_path, mesh):
    inputs = {"image": RANDOM.standard_normal((2, 3, 9, 7)), "timestep": np.array([3, 1])}
    with gb.load(gb.build(FUNCTION, tmp_path, **mesh)) as model:
        outputs = model.run(inputs)
    assert relative_error(outputs["y"], in_torch(**inputs)["y"]) < 1e-5 and outputs["next"].tolist() == [2, 0]
    assert gb.verify(tmp_path, source=FUNCTION).compared and gb.verify(tmp_path, source=FUNCTION).ok
    assert gb.verify(tmp_path).headline.startswith("UNVERIFIED")
    assert not gb.verify(tmp_path, reference=lambda image, timestep: in_torch(image, timestep + 1)).ok


@pytest.mark.slow
def test_its_convolutions_are_split_by_building_its_file(tmp_path):
    folder = gb.build(
        gb.build(FUNCTION, tmp_path / "a", target="portable") / "model.onnx", tmp_path / "b", ring=2
    )
    assert gb.verify(folder, reference=in_torch).ok and gb.verify(folder).ok


@pytest.mark.parametrize(
    ("body", "saying"),
    [
        (lambda x, tokens: x, "outputs by name"),
        (lambda x, tokens: {"y": tokens.split(x)}, r"return tokens.join\(y\)"),
        (lambda x, tokens: {"x": x}, "already taken"),
        (
            lambda x, tokens: ops.conv(
                ops.transpose(tokens.split(x), (0, 2, 1)), ops.constant(np.ones((1, 4, 3)))
            ),
            "it mixes tokens",
        ),
        (
            lambda x, tokens: layers.attend(SPEC, *[ops.split_heads(tokens.split(x), 2)] * 3, tokens),
            r"q must be \[batch, 4, tokens, 8\]",
        ),
    ],
)
def test_mistakes(tmp_path, body, saying):
    inputs = {"x": ("float32", ["batch", "seq", 4])}
    function = gb.Function(lambda weights, x: body(x, layers.Tokens("batch", "seq")), inputs, {})
    with pytest.raises(gb.GraphError, match=saying):
        gb.build(function, tmp_path, patch=2)


def test_the_other_models_run_by_name_too(built, tmp_path):
    assert issubclass(gb.Block, gb.Function) and issubclass(gb.LanguageModel, gb.Function)
    with gb.load(built("llama")) as model:
        logits = model.run({"input_ids": [[1, 2, 3], [4, 0, 0]], "lengths": [3, 1]})["logits"]
        assert np.array_equal(logits, model.start().feed([[1, 2, 3], [4]]))


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize(
    ("window", "options"),
    [
        (None, {}),
        (5, {"ulysses": 2}),
        (5, {"ring": 2, "tp": 2}),
        (None, {"patch": 2}),
        (None, {"cache": "growing"}),
    ],
    ids=str,
)
def test_two_attentions_read_one_cache(tmp_path, window, options, kernels):
    spec = gb.AttentionSpec(hidden_size=96, heads=12, kv_heads=2, window=window, rotary={})

    def block(shares):
        def both(weights, x, tokens, context):
            heads = layers.HeadPlan.for_rank(spec, gb.current_mesh()).projected
            q, k, v = (
                ops.narrow(ops.split_heads(x, 12), 1, own.start + first, len(own))
                for own, first in ((heads.query, 0), (heads.kv, 3), (heads.kv, 7))
            )
            first = layers.attend(spec, q, k, v, tokens)
            second = layers.attend(spec, first, k, v if shares else v * 2 / 2, tokens)
            return ops.all_gather(ops.merge_heads(second), gb.current_mesh().group("tp"), 2)

        return gb.Block(both, 96, {}, causal=True)

    x, results = RANDOM.standard_normal((2, 60, 96)), []
    for shares, flags in ((True, options), (False, {})):
        with gb.load(gb.build(block(shares), tmp_path / str(shares), **flags), kernels=kernels) as model:
            state = model.start()
            steps = ((0, 50, [50, 9]), (50, 51, [1, 1]), (51, 60, [2, 9]))
            results.append(np.hstack([state.feed(x[:, a:b], lengths=lengths) for a, b, lengths in steps]))
            assert len(model._executor.manifest.main.ranks[0].caches) == (1 if shares else 2)
    assert relative_error(*results) < 1e-5
