"""Models that users write get all that the built-in ones get, and are right or refused."""

import numpy as np
import pytest

import graphbuilder as gb
from graphbuilder import layers, ops
from tests.support import tiny
from tests.support.parity import feed_in_steps, label

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(1, 8, 16))
CAUSAL = gb.AttentionSpec(hidden_size=16, heads=2)


def projections(size=16):
    return {f"{name}_proj.weight": RANDOM.normal(0, 0.3, (size, size)) for name in "qkvo"}


def own_llama(folder, oracle):
    """The tiny "llama" checkpoint, under its own weight names."""
    spec = gb.AttentionSpec(
        hidden_size=72, heads=6, kv_heads=2, head_dim=16, qkv_bias=True, out_bias=True, rotary={"theta": 5000}
    )

    def forward(weights, ids, tokens):
        def norm(name, x):
            return layers.Norm(gb.NormSpec(eps=1e-6), weights.scope(f"model.{name}"), 72)(x)

        def layer(i, x):
            scope = weights.scope(f"model.layers.{i}").scope
            x = x + layers.Attention(spec, scope("self_attn"))(norm(f"layers.{i}.input_layernorm", x))
            mlp = layers.MLP(gb.MLPSpec(hidden_size=72, inner_size=136, bias=True), scope("mlp"))
            return x + mlp(norm(f"layers.{i}.post_attention_layernorm", x))

        return layers.pipeline(
            ids,
            tokens,
            layer,
            layers=3,
            hidden_size=72,
            embed=lambda ids: layers.Embedding(weights.scope("model.embed_tokens"), tiny.VOCAB, 72)(ids),
            head=lambda x: layers.Head(weights.scope("lm_head"), tiny.VOCAB, 72)(norm("norm", x)),
        )

    weights = gb.read_checkpoint(folder).weights
    return gb.LanguageModel(
        forward, tiny.VOCAB, weights, max_length=256, reference=lambda ids: tiny.logits(oracle, ids)
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"tp": 3, "pp": 2},
        {"pp": "0,3,0"},
        {"ring": 2, "ulysses": 2},
        {"patch": 2, "cache": "growing"},
        {"runtime": "genai"},
    ],
    ids=label,
)
def test_a_language_model_on_any_mesh(checkpoint, tmp_path, options):
    model, rows = own_llama(*checkpoint("llama")), tiny.rows(19, 16, 5)
    with gb.load(gb.build(model, tmp_path, **options), threads=1) as loaded:
        for row, logits in zip(rows, feed_in_steps(loaded, rows), strict=True):
            assert tiny.relative_error(logits, model.reference(row)) < 1e-4
        assert loaded.generate_tokens(rows[:1], max_new_tokens=1) == [[model.reference(rows[0])[-1].argmax()]]
    report = gb.verify(tmp_path, source=model, threads=1)
    assert {check.status for check in report.checks} == {"passed"} and report.compared


def test_a_language_model_is_quantized_as_the_built_in_one_is(checkpoint, built, tmp_path):
    model, rows = own_llama(*checkpoint("llama")), tiny.rows(9)
    gb.build(model, tmp_path, quantize="int4", target="portable", pp=2)
    ours, built_in = (
        gb.load(f).start().feed(rows) for f in (tmp_path, built("llama", quantize="int4", target="portable"))
    )
    assert tiny.relative_error(ours, built_in) < 1e-4
    report = gb.verify(tmp_path, source=model)
    assert report.ok and report["weights"].status == report["quantization"].status == "passed"


def test_verify_says_whether_it_had_a_reference(checkpoint, tmp_path):
    model = own_llama(*checkpoint("llama"))
    gb.build(model, tmp_path)
    assert "pass --source model.py:NAME" in gb.verify(tmp_path).headline
    assert gb.verify(tmp_path, reference=model.reference).compared
    assert (
        gb.verify(tmp_path, reference=lambda ids: 1.01 * model.reference(ids))["prefill"].status == "failed"
    )


def test_only_the_attention_of_a_family_can_be_swapped(checkpoint, tmp_path):
    def windowed(spec, weights):
        return layers.Attention(spec.replace(window=5), weights)

    source, (row,) = checkpoint("llama")[0], tiny.rows(20)
    with gb.load(gb.build(source, tmp_path, attention=windowed, pp=2)) as model:
        errors = np.abs(
            model.start().feed([row], all_positions=True)[0] - tiny.logits(checkpoint("llama")[1], row)
        )
    assert errors[:5].max() < 1e-3 and errors[5:].max() > 0.1
    assert gb.verify(tmp_path).compared is None and not gb.verify(tmp_path, source=source).ok


def test_a_block_in_a_pipeline_with_a_scalar_weight(tmp_path):
    def forward(weights, x, tokens, context):
        def layer(index, x):
            return ops.sin(x) * ops.parameter(weights.take(f"gain{index}", ()))

        return layers.pipeline(x, tokens, layer, layers=2, hidden_size=16)

    block = gb.Block(
        forward, 16, {"gain0": 2.0, "gain1": np.array(-3.0)}, reference=lambda x: -3 * np.sin(2 * np.sin(x))
    )
    report = gb.verify(gb.build(block, tmp_path, pp=2, patch=2), source=block)
    assert report.ok and report["prefill"].status == "passed"


def test_messages_in_flight_do_not_swap(tmp_path):
    def forward(weights, x, tokens, context):
        mesh = gb.current_mesh()
        first, second = (ops.start_shift(x * float(n * (mesh.rank + 2)), mesh.group("tp")) for n in (1, 10))
        gathered = ops.narrow(ops.all_gather(x * 1000.0, mesh.group("tp"), 2), 2, 4, 4)
        return gathered + second() - first()

    with gb.load(gb.build(gb.Block(forward, 4, {}), tmp_path, tp=2)) as model:
        assert model.start().feed(np.ones((1, 1, 4)))[0, 0, 0] == 1027


@pytest.mark.parametrize("cached", [False, True])
def test_a_context_that_is_used_beside_its_cache_lasts(tmp_path, cached):
    def forward(weights, x, tokens, context):
        states = ops.tanh(context.states)
        layer = layers.Attention(CAUSAL.replace(causal=False, context_size=16), weights)
        y = layer(x, tokens, context=layers.Context(states, context.lengths, cached))
        return y + ops.reduce_sum(states, 1) if cached else y

    with gb.load(gb.build(gb.Block(forward, 16, projections(), context_size=16), tmp_path)) as model:
        state = model.start(context=RANDOM.normal(size=(1, 5, 16)))
        first = state.feed(X)
        assert np.abs(first).max() > 0.1 and tiny.relative_error(state.feed(X), first) < 1e-5


def test_attention_without_tokens_keeps_its_cache(tmp_path):
    block = gb.Block(lambda w, x, *_: layers.Attention(CAUSAL, w)(x), 16, projections(), causal=True)
    with gb.load(gb.build(block, tmp_path)) as model:
        state = model.start()
        state.feed(X[:, :5])
        assert tiny.relative_error(state.feed(X[:, 5:]), model.start().feed(X)[:, 5:]) < 1e-4


MIXERS = {
    "attention": lambda x: ops.merge_heads(ops.attention(*[ops.split_heads(x, 2)] * 3)),
    "mean": lambda x: x - ops.reduce_mean(x, 1),
    "softmax": lambda x: ops.softmax(x, 1),
    "matmul": lambda x: ops.matmul(ops.matmul(x, x, transpose_b=True), x),
    "first token": lambda x: x + ops.narrow(x, 1, 0, 1),
    "rotary": lambda x: ops.merge_heads(ops.rotary(ops.split_heads(x, 2))),
}


@pytest.mark.parametrize("name", MIXERS)
def test_mixing_tokens_that_are_not_all_there_is_refused(tmp_path, name):
    def block(**options):
        return gb.Block(lambda w, x, *_: MIXERS[name](x), 16, {}, **options)

    for source, mesh in ((block(), {"ulysses": 2}), (block(causal=True), {})):
        with pytest.raises(gb.GraphError, match="tokens"):
            gb.build(source, tmp_path, **mesh)
    joined = gb.Block(lambda w, x, tokens, _: tokens.split(MIXERS[name](tokens.join(x))), 16, {})
    whole, split = (
        gb.load(gb.build(b, tmp_path, force=True, patch=n)).start().feed(X)
        for b, n in ((block(), 1), (joined, 2))
    )
    assert tiny.relative_error(split, whole) < 1e-5


@pytest.mark.parametrize("causal", [False, True])
def test_attention_must_be_as_causal_as_its_block(tmp_path, causal):
    layer = CAUSAL.replace(causal=not causal)
    block = gb.Block(lambda w, x, t, _: layers.Attention(layer, w)(x, t), 16, projections(), causal=causal)
    with pytest.raises(gb.GraphError, match="causal"):
        gb.build(block, tmp_path)


@pytest.mark.parametrize("causal", [False, True])
def test_max_length_reaches_a_blocks_rotary_table(tmp_path, causal):
    spec = CAUSAL.replace(causal=causal, rotary={}, max_length=20)
    block = gb.Block(lambda w, x, t, _: layers.Attention(spec, w)(x, t), 16, projections(), causal=causal)
    with gb.load(gb.build(block, tmp_path, max_length=300)) as model:
        assert model.start().feed(RANDOM.normal(size=(1, 300, 16))).shape == (1, 300, 16)
        with pytest.raises(gb.InputError, match="holds 300"):
            model.start().feed(np.ones((1, 301, 16)))


def test_an_error_in_forward_is_the_users_own(tmp_path):
    with pytest.raises(FileNotFoundError, match="nowhere"):
        gb.build(gb.Block(lambda *_: (tmp_path / "nowhere").read_text(), 4, {}), tmp_path / "out")
    with pytest.raises(gb.GraphError, match="must return logits"):
        gb.build(gb.LanguageModel(lambda w, ids, t: ids, 7, {}), tmp_path / "out")
    with pytest.raises(gb.OptionError, match=r"layers\.pipeline"):
        gb.build(gb.Block(lambda w, x, *_: -x, 4, {}), tmp_path / "out", pp=2)
    assert not (tmp_path / "out").exists()
