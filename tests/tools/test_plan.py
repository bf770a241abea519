"""`plan` knows from config.json alone what `inspect` finds in the real build."""

import json
import shlex
import shutil

import pytest
from typer.testing import CliRunner

import graphbuilder as gb
from graphbuilder.tools.commands.app import app
from graphbuilder.tools.commands.inspection import inspect
from tests.support import tiny
from tests.support.checkpoints import edit
from tests.support.commands import in_process, refuses, succeeds
from tests.support.internals import cache_buffers
from tests.support.parity import label, suited

BUILDS = [
    {"quantize": "int4", "tp": 3, "pp": 2},
    {"ring": 2, "ulysses": 2, "target": "portable", "quantize": "int8"},
    {"patch": 2, "target": "cuda"},
]
COMPARED = (
    "weight_bytes",
    "cache_bytes_per_token",
    "prefill_bytes_sent_per_token",
    "decode_bytes_sent_per_token",
)
LLAMA_70B = {"model_type": "llama", "vocab_size": 128256, "hidden_size": 8192, "intermediate_size": 28672}
LLAMA_70B |= {
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}


def plan(source, **flags):
    words = [word for name, value in flags.items() for word in (f"--{name.replace('_', '-')}", str(value))]
    return json.loads(
        CliRunner().invoke(app, ["plan", str(source), "--json", *words], catch_exceptions=False).stdout
    )


def assert_agrees(planned, folder):
    assert [[rank[key] for key in COMPARED] for rank in planned["ranks"]] == [
        [rank[key] for key in COMPARED] for rank in inspect(folder)["ranks"]
    ]


@pytest.mark.slow
@pytest.mark.parametrize("options", BUILDS, ids=label)
@pytest.mark.parametrize("family", [*tiny.FAMILIES, *tiny.ENCODERS])
@pytest.mark.full
def test_every_family_and_scheme(checkpoint, built, tmp_path, family, options):
    shutil.copy(checkpoint(family)[0] / "config.json", tmp_path)
    options = suited(family, options)
    assert_agrees(plan(tmp_path, **options), built(family, **options))


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen2", {"pp": "0,1,1,1,0"}),
        ("deepseek_v3", {"cache_dtype": "int8"}),
        ("glm_moe_dsa", {"pp": "1,3", "ring": 2}),
        ("minimax_m3_vl_text", {"tp": 2}),
        ("llama", {"cache": "growing", "tp": 2}),
    ],
    ids=str,
)
@pytest.mark.slow
def test_other_flags(checkpoint, built, family, options):
    assert_agrees(plan(checkpoint(family)[0], **options), built(family, **options))


def test_a_preset(tmp_path):
    assert_agrees(plan("sdxl-cross", tp=2), gb.build("sdxl-cross", tmp_path, tp=2))


def test_tables_are_not_weights_and_the_context_bounds_the_cache(checkpoint):
    folder, oracle = checkpoint("gemma3_text")
    (rank,) = plan(folder, batch=3, context=200)["ranks"]
    assert rank["weight_bytes"] == 4 * oracle.num_parameters()
    assert rank["cache_bytes"] == 3 * (200 + 200) * 2 * 2 * 16 * 4


@pytest.mark.parametrize(
    ("family", "mesh"), [("mistral", {}), ("gemma3_text", {}), ("mistral", {"ring": 2})], ids=str
)
def test_a_windows_cache_is_counted_as_the_runtime_allocates_it(checkpoint, built, family, mesh):
    options, most = {"max_length": 4096, **mesh}, 0
    planned = plan(checkpoint(family)[0], context=2048, **options)["ranks"][0]["cache_bytes"]
    with gb.load(built(family, **options), threads=1) as model:
        state = model.start()
        for _ in range(4):
            state.feed([[1] * 512])
            buffers = cache_buffers(state)
            most = max(
                most, sum(buffer.nbytes for name, buffer in buffers.items() if name.startswith("past"))
            )
    assert planned == pytest.approx(most, rel=0.1)


@pytest.mark.parametrize(
    ("family", "flags", "config"),
    [
        ("bert", "--runtime genai", {}),
        ("bert", "--cache-dtype int8", {}),
        ("bert", "--quantize int4 --calibrate", {}),
        ("llama", "--calibration-text config.json", {}),
        ("deepseek_v3", "--runtime genai", {}),
        ("deepseek_v3", "--runtime transformers.js", {}),
        ("mixtral-gelu", "--target cuda", {}),
        ("llama", "--tp 7", {}),
        ("llama", "", {"quantization_config": {"quant_method": "gptq", "rotation": "hadamard"}}),
    ],
    ids=str,
)
def test_it_refuses_what_build_refuses(checkpoint, tmp_path, family, flags, config):
    source = shutil.copytree(checkpoint(family)[0], tmp_path / "source")
    edit(source / "config.json", **config)
    building = in_process("build", source, "-o", tmp_path / "out", *flags.split(), cwd=source)
    assert building.returncode == 2
    refuses("plan", source, *flags.split(), saying=building.stderr, cwd=source)
    if "--tp" not in flags:
        refuses(
            "plan",
            source,
            *flags.split(),
            "--devices",
            1,
            "--device-memory",
            9,
            saying=building.stderr,
            cwd=source,
        )


@pytest.mark.slow
@pytest.mark.full
def test_the_meshes_that_fit(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_70B))
    work = {"target": "cuda", "batch": 16}
    meshes = plan(tmp_path, devices=4, device_memory=80, **work)["meshes"]
    assert [each["mesh"] for each in meshes] == [{"tp": 4}, {"tp": 2, "pp": 2}, {"pp": 4}]
    assert shlex.split(meshes[1]["command"])[5:] == ["--target", "cuda", "--tp", "2", "--pp", "2"]
    for each in plan(tmp_path, devices=6, device_memory=500, **work)["meshes"]:
        ranks = plan(tmp_path, **work, **each["mesh"])["ranks"]
        fullest = max(rank["weight_bytes"] + rank["cache_bytes"] for rank in ranks)
        assert each["weight_bytes"] + each["cache_bytes"] == pytest.approx(fullest, rel=0.01)
    assert "No mesh fits" in succeeds("plan", tmp_path, "--devices", 2, "--device-memory", 24)
    refuses("plan", tmp_path, "--context", 9000, saying="past the model's 8192")
