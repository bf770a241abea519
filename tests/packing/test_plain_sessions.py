"""A packed folder gives its build's results in a host that has only onnxruntime."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest

import graphbuilder as gb
from graphbuilder.core.target import KERNELS
from graphbuilder.folder.protos import all_nodes
from graphbuilder.kernels.library import host_instruction_sets
from tests.packing.hosts import ROWS, decoder_steps, expected_logits, in_host, logits_of, start_host, task
from tests.support import exports, mods, tiny
from tests.support.commands import in_process, refuses

pytestmark = pytest.mark.slow
LIGHT = ["llama", "gemma3_text", "mixtral", "deepseek_v3", "qwen3_5_text", "qwen4_text"]


def our_nodes(path):
    return [x for x in all_nodes(onnx.load(path, load_external_data=False).graph.node) if x.domain == KERNELS]


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(name, marks=[] if name in LIGHT else [pytest.mark.full])
        for name in [*tiny.FAMILIES, *tiny.SPARSE]
    ],
)
def test_each_family(built, packed, checkpoint, tmp_path, family):
    ((results,),) = in_host(tmp_path, [task(packed(built(family)), decoder_steps())])
    assert tiny.relative_error(logits_of(results), expected_logits(checkpoint(family)[1])) < 1e-4


@pytest.mark.parametrize("quantize", ["int4", "int8"])
def test_a_moved_folder_on_each_instruction_set_and_any_threads(built, packed, tmp_path, quantize):
    build = built("llama", quantize=quantize)
    moved = shutil.copytree(packed(build), tmp_path / "moved")
    with gb.load(build, kernels="native") as model:
        expected = np.array(model.start().feed(ROWS.tolist(), all_positions=True))
    for isa in host_instruction_sets():
        by_threads = []
        for threads in ("1", "3"):
            env = os.environ | {"GRAPHBUILDER_ISA": isa.name, "HOST_THREADS": threads}
            by_threads.append(logits_of(in_host(tmp_path, [task(moved, decoder_steps())], env=env)[0][0]))
        assert np.array_equal(*by_threads)
        # One activation that rounds the other way moves its own token and the later ones.
        assert np.median(np.abs(by_threads[0] - expected).max(-1)) < 0.02 * np.abs(expected).max()
    done = start_host(tmp_path, [task(moved, decoder_steps())], env=os.environ | {"GRAPHBUILDER_ISA": "sse"})
    assert "GRAPHBUILDER_ISA names no instruction set" in done.stderr


def same_document(head, query, key, document):
    return document[query] == document[key]


def test_mods_with_token_inputs_are_compiled_in(built, packed, tmp_path):
    build = built(
        "llama", score_mod=mods.score_mod, mask_mod=same_document, token_inputs={"document": "int64"}
    )
    documents = np.tile(np.arange(13) // 5, (2, 1))
    assert any(
        a.name == "mod" and a.i > 2 for x in our_nodes(packed(build) / "model.onnx") for a in x.attribute
    )
    ((results,),) = in_host(tmp_path, [task(packed(build), decoder_steps(document=documents))])
    with gb.load(build, kernels="stock") as model:
        expected = model.start().feed(ROWS.tolist(), all_positions=True, document=documents.tolist())
    assert tiny.relative_error(logits_of(results), np.array(expected)) < 1e-4


@pytest.mark.full
def test_an_encoder_both_halves_of_whisper_and_a_diffusion_file(built, packed, tmp_path):
    unet = exports.sdxl()
    file, spectrogram = unet.save(tmp_path / "unet.onnx"), np.random.default_rng(0).random((2, 10, 60), "f4")
    text = {"input_ids": ROWS, "attention_mask": np.ones_like(ROWS), "token_type_ids": ROWS % 2}
    lone = [
        (built("bert"), "model.onnx", text),
        (built("whisper"), "encoder/model.onnx", {"input_features": spectrogram}),
        (file, "model.onnx", unet.inputs()),
    ]
    expected = [exports.in_plain_session(file if at == file else at / name, x) for at, name, x in lone]
    (states,) = expected[1].values()
    tasks = [task(packed(source), [inputs], name) for source, name, inputs in lone]
    steps = decoder_steps(context=states, context_lengths=np.full(2, states.shape[1]))[:1]
    *results, decoded = in_host(tmp_path, [*tasks, (*task(packed(built("whisper")), steps), 30)])[0]
    for (actual,), wanted in zip(results, expected, strict=True):
        assert all(tiny.relative_error(actual[name], wanted[name]) < 1e-4 for name in wanted)
    with gb.load(built("whisper"), kernels="stock") as model:
        whole = model.run(
            {"input_features": spectrogram, "decoder_input_ids": ROWS[:, :9]}, all_positions=True
        )
    assert tiny.relative_error(logits_of(decoded), whole["logits"]) < 1e-4
    assert gb.verify(packed(file), trust_library=True).ok


def test_the_library_needs_only_an_old_glibc(built, packed):
    symbols = subprocess.check_output(
        ["objdump", "-T", packed(built("llama")) / "libgraphbuilder.so"], text=True
    )
    versions = {
        tuple(map(int, word.strip("()")[6:].split("."))) for word in symbols.split() if "GLIBC_" in word
    }
    assert max(versions) < (2, 28)


def test_a_graph_refuses_another_folders_library(built, packed, tmp_path):
    _, graph, steps = task(packed(built("llama")), decoder_steps())
    done = start_host(tmp_path, [(str(packed(built("mixtral")) / "libgraphbuilder.so"), graph, steps)])
    assert done.returncode == 1 and "not packed with this library" in done.stderr


def test_no_command_loads_a_folders_library_unasked(talker, packed, tmp_path):
    folder = shutil.copytree(packed(talker("llama")), tmp_path / "packed")
    source = f'#include <stdio.h>\n__attribute__((constructor)) void f() {{ fopen("{tmp_path}/ran", "w"); }}'
    compile_it = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", folder / "libgraphbuilder.so"]
    subprocess.run(compile_it, input=source, text=True, check=True)
    refuses("verify", folder, saying="--trust-library")
    refuses("verify", talker("llama"), "--against", folder, saying="--trust-library")
    refuses("run", folder, "--prompt", "w1", saying="--trust-library")
    refuses("bench", folder, saying="--trust-library")
    refuses("pack", folder, "-o", tmp_path / "again", saying="packed already")
    refuses("verify", folder, "--trust-library", status=1, saying="libgraphbuilder.so")
    with pytest.raises(gb.Error, match="packed already"):
        gb.open_session(folder / "model.onnx")
    assert json.loads(in_process("inspect", folder, "--json").stdout)["ranks"][0]["native_ops"]
    assert not (tmp_path / "ran").exists()


def test_a_pack_that_computes_wrongly_leaves_the_old_folder(built, packed, tmp_path, monkeypatch):
    build = built("llama", quantize="int4")
    folder = shutil.copytree(packed(build), tmp_path / "packed")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    fill = gb.kernels.packing._fill
    monkeypatch.setattr(gb.kernels.packing, "_fill", lambda field, rows: fill(field, rows[:, ::-1]))
    with pytest.raises(gb.Error, match="was not kept"):
        gb.pack(build, folder, force=True)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_refusals(built, tmp_path):
    refuses("pack", built("llama", target="cuda"), "-o", tmp_path / "out", saying="--target cpu")
    refuses("pack", built("llama"), "-o", tmp_path / "out", "--platform", "amiga", saying="linux-aarch64")
    refuses("pack", built("llama"), "-o", built("llama"), "--force", saying="replace its source")
    assert not (tmp_path / "out").exists()


def test_genai_finds_the_library_from_any_working_folder(built, packed, checkpoint, tmp_path):
    script = (
        "import sys, onnxruntime_genai as og; model = og.Model(sys.argv[1]);"
        "generator = og.Generator(model, og.GeneratorParams(model)); generator.append_tokens([5, 9, 7]);"
        "print(generator.get_output('logits')[0].tolist())"
    )
    folder = packed(built("llama", runtime="genai"))
    logits = json.loads(subprocess.check_output([sys.executable, "-c", script, folder], cwd=tmp_path))
    assert tiny.relative_error(np.array(logits), tiny.logits(checkpoint("llama")[1], [5, 9, 7])) < 1e-4
