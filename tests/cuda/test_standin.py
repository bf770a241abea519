"""The CUDA path without a GPU: where nodes are placed, and that steps complete. The numbers mean nothing."""

import numpy as np
import pytest

import graphbuilder as gb
from graphbuilder.models.presets import PRESETS
from graphbuilder.runtime.backends.cuda import CUDABuffer
from tests.cuda.builds import MESHES, PRECISIONS
from tests.cuda.placement import misplaced
from tests.cuda.standin import count
from tests.gguf import written
from tests.support import tiny
from tests.support.encoder_decoders import sources_for
from tests.support.internals import cache_buffers
from tests.support.mods import mask_mod, score_mod
from tests.support.mpi_jobs import under_mpiexec
from tests.support.parity import label
from tests.support.reports import LAYERS

pytestmark = pytest.mark.standin
ON_THE_DEVICE = """
import os, sys, graphbuilder as gb
os.environ["GRAPHBUILDER_CUDA_AWARE_MPI"] = sys.argv[2]
from mpi4py import MPI
with gb.load(sys.argv[1], device="cuda", comm=MPI.COMM_WORLD, check_finite=False) as model:
    assert model._executor.world.takes_device_buffers == (sys.argv[2] == "1")
    state = model.start()
    for rows in ([[1, 2, 3]], [[4]], [[5]]):
        assert state.feed(rows).shape == (1, 101)
"""


def assert_placed_and_runs(folder):
    assert {path.name: found for path in folder.glob("*.onnx") if (found := misplaced(path))} == {}
    with gb.load(folder, device="cuda", check_finite=False) as model:
        spec = model._executor.manifest.signature
        if model.is_encoder:
            assert model.start().feed([[5, 6, 7], [8]]).shape == (2, 3, spec.width)
            return
        if model.is_decoder:
            state = model.start()
            for rows in ([[1, 2, 3], [4]], [[5], [6]], [[7], [8]], [[9], []], [[1, 2], [3]]):
                assert state.feed(rows).shape == (2, tiny.VOCAB)
            return
        state = model.start(context=np.ones((2, 5, spec.context_size)) if spec.context_size else None)
        for seq in (5, 1, 1, 1):
            result = state.feed(np.ones((2, seq, spec.width)), lengths=[seq, 1])
            assert (result[0] if spec.probabilities else result).shape == (2, seq, spec.width)


@pytest.mark.parametrize("options", [*PRECISIONS, {"cache": "growing"}, {"dtype": "fp32"}], ids=label)
@pytest.mark.parametrize("family", [*tiny.FAMILIES, *tiny.SPARSE])
def test_family(built, family, options):
    assert_placed_and_runs(built(family, target="cuda", **options))


@pytest.mark.parametrize("options", [*PRECISIONS[:3], {"tp": 2, "ring": 2}], ids=label)
@pytest.mark.parametrize("family", tiny.ENCODERS)
def test_encoder(built, family, options):
    assert_placed_and_runs(built(family, target="cuda", **options))


@pytest.mark.parametrize("options", [*PRECISIONS[:3], {"tp": 2, "ring": 2}], ids=label)
@pytest.mark.parametrize("family", ["flan-t5", "whisper"])
def test_encoder_decoder(built, checkpoint, family, options):
    folder, inputs = built(family, target="cuda", **options), sources_for(checkpoint(family)[1])[1]
    assert {path: found for path in folder.rglob("*.onnx") if (found := misplaced(path))} == {}
    # The stand-in computes nothing, so the encoder's states are of no use to the decoder.
    with gb.load(folder, device="cuda", check_finite=False) as model:
        assert len(model.encode(inputs)) == 3
        state = model.start(context=np.ones((2, 5, checkpoint(family)[1].config.d_model)))
        for rows in ([[1, 2], [3]], [[4], [5]], [[6], [7]]):
            assert state.feed(rows).shape == (2, tiny.VOCAB)


@pytest.mark.parametrize("name", ["idefics3", "gemma3", "qwen3_5", "dinov2", "siglip"])
def test_a_model_that_reads_pictures(built, name):
    paths = list(built(name, target="cuda").rglob("*.onnx"))
    assert paths and {path: found for path in paths if (found := misplaced(path))} == {}


@pytest.mark.parametrize("experts", [False, True])
def test_a_gguf_file(tmp_path, experts):
    written.write(path := tmp_path / "model.gguf", written.MIXED, experts=experts)
    assert_placed_and_runs(gb.build(path, tmp_path / "out", target="cuda"))


@pytest.mark.parametrize("mesh", [{}, {"ring": 2, "ulysses": 2, "tp": 2}], ids=label)
@pytest.mark.parametrize("family", ["gpt_oss", "deepseek_v3", "olmo2"])
def test_with_mods(built, family, mesh):
    assert_placed_and_runs(built(family, target="cuda", score_mod=score_mod, mask_mod=mask_mod, **mesh))


@pytest.mark.parametrize("options", PRECISIONS[:3], ids=label)
@pytest.mark.parametrize("preset", PRESETS)
def test_preset(tmp_path, preset, options):
    assert_placed_and_runs(gb.build(preset, tmp_path, target="cuda", **options))


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@pytest.mark.parametrize("layer", LAYERS)
def test_layer(tmp_path, layer, dtype):
    spec = gb.AttentionSpec(**{"hidden_size": 48, "heads": 4, **LAYERS[layer]})
    assert_placed_and_runs(gb.build(spec, tmp_path, target="cuda", dtype=dtype))


@pytest.mark.parametrize("options", PRECISIONS[:3], ids=label)
@pytest.mark.parametrize("mesh", MESHES, ids=label)
def test_mesh(built, tmp_path, mesh, options):
    for family in ("qwen2", "gpt_bigcode"):
        assert_placed_and_runs(built(family, target="cuda", **mesh, **options))
    for name in ("bidirectional", "plain cross") if "pp" not in mesh else ():
        spec = gb.AttentionSpec(**{"hidden_size": 48, "heads": 4, **LAYERS[name], "mask": None})
        assert_placed_and_runs(gb.build(spec, tmp_path / name, target="cuda", **mesh, **options))


@pytest.mark.parametrize("options", PRECISIONS, ids=label)
def test_decode_is_captured_and_replayed_across_growths_of_the_cache(built, options):
    with gb.load(built("llama", target="cuda", **options), device="cuda", check_finite=False) as model:
        before, state = count("launches"), model.start()
        state.feed([[1, 2, 3]])
        assert count("launches") == before
        for _ in range(200):
            state.feed([[1]])
        assert count("launches") - before >= 195
        assert {buffer.device.name for buffer in cache_buffers(state).values()} == {"cuda"}
        with pytest.raises(gb.Error, match="cache is full"):
            state.feed([[1] * 54])


def test_greedy_generation_fetches_only_the_token(built, monkeypatch):
    fetched, read = [], CUDABuffer.read
    monkeypatch.setattr(CUDABuffer, "read", lambda self: fetched.append(self.shape) or read(self))
    with gb.load(built("llama", target="cuda"), device="cuda", check_finite=False) as model:
        assert len(model.generate_tokens([[1, 2]], max_new_tokens=5)[0]) == 5
    assert fetched == [(1, 1, 1)] * 5


@pytest.mark.parametrize("cuda_aware", ["0", "1"])
def test_mpi_through_the_host_and_with_device_buffers(built, cuda_aware):
    done = under_mpiexec(4, ON_THE_DEVICE, built("llama", target="cuda", ring=2, ulysses=2), cuda_aware)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("reduce", ["sum", "mean"])
def test_no_sum_or_mean_needs_cudnn(tmp_path, reduce, dtype):
    def forward(weights, x):
        x = gb.ops.cast(x, dtype)
        return {f"y{axis}": getattr(x, reduce)(axis, keepdims=True).float() for axis in range(4)}

    function = gb.Function(forward, {"x": ("float32", [2, "n", 4, 5])}, {})
    with gb.load(gb.build(function, tmp_path, target="cuda"), device="cuda", check_finite=False) as model:
        assert model.run({"x": np.ones((2, 3, 4, 5))})["y1"].shape == (2, 1, 4, 5)


def test_no_silent_fallback(built):
    assert misplaced(built("llama") / "model.onnx")["GroupQueryAttention"] == 3
    with pytest.raises(gb.Error, match=r"3 GroupQueryAttention.*--target cuda"):
        gb.load(built("llama"), device="cuda")
    with pytest.raises(gb.Error, match="there is no cuda:1"):
        gb.load(built("llama", target="cuda"), device="cuda:1")


def test_verify_does_not_pass_a_card_that_computes_nothing(built):
    assert gb.verify(built("llama", target="cuda"), device="cuda")["prefill"].status == "failed"
