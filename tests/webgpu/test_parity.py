"""Every family, mesh, precision and layer on the WebGPU provider. CI leaves the slow ones out."""

import pytest

import graphbuilder as gb
from graphbuilder.models.presets import PRESETS
from tests.cuda.builds import MESHES
from tests.gguf import written
from tests.support import tiny
from tests.support.encoder_decoders import assert_both_halves_match
from tests.support.mods import mask_mod, score_mod
from tests.support.parity import label, matrix
from tests.support.prequantized import FORMATS, write
from tests.support.reports import LAYERS
from tests.webgpu.parity import FOR_TRANSFORMERS_JS, assert_matches, assert_verifies, on_webgpu

pytestmark = pytest.mark.webgpu
FAMILIES_ON_MESHES = ("qwen2", "gpt_bigcode", "gemma2", "deepseek_v3", "gpt_oss", "llama")
PRECISIONS = [
    {"dtype": "fp16"},
    {"quantize": "int4"},
    {"quantize": "int4", "dtype": "fp16"},
    {"quantize": "int8"},
]


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_family(built, checkpoint, family):
    assert_matches(built(family, target="webgpu"), checkpoint(family)[1])


@pytest.mark.slow
@pytest.mark.parametrize("family", FOR_TRANSFORMERS_JS)
def test_family_for_transformers_js(built, checkpoint, family):
    assert_matches(built(family, runtime="transformers.js"), checkpoint(family)[1])


@pytest.mark.parametrize(("family", "mesh"), matrix(FAMILIES_ON_MESHES, MESHES, quick=1))
def test_mesh(built, checkpoint, family, mesh):
    assert_matches(built(family, target="webgpu", **mesh), checkpoint(family)[1])


@pytest.mark.parametrize(("family", "options"), matrix(tiny.ENCODERS, [{}, {"tp": 2, "ring": 2}], quick=1))
def test_encoder(built, checkpoint, family, options):
    rows = tiny.rows(64, 1, 13)
    with on_webgpu(built(family, target="webgpu", **options)) as model:
        states = model.start().feed(rows)
    for row, own in zip(rows, states, strict=True):
        assert (
            tiny.relative_error(own[: len(row)], tiny.encoded(checkpoint(family)[1], input_ids=[row])[0][0])
            < 1e-4
        )


@pytest.mark.parametrize(("family", "options"), matrix(tiny.ENCODER_DECODERS, [{}, {"tp": 2}], quick=1))
def test_encoder_decoder(built, checkpoint, family, options):
    with on_webgpu(built(family, target="webgpu", **options)) as model:
        assert_both_halves_match(model, checkpoint(family)[1])


@pytest.mark.parametrize(
    ("family", "options"), matrix(["llama", "gemma2", "mixtral", "bert"], PRECISIONS, quick=1)
)
def test_precision_verifies(built, family, options):
    assert_verifies(built(family, target="webgpu", **options))


@pytest.mark.slow
@pytest.mark.parametrize("family", [*tiny.FAMILIES, *tiny.ENCODERS, *tiny.ENCODER_DECODERS])
def test_every_family_verifies_in_int4_with_fp16(built, family):
    assert_verifies(built(family, target="webgpu", quantize="int4", dtype="fp16"))


@pytest.mark.parametrize("mesh", [{}, pytest.param({"ring": 2, "tp": 2}, marks=pytest.mark.slow)], ids=label)
def test_mods_verify(built, mesh):
    folder = built("olmo2", target="webgpu", score_mod=score_mod, mask_mod=mask_mod, **mesh)
    assert_verifies(folder)


@pytest.mark.slow
@pytest.mark.parametrize("name", LAYERS)
def test_layer_verifies(tmp_path, name):
    spec = gb.AttentionSpec(**{"hidden_size": 48, "heads": 4, **LAYERS[name]})
    assert_verifies(gb.build(spec, tmp_path, target="webgpu"))


@pytest.mark.slow
@pytest.mark.parametrize("preset", PRESETS)
def test_preset_verifies(tmp_path, preset):
    assert_verifies(gb.build(preset, tmp_path, target="webgpu"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{"cache": "growing"}, {"max_length": 200_000}, {"max_length": 200_000, "dtype": "fp16"}],
    ids=label,
)
def test_other_caches_verify(built, options):
    assert_verifies(built("qwen2", target="webgpu", **options))


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMATS)
def test_a_quantized_checkpoint_verifies(tmp_path, name):
    write(tmp_path / "source", FORMATS[name][0])
    assert_verifies(gb.build(tmp_path / "source", tmp_path / "out", target="webgpu"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("heads", "kv_heads", "size"), [(2, 2, 8), (9, 3, 64), (16, 1, 80), (4, 2, 128), (2, 1, 256)]
)
def test_real_head_sizes(tmp_path, heads, kv_heads, size):
    sizes = {
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": size,
        "hidden_size": 144,
    }
    oracle = tiny.make_model(
        "llama", vocab_size=tiny.VOCAB, num_hidden_layers=1, intermediate_size=32, **sizes
    )
    oracle.save_pretrained(tmp_path / "source")
    script = [(3, 130, 64), *[(1, 1, 1)] * 4, (70, 0, 33), (1, 1, 1)]
    assert_matches(gb.build(tmp_path / "source", tmp_path / "out", target="webgpu"), oracle, [script])


@pytest.mark.parametrize("experts", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.full
def test_a_gguf_file_verifies(tmp_path, experts):
    written.write(path := tmp_path / "model.gguf", written.MIXED, experts=experts)
    assert_verifies(gb.build(path, tmp_path / "out", target="webgpu"))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["idefics3", "gemma3", "qwen3_5", "dinov2", "siglip"])
def test_a_model_that_reads_pictures_verifies(built, name):
    report = gb.verify(built(name, target="webgpu"), device="webgpu")
    assert {check.status for check in report.checks} == {"passed"}
