"""States, caches and generation."""

import json
import shutil

import numpy as np
import onnxruntime as ort
import pytest
from safetensors.numpy import load_file, save_file

import graphbuilder as gb
from graphbuilder.runtime.backends.base import Buffer
from tests.support import tiny
from tests.support.parity import label

CROSS = gb.AttentionSpec(hidden_size=16, heads=2, context_size=10)


def greedy(oracle, row, count):
    row = list(row)
    for _ in range(count):
        row.append(int(tiny.logits(oracle, row)[-1].argmax()))
    return row[-count:]


@pytest.mark.parametrize(
    "options", [{}, {"target": "portable"}, {"cache": "growing"}, {"ring": 3}, {"patch": 2}], ids=label
)
@pytest.mark.parametrize("family", ["llama", "gpt_bigcode"])
def test_the_cache_fills_exactly_and_one_more_is_a_harmless_error(built, checkpoint, family, options):
    long, short = tiny.rows(tiny.LENGTH, 150)
    with gb.load(built(family, **options), threads=1) as model:
        state = model.start()
        state.feed([long[:-3], short[:2]])
        for at in (3, 2, 1):
            full = state.feed([[long[-at]], [short[5 - at]]])
        for too_much in ([[1], [1]], [[], [1] * 252]):
            with pytest.raises(gb.Error, match="cache is full"):
                state.feed(too_much)
        logits = state.feed([[], short[5:]])
        assert state.lengths == [tiny.LENGTH, 150]
    assert np.array_equal(logits[0], full[0])
    for row, tokens in enumerate((long, short)):
        assert tiny.relative_error(logits[row], tiny.logits(checkpoint(family)[1], tokens)[-1]) < 1e-4


@pytest.mark.parametrize("family", ["llama", "gpt_bigcode"])
@pytest.mark.parametrize("options", [{}, {"tp": 2, "pp": 2}, {"cache": "growing"}, {"ring": 2}], ids=label)
def test_generation_matches_transformers_while_the_cache_grows(
    built, checkpoint, family, options, monkeypatch
):
    monkeypatch.setattr("graphbuilder.runtime.engine.runner.CHUNK", 4)
    monkeypatch.setattr("graphbuilder.runtime.backends.cpu.SPARE_SLOTS", 3)
    monkeypatch.setattr("graphbuilder.runtime.cache.pool.MOST_EXPECTED_TOKENS", 0)
    rows = tiny.rows(19, 3)
    with gb.load(built(family, **options), threads=1) as model:
        tokens = model.generate_tokens(rows, max_new_tokens=14)
    assert tokens == [greedy(checkpoint(family)[1], row, 14) for row in rows]


def test_steady_decode_allocates_and_binds_nothing(built, checkpoint, monkeypatch):
    (row,) = tiny.rows(20)
    with gb.load(built("gpt_bigcode", tp=2)) as model:
        state = model.start()
        state.feed([row[:5]])
        state.feed([row[5:6]])
        monkeypatch.setattr(Buffer, "__init__", None)
        monkeypatch.setattr(ort.InferenceSession, "io_binding", None)
        logits = np.concatenate([state.feed([[token]]) for token in row[6:]])
    assert tiny.relative_error(logits, tiny.logits(checkpoint("gpt_bigcode")[1], row)[6:]) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{}, {"ring": 2}, {"runtime": "onnxruntime-1.22"}, {"target": "cuda"}], ids=label
)
def test_a_long_context_has_small_rotary_tables(built, options, monkeypatch):
    monkeypatch.setattr("graphbuilder.verification.instruments.synthetic_cache.MAX_SYNTHETIC_TOKENS", 20000)
    folder = built("llama3", max_length=1 << 20, **options)
    assert max(path.stat().st_size for path in folder.glob("*.data")) < 1e6
    report = gb.verify(folder, threads=1)
    assert report.ok and f"{4 * options.get('ring', 1)} rotary tables" in report["positions"].detail
    assert report["far positions"].status == "passed"


def test_cache_memory_follows_use(built):
    with gb.load(built("llama", max_length=131072)) as model:
        state = model.start()
        state.feed(tiny.rows(10))
        assert 10 <= state._cache.layout.capacities[0] < 100


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([[1], [tiny.VOCAB]], "token id 101 in row 1"),
        ([[-1], [1]], "token id -1"),
        ([[1.5], [1]], "whole numbers"),
        ([1, 2], "list of rows"),
        ([], "list of rows"),
        ([[1]], "has 2 rows"),
    ],
)
def test_bad_tokens_leave_the_state_as_it_was(built, rows, message):
    with gb.load(built("llama")) as model:
        state = model.start()
        state.feed([[1, 2], [3]])
        before = state.feed([[4], [5]])
        with pytest.raises(gb.Error, match=message):
            state.feed(rows)
        assert state.lengths == [3, 2] and np.array_equal(state.feed([[], []]), before)


def test_refusals_of_a_decoder(built):
    with gb.load(built("llama")) as model:
        with pytest.raises(gb.Error, match="row 1 is empty"):
            model.start().feed([[1], []])
        with pytest.raises(gb.Error, match="no usable tokenizer"):
            model.generate("Hello")
        with pytest.raises(gb.Error, match="at most 7 new ones fit"):
            model.generate_tokens(tiny.rows(250), max_new_tokens=8)
        assert len(model.generate_tokens(tiny.rows(250))[0]) == 7
    with pytest.raises(gb.Error, match="closed"):
        model.start().feed([[1]])


def test_a_state_in_mid_decode_outlives_its_model_with_an_error(built):
    with gb.load(built("llama", tp=2)) as model:
        state = model.start()
        for _ in range(3):
            state.feed([[1]])
    with pytest.raises(gb.Error, match="closed"):
        state.feed([[1]])


def test_sampling_is_seeded(built):
    with gb.load(built("llama")) as model:
        first, again, other = (
            model.generate_tokens([[1]], max_new_tokens=12, temperature=1.0, seed=s) for s in (1, 1, 2)
        )
    assert first == again != other


@pytest.mark.parametrize("form", ["id", "list", "generation_config", "null"])
def test_every_form_of_stop_token(checkpoint, tmp_path, form):
    source, oracle = checkpoint("llama")
    expected = greedy(oracle, [5], 6)
    stop, folder = expected[3], shutil.copytree(source, tmp_path / "source")
    config = json.loads((folder / "config.json").read_text())
    config["eos_token_id"] = {"id": stop, "list": [100, stop], "generation_config": 100, "null": None}[form]
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "generation_config.json").write_text(
        json.dumps({"eos_token_id": [stop]} if form == "generation_config" else {})
    )
    with gb.load(gb.build(folder, tmp_path / "build")) as model:
        stopped, other = model.generate_tokens([[5], [9, 9]], max_new_tokens=6)
        assert stopped == (expected if form == "null" else expected[: expected.index(stop)])
        assert other == model.generate_tokens([[9, 9]], max_new_tokens=6)[0]


def test_fp16_overflow_is_an_error_and_fails_verify(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("llama")[0], tmp_path / "source")
    weights = load_file(folder / "model.safetensors")
    for name in ("up_proj", "gate_proj"):
        weights[f"model.layers.1.mlp.{name}.weight"] *= 20000
    weights["model.norm.weight"] = weights["model.norm.weight"] * 30000
    save_file(weights, folder / "model.safetensors")
    build = gb.build(folder, tmp_path / "build", dtype="fp16")
    with gb.load(build) as model:
        for use in (lambda: model.start().feed([[1, 2]]), lambda: model.generate_tokens([[1, 2]])):
            with pytest.raises(gb.Error, match="overflow fp16"):
                use()
    assert gb.verify(build)["finite"].status == "failed"


def test_contexts_are_cached_and_never_mixed(tmp_path):
    random = np.random.default_rng(0)
    x, first, second = (
        random.normal(size=(2, 5, 16)),
        random.normal(size=(2, 7, 10)),
        random.normal(size=(2, 4, 10)),
    )
    with gb.load(gb.build(CROSS, tmp_path)) as model:
        fresh = [model.start(context=context).feed(x) for context in (first, second)]
        states = [model.start(context=context) for context in (first, second)]
        first[:] = np.nan
        for _ in range(2):
            for state, expected in zip(states, fresh, strict=True):
                np.testing.assert_allclose(state.feed(x), expected, atol=1e-6)
        assert states[0]._feeder._context["context"].shape == (2, 0, 10)
    assert np.abs(fresh[0] - fresh[1]).max() > 0.1


@pytest.mark.parametrize(
    ("start", "feed", "message"),
    [
        ({"context": None}, {}, "needs a context"),
        ({"context_lengths": [9]}, {}, "from 0 to 3"),
        ({}, {"x": np.zeros((1, 2, 15))}, r"\[batch, seq, 16\]"),
        ({}, {"x": np.zeros((2, 2, 16))}, "the context has 1"),
        ({}, {"x": np.full((1, 2, 16), np.nan)}, "NaN"),
        ({}, {"mask": np.ones((2, 3), bool)}, "takes no mask"),
    ],
)
def test_refusals_of_a_layer(tmp_path, start, feed, message):
    with gb.load(gb.build(CROSS, tmp_path)) as model, pytest.raises(gb.Error, match=message):
        model.start(**{"context": np.zeros((1, 3, 10)), **start}).feed(**{"x": np.zeros((1, 2, 16)), **feed})


@pytest.mark.parametrize("target", ["cpu", "portable"])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_growing_graph_runs_in_a_plain_session_with_left_padding(built, checkpoint, family, target):
    session = ort.InferenceSession(built(family, cache="growing", target=target) / "model.onnx")
    long, short = tiny.rows(8, 5)
    ids, mask = np.array([long, [0] * 3 + short]), np.array([[1] * 8, [0] * 3 + [1] * 5])
    pasts = {i.name: np.zeros((2, i.shape[1], 0, i.shape[3]), np.float32) for i in session.get_inputs()[3:]}
    logits = []
    for start, stop in ((0, 6), (6, 7), (7, 8)):
        positions = np.maximum(mask.cumsum(1) - 1, 0)[:, start:stop]
        feeds = {"input_ids": ids[:, start:stop], "attention_mask": mask[:, :stop], "position_ids": positions}
        names = [name.replace("past_key_values", "present") for name in pasts]
        step, *presents = session.run(["logits", *names], feeds | pasts)
        assert {present.shape[2] for present in presents} == {stop}
        logits.append(step)
        pasts = dict(zip(pasts, presents, strict=True))
    for row, tokens in zip(np.concatenate(logits, 1), (long, short), strict=True):
        assert tiny.relative_error(row[-len(tokens) :], tiny.logits(checkpoint(family)[1], tokens)) < 1e-4


def test_cuda_is_never_quietly_the_cpu(built, monkeypatch):
    monkeypatch.setattr(ort, "get_available_providers", lambda: ["CPUExecutionProvider"])
    with pytest.raises(gb.Error, match="make gpu"):
        gb.load(built("llama"), device="cuda")
    monkeypatch.setattr(ort, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr("graphbuilder.runtime.backends.cudart.gpu_count", lambda: 0)
    with pytest.raises(gb.Error, match="no GPU was found"):
        gb.load(built("llama"), device="cuda")
    with pytest.raises(gb.Error, match="bf16 build needs --device cuda"):
        gb.load(built("llama", target="cuda", dtype="bf16"))
