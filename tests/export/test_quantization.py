"""Quantized graphs hold what they should, whatever the mesh, and calibration improves them."""

import shutil

import numpy as np
import pytest

import graphbuilder as gb
from graphbuilder import layers, ops
from graphbuilder.folder.reading import read_manifest
from graphbuilder.quantization.formats import FORMATS
from graphbuilder.quantization.gptq import GPTQ
from graphbuilder.quantization.rounding import quantize
from graphbuilder.verification.instruments.rewrites import keep_activations_exact
from tests.support import tiny
from tests.support.commands import refuses, succeeds
from tests.support.parity import feed_in_steps, label
from tests.support.reports import assert_all_passed
from tests.support.tampering import Editor, editing

MATRIX = np.random.default_rng(0).standard_t(5, (7, 150)).astype(np.float32)
MODES = ["int8", "int4"]


def values_of(rounded, mode):
    codes = rounded.codes.astype(np.float32) - FORMATS[mode].middle
    return codes * rounded.scales.repeat(FORMATS[mode].block_size, axis=1)


def exact_logits(build, folder, rows):
    """From a copy whose kernels do not round their activations."""
    for path in shutil.copytree(build, folder).glob("*.onnx"):
        with editing(path) as edit:
            keep_activations_exact(edit.model)
    with gb.load(folder, threads=1) as model:
        return np.concatenate(feed_in_steps(model, rows))


@pytest.mark.parametrize("target", ["portable", "cuda"])
@pytest.mark.parametrize("mode", MODES)
def test_a_quantized_op_equals_floats_holding_the_dequantized_weights(mode, target):
    weight, floats = (
        layers.Weight.from_array("w", MATRIX),
        values_of(quantize(MATRIX, FORMATS[mode]), mode)[:, :150],
    )
    with gb.Graph(target, quantize=mode) as graph:
        x = graph.input("x", "float32", ["batch", 150])
        graph.output("whole", ops.linear(x, weight))
        graph.output("share", ops.linear(ops.narrow(x, 1, 70, 60), weight, columns=range(70, 130)))
        graph.output("rows", ops.embedding(ops.constant([[6, 0, 3]]), weight))
    report = gb.check_graph(
        graph,
        lambda x: (x @ floats.T, x[:, 70:130] @ floats[:, 70:130].T, floats[None, [6, 0, 3]]),
        tolerance=1e-5,
    )
    assert report.ok, report.checks


@pytest.mark.parametrize(("mode", "reach"), [("int4", 7), ("int8", 127)])
def test_the_search_is_no_worse_than_rounding_to_nearest(mode, reach):
    blocks = MATRIX[:, :128].reshape(-1, FORMATS[mode].block_size)
    step = np.float32(np.float16(np.abs(blocks).max(axis=1, keepdims=True) / reach))
    ours = values_of(quantize(blocks, FORMATS[mode]), mode)
    assert np.square(ours - blocks).sum() <= np.square(np.rint(blocks / step) * step - blocks).sum() * (
        1 + 1e-4
    )


@pytest.mark.parametrize("mode", ["int4", "int8"])
def test_scales_have_the_digits_of_fp16_at_any_size(mode):
    usual, tiny = (quantize(MATRIX * np.float32(size), FORMATS[mode]).scales for size in (1, 2**-40))
    assert np.array_equal(usual, np.float16(usual)) and np.array_equal(usual, tiny * 2**40)


@pytest.mark.parametrize("value", [0.0, 3.0, -(2.0**-66)])
def test_flat_blocks_survive(value):
    rows = np.full((2, 64), value, np.float32)
    np.testing.assert_allclose(values_of(quantize(rows, FORMATS["int4"]), "int4"), rows, rtol=1e-5)


def test_error_feedback_lowers_the_error_on_fresh_inputs():
    random = np.random.default_rng(0)
    mixing, weight = random.normal(size=(40, 300)), random.normal(size=(20, 300)).astype(np.float32)
    seen, fresh = (random.normal(size=(2, 2000, 40)) @ mixing + random.normal(size=(2, 2000, 300))).astype(
        np.float32
    )
    plain, fed_back = (
        quantize(weight, FORMATS["int4"]),
        GPTQ(seen.T @ seen, FORMATS["int4"]).round(weight),
    )
    plain_error, error = (
        np.square(fresh @ (values_of(r, "int4")[:, :300] - weight).T).sum() for r in (plain, fed_back)
    )
    assert error < 0.4 * plain_error


@pytest.fixture
def quick_calibration(monkeypatch):
    monkeypatch.setattr("graphbuilder.export.calibration.fitting.ROW_TOKENS", 32)


@pytest.mark.parametrize("mesh", [{"tp": 2}, {"tp": 5}, {"pp": 2}, {"tp": 3, "pp": 2}], ids=label)
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama-tied", {"quantize": "int4"}),
        ("gpt_bigcode", {"quantize": "int8"}),
        ("gpt2", {"quantize": "int4", "calibrate": True}),
    ],
    ids=["int4", "int8", "calibrated"],
)
@pytest.mark.slow
def test_sharding_is_exact(built, tmp_path, quick_calibration, family, options, mesh):
    rows = tiny.rows(19, 16, 5)
    whole, sharded = (
        exact_logits(built(family, **options, **m), tmp_path / str(i), rows) for i, m in enumerate([{}, mesh])
    )
    assert tiny.relative_error(sharded, whole) < 1e-4


@pytest.mark.parametrize("mode", MODES)
def test_a_row_does_not_depend_on_the_others_in_its_batch(built, mode):
    row, *others = tiny.rows(9, 9, 9)
    with gb.load(built("llama", quantize=mode), threads=1) as model:
        first, second = (model.start().feed([row, other], all_positions=True)[0] for other in others)
    assert np.array_equal(first, second)


def test_int8_uses_the_integer_kernel_with_unsigned_weights(built):
    edit = Editor(built("llama", quantize="int8") / "model.onnx")
    nodes = edit.nodes("MatMulIntegerToFloat")
    assert len(nodes) == 12 and {edit.weight(node.input[1]).dtype.name for node in nodes} == {"uint8"}


@pytest.mark.slow
@pytest.mark.parametrize("from_text", [False, True])
def test_calibration_is_repeatable_and_closer_to_the_source(tmp_path, quick_calibration, from_text):
    source, oracle = tmp_path / "source", tiny.make_model("llama", **tiny.CONFIGS["llama"][1])
    # Calibration gains from channels that vary together, as a trained model's do and random ones do not.
    table = oracle.get_input_embeddings().weight.data
    table.copy_(table[:, :4] @ table[:4] + 0.1 * table)
    oracle.save_pretrained(source)
    tiny.write_word_tokenizer(source)
    (tmp_path / "text").write_text(" ".join(f"w{token}" for token in tiny.rows(2000, seed=1)[0]))
    options = {"calibration_text": tmp_path / "text"} if from_text else {"calibrate": True}
    first, second = (gb.build(source, tmp_path / name, quantize="int4", **options) for name in "ab")
    assert read_manifest(first) == read_manifest(second)
    assert {path.name for path in first.iterdir()} == {"manifest.json", *read_manifest(first).files}
    rows = tiny.rows(60, 60, 60)
    expected = np.array([tiny.logits(oracle, row) for row in rows])
    calibrated, plain = (
        np.square(gb.load(f).start().feed(rows, all_positions=True) - expected).mean()
        for f in (first, gb.build(source, tmp_path / "plain", quantize="int4"))
    )
    assert calibrated < 0.9 * plain
    assert_all_passed(gb.verify(first))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"tp": 4, "pp": 2},
        {"ulysses": 3},
        {"patch": 2},
        {"ring": 2},
        {"target": "portable"},
        {"quantize": "int4"},
        {"dtype": "fp16"},
    ],
    ids=label,
)
@pytest.mark.parametrize("family", ["qwen2", "glm", "gpt_bigcode"])
@pytest.mark.slow
def test_an_int8_cache(built, checkpoint, family, options):
    folder, rows = built(family, cache_dtype="int8", **options), tiny.rows(19, 16, 5)
    assert {cache.dtype for rank in read_manifest(folder).main.ranks for cache in rank.caches} == {"int8"}
    assert_all_passed(gb.verify(folder, threads=1))
    with gb.load(folder, threads=1) as ours, gb.load(built(family, **options), threads=1) as floats:
        assert (
            tiny.relative_error(*(np.concatenate(feed_in_steps(model, rows)) for model in (ours, floats)))
            < 0.15
        )


def test_a_wrong_scale_in_the_int8_decode_kernel_is_caught(checkpoint, tmp_path):
    with editing(gb.build(checkpoint("llama")[0], tmp_path, cache_dtype="int8") / "model.onnx") as edit:
        (node,) = [node for node in edit.nodes("GroupQueryAttention", "layers.1") if node.input[13]]
        node.input[13] = edit.constant(edit.weight(node.input[13]) * 2)
    assert gb.verify(tmp_path).divergence.layer == 1


@pytest.mark.slow
def test_the_flags_and_their_refusals(checkpoint, tmp_path):
    build = ["build", checkpoint("llama")[0], "-o", tmp_path]
    refuses(*build, "--calibrate", saying="needs --quantize int4")
    refuses(*build, "--cache-dtype", "int8", "--cache", "growing", saying="needs a static cache")
    refuses("build", "opensora", "-o", tmp_path, "--cache-dtype", "int8", saying="needs a causal model")
    succeeds(*build, "--quantize", "int4", "--calibrate", "--cache-dtype", "int8", "--max-length", 24)
    assert read_manifest(tmp_path).main.storage["lm_head.weight"] == {"int8": 12, "int4": 89}


@pytest.mark.parametrize("mode", [None, "int8", "int4"])
def test_tied_embeddings_are_stored_once(built, mode):
    graph = Editor(built("llama-tied", quantize=mode) / "model.onnx").graph
    tables = [t for t in graph.initializer if t.name.startswith(("embed_tokens.", "lm_head."))]
    assert sum(t.dims[0] for t in tables if t.name.endswith(("weight", "codes"))) == tiny.VOCAB


def test_each_rank_stores_only_its_share(built):
    def stored(**mesh):
        return [rank.weight_bytes for rank in read_manifest(built("llama", max_length=8, **mesh)).main.ranks]

    (whole,) = stored()
    for mesh in ({"tp": 2}, {"pp": 3}, {"tp": 2, "pp": 3}):
        assert whole <= sum(stored(**mesh)) < 1.06 * whole
    assert len(list(built("llama", ring=2, ulysses=2).glob("*.data"))) == 1


def test_one_important_column_does_not_spoil_its_block():
    rows = np.random.default_rng(0).standard_normal((2000, 32), np.float32)
    importance = np.ones(32, np.float32)
    importance[11] = 1e5
    rounded = quantize(rows, FORMATS["int4"], importance)
    errors = (rounded.codes - 8.0) * rounded.scales - rows
    assert (np.abs(errors).max(axis=1) < 0.3 * np.abs(rows).max(axis=1)).all()
