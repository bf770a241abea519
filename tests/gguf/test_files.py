"""GGUF files of every type of block, whole, split and damaged."""

import shutil
import struct

import numpy as np
import pytest

import graphbuilder as gb
from graphbuilder.folder.protos import read_model
from graphbuilder.folder.reading import read_manifest
from graphbuilder.kernels.swap import preview_swap
from graphbuilder.verification.metrics import products
from tests.gguf.converted import RECORDED, ROW, tolerance_beside_llama_cpp
from tests.gguf.written import KEPT, MIXED, write
from tests.support import tiny
from tests.support.commands import in_process, refuses
from tests.support.parity import label
from tests.support.reports import assert_all_passed
from tests.tools.test_plan import assert_agrees, plan


def logits_of(folder, kernels="stock"):
    with gb.load(folder, threads=1, kernels=kernels) as model:
        return model.start().feed([ROW], all_positions=True)[0]


@pytest.mark.parametrize("name", ["llama3", "gemma3_text", "qwen3_5_moe_text"])
def test_files_of_llama_cpps_converter_give_its_logits(tmp_path, name):
    ours = logits_of(gb.build(RECORDED / f"{name}.gguf", tmp_path / "out", tp=2), "native")
    theirs = np.load(RECORDED / "logits.npz")[name]
    assert tiny.relative_error(ours, theirs) < tolerance_beside_llama_cpp(tmp_path / "out")


@pytest.mark.parametrize("experts", [False, True], ids=["dense", "experts"])
@pytest.mark.parametrize("kind", KEPT)
def test_codes_are_kept(tmp_path, kind, experts):
    """A portable graph shows the weights as they are stored. Any other rounds its activations too."""
    expected = tiny.logits(write(path := tmp_path / "model.gguf", [kind], experts=experts), ROW)
    error = tiny.relative_error(logits_of(gb.build(path, tmp_path / "exact", target="portable")), expected)
    # Where there are minimums, they and the scales are rounded to fp16's digits, which the layers magnify.
    assert error < (1e-4 if kind.endswith("_0") else 1e-2)
    folder = gb.build(path, tmp_path / "out")
    for kernels in ("stock", "native"):
        # A token whose experts nearly tie may go to another.
        errors = abs(logits_of(folder, kernels) - expected).max(axis=1) / abs(expected).max()
        assert np.median(errors) < 0.03, kernels
    (storage,) = {name for each in read_manifest(folder).main.storage.values() for name in each}
    assert storage.startswith("int4" if kind[1] == "4" else "int8-")
    swapped = preview_swap(read_model(folder / "model.onnx"), folder).model.graph
    assert not {"MatMulNBits", "QMoE", "Scan", "Loop"} & {node.op_type for node in swapped.all_nodes()}


@pytest.mark.parametrize("kind", ["Q6_K", "IQ4_NL"])
def test_other_types_get_8_bits(tmp_path, kind, caplog):
    expected = tiny.logits(write(path := tmp_path / "model.gguf", [kind]), ROW)
    folder = gb.build(path, tmp_path / "out")
    assert {name[:4] for each in read_manifest(folder).main.storage.values() for name in each} == {"int8"}
    assert tiny.relative_error(logits_of(folder), expected) < 0.05 and f"15 in {kind}" in caplog.text


@pytest.mark.parametrize(
    ("experts", "options"),
    [
        (False, {"tp": 2}),
        *(
            pytest.param(experts, options, id=f"{experts}-{label(options)}", marks=pytest.mark.full)
            for experts in (False, True)
            for options in (
                {},
                {"tp": 3, "pp": 2},
                {"ring": 2, "ulysses": 2},
                {"patch": 2},
                {"target": "portable"},
                {"dtype": "fp16"},
                {"quantize": "int4"},
                {"runtime": "onnxruntime-1.22"},
            )
        ),
    ],
)
@pytest.mark.slow
def test_plan_verify_and_pack(tmp_path, experts, options):
    write(path := tmp_path / "model.gguf", MIXED, experts=experts)
    assert_agrees(plan(path, **options), folder := gb.build(path, tmp_path / "out", **options))
    assert_all_passed(gb.verify(folder))
    if not {"target", "dtype"} & options.keys():
        assert gb.verify(gb.pack(folder, tmp_path / "packed"), trust_library=True).ok


def test_a_loop_over_experts_is_checked_as_one_product(tmp_path):
    write(path := tmp_path / "model.gguf", ["Q4_K"], experts=True)
    graph = gb.build(path, tmp_path / "out") / "model.onnx"
    assert any("Scan" in name for _, name in products._products(read_model(graph), graph.parent))
    assert 0 < products.worst_product(graph)[0] < products.TOLERANCE


def test_verify_takes_the_file_as_its_source(tmp_path):
    for name, kinds in (("model", ["Q4_K"]), ("other", ["Q4_0"])):
        write(tmp_path / f"{name}.gguf", kinds)
    folder = gb.build(tmp_path / "model.gguf", tmp_path / "out")
    # As Ollama names it.
    moved = shutil.move(tmp_path / "model.gguf", tmp_path / "sha256-0123")
    assert gb.verify(folder, source=moved, transformers=True)["transformers"].status == "passed"
    assert gb.verify(folder, source=tmp_path / "other.gguf")["weights"].status == "failed"


def test_a_split_file_opens_by_any_part(tmp_path):
    write(tmp_path / "whole.gguf", MIXED)
    write(tmp_path / "model.gguf", MIXED, split_max_tensors=8)
    first, second, third = sorted(tmp_path.glob("model-*"))
    ours, whole = (
        logits_of(gb.build(path, path.with_suffix(""))) for path in (second, tmp_path / "whole.gguf")
    )
    assert np.array_equal(ours, whole)
    refuses("build", tmp_path, "-o", tmp_path / "out", saying="name one of them: model-00001")
    refuses("plan", shutil.copy(first, tmp_path / "renamed.gguf"), saying="one of 3 parts")
    third.unlink()
    refuses("plan", first, saying=f"cannot read {third}")


def test_what_other_writers_add_is_left_out_with_a_note(tmp_path, caplog):
    more = dict.fromkeys(("v.blk.0.attn_q.weight", "mtp.fc.weight"), np.ones(4, np.float32))
    keys = {"llama.attention.head_count_kv": [2, 2], "llama.new_idea": 1, "llama.vision.block_count": 1}
    expected = tiny.logits(write(path := tmp_path / "model.gguf", ["Q8_0"], metadata=keys, more=more), ROW)
    assert (
        tiny.relative_error(logits_of(gb.build(path, tmp_path / "out", target="portable")), expected) < 1e-4
    )
    assert all(part in caplog.text for part in ("read images", "predict further", "ignored: new_idea\n"))


TOKENS = {"tokenizer.ggml.tokens": ["a", "b"], "tokenizer.ggml.model": "gpt2"}


@pytest.mark.parametrize(
    ("changes", "saying"),
    [
        ({"metadata": {"general.architecture": "rwkv7"}}, "the architecture 'rwkv7' is not one of bloom"),
        ({"metadata": {"general.type": "adapter"}}, "of the type 'adapter'"),
        ({"metadata": TOKENS | {"tokenizer.ggml.pre": "novel"}}, "the pre-tokenizer 'novel' is not one of"),
        ({"metadata": TOKENS}, "the pre-tokenizer 'default'"),
        ({"metadata": TOKENS | {"tokenizer.ggml.model": "rwkv"}}, "the tokenizer 'rwkv'"),
        ({"metadata": {"llama.attention.head_count_kv": [2, 4]}}, "differs from layer to layer"),
        ({"metadata": {"llama.attention.causal": False}}, "attention.causal = False is not supported"),
        ({"metadata": {"llama.block_count": 1 << 30}}, "past the limit of 1024"),
        ({"metadata": {"llama.attention.head_count": 2}}, "has shape"),
        ({"metadata": {"llama.attention.head_count": 1 << 30}}, "model.gguf"),
        ({"more": {"blk.0.new.weight": np.ones(4, np.float32)}}, "does not use these weights: blk.0.new"),
        ({"more": {"counts": np.ones(4, np.int32)}}, "in the type I32"),
    ],
)
def test_what_we_lack_is_refused_by_name(tmp_path, changes, saying):
    write(path := tmp_path / "model.gguf", ["Q4_0"], **changes)
    refuses("build", path, "-o", tmp_path / "out", saying=saying)


def test_a_damaged_file_gets_a_clear_error(tmp_path):
    write(path := tmp_path / "model.gguf", ["Q4_0"], metadata={"general.tags": ["a"], "general.sizes": [1]})
    whole, huge = path.read_bytes(), struct.pack("<Q", 1 << 60)
    # The counts of tensors, keys and a name's letters, and of two lists.
    places = [8, 16, 24, *(whole.index(key) + len(key) + 8 for key in (b"general.tags", b"general.sizes"))]
    damaged = [whole[:size] for size in (6, 20, 300, 1500, len(whole) - 100)]
    for content in (*damaged, *(whole[:place] + huge + whole[place + 8 :] for place in places)):
        path.write_bytes(content)
        refuses("plan", path, saying="is cut short or damaged")
    path.write_text("version https://git-lfs.github.com/spec/v1\n")
    refuses("plan", path, saying="is not a GGUF file")


@pytest.mark.slow
def test_no_changed_byte_of_a_header_gives_a_traceback(tmp_path):
    whole, random = (RECORDED / "qwen3_5_moe_text.gguf").read_bytes(), np.random.default_rng(0)
    statuses = set()
    for place in random.choice(whole.index(b"blk.1.") + 1000, 60, replace=False):
        (path := tmp_path / "model.gguf").write_bytes(whole[:place] + random.bytes(1) + whole[place + 1 :])
        done = in_process("plan", path)
        assert "GRAPHBUILDER_DEBUG" not in done.stderr, (place, done.stderr)
        statuses.add(done.returncode)
    assert statuses == {0, 2}
