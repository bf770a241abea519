"""Whatever mixes tokens, or counts by a step's length, is refused. What builds can run on every mesh."""

import numpy as np
import pytest

import graphbuilder as gb
from graphbuilder import layers, ops

TABLE = np.random.default_rng(0).normal(size=(64, 8))
ZEROS = np.zeros((1, 1, 8))
MIXERS = {
    "concat": lambda x: ops.narrow(
        ops.concat([ops.expand(ops.constant(ZEROS), ["batch", 1, 8]), x], 1), 1, 0, "seq"
    ),
    "pad": lambda x: x + ops.reduce_sum(ops.pad(x, 1, 64), 1),
    "arange": lambda x: x + ops.gather(ops.constant(TABLE), ops.arange("seq")),
    "narrow": lambda x: x + ops.narrow(ops.constant(TABLE), 0, 0, "seq"),
    "size": lambda x: x / ops.cast(ops.size("seq"), "float32"),
    "reshape": lambda x: ops.transpose(ops.reshape(x, ["batch", 8, "seq"]), [0, 2, 1]),
    "integers": lambda x: x + ops.cast(ops.reduce_sum(ops.cast(x, "int64"), 1), "float32"),
    "window over a context": lambda x: ops.merge_heads(
        ops.attention(
            ops.split_heads(x, 1),
            *[ops.expand(ops.constant(TABLE[None, None]), ["batch", 1, 64, 8])] * 2,
            ops.Mask(window=3),
        )
    ),
}


@pytest.mark.parametrize("name", MIXERS)
def test_it_is_refused_only_where_a_step_holds_part_of_the_tokens(tmp_path, name):
    def block(causal):
        return gb.Block(lambda weights, x, tokens, context: MIXERS[name](x), 8, {}, causal=causal)

    with pytest.raises(gb.GraphError, match="tokens"):
        gb.build(block(True), tmp_path / "causal")
    with gb.load(gb.build(block(False), tmp_path / "whole")) as model:
        assert model.start().feed(np.ones((2, 5, 8))).shape == (2, 5, 8)


@pytest.mark.parametrize("mesh", [{"ring": 2}, {"ring": 2, "ulysses": 2}])
@pytest.mark.slow
def test_one_query_attends_twice(tmp_path, mesh):
    spec = gb.AttentionSpec(hidden_size=32, heads=4)

    def forward(weights, x, tokens, context):
        q = ops.split_heads(x, 4)
        return ops.merge_heads(layers.attend(spec, q, q, q) + layers.attend(spec.replace(window=3), q, q, q))

    block = gb.Block(forward, 32, {}, causal=True, max_length=64)
    report = gb.verify(gb.build(block, tmp_path, **mesh), source=block, threads=1)
    assert report.ok and report["one rank"].status == "passed", str(report)


def test_a_collective_of_a_constant(tmp_path):
    def forward(weights, x):
        mesh = gb.current_mesh()
        own, group = ops.constant([mesh.index("tp") + 1.0]), mesh.group("tp")
        return {"y": x + ops.all_gather(own, group) + ops.all_reduce(own, group) * 10}

    with gb.load(gb.build(gb.Function(forward, {"x": ("float32", [2])}, {}), tmp_path, tp=2)) as model:
        assert model.run({"x": np.zeros(2)})["y"].tolist() == [31, 32]


@pytest.mark.parametrize("pp", [1, 2])
def test_each_int8_cache_of_a_layer_has_its_own_scales(tmp_path, pp):
    spec, random = gb.AttentionSpec(hidden_size=32, heads=2), np.random.default_rng(0)
    weights = {
        f"{i}.{j}.{name}_proj.weight": random.normal(0, 0.1, (32, 32))
        for i in "01"
        for j in "ab"
        for name in "qkvo"
    }
    for i in "01":
        weights[f"{i}.b.v_proj.weight"] *= 30
        weights[f"{i}.b.o_proj.weight"] /= 30

    def forward(weights, x, tokens, context):
        def layer(index, x):
            return x + sum(layers.Attention(spec, weights.scope(f"{index}.{name}"))(x) for name in "ab")

        return layers.pipeline(x, tokens, layer, layers=2, hidden_size=32)

    block, x, outputs = (
        gb.Block(forward, 32, weights, causal=True, max_length=64),
        random.normal(size=(1, 9, 32)),
        [],
    )
    for cache_dtype in (None, "int8"):
        with gb.load(gb.build(block, tmp_path / str(cache_dtype), cache_dtype=cache_dtype, pp=pp)) as model:
            outputs.append(model.start().feed(x) - x)
    assert 0 < np.linalg.norm(outputs[1] - outputs[0]) < 0.03 * np.linalg.norm(outputs[0])
