"""What a model takes from a GPU, counted by the stand-in libraries: kernels, memory and captured graphs."""

import os
import subprocess
import sys

import numpy as np
import pytest

import graphbuilder as gb
from graphbuilder.runtime.backends.cuda import CUDABuffer
from tests.cuda.standin import count
from tests.support import tiny
from tests.support.internals import cache_buffers
from tests.support.parity import label

pytestmark = pytest.mark.standin
FEEDING = """
import sys, graphbuilder as gb
state = gb.load(sys.argv[1], device="cuda", check_finite=False).start()
for rows in eval(sys.argv[2]):
    state.feed(rows)
"""


def on_gpu(folder):
    return gb.load(folder, device="cuda", check_finite=False)


def feed_in_a_process(folder, feeds, **variables):
    words = [sys.executable, "-c", FEEDING, folder, repr(feeds)]
    return subprocess.run(words, env=os.environ | variables, capture_output=True, text=True)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Heads of 128, as XQA needs, and rotary tables that outweigh the rest."""
    folder = tmp_path_factory.mktemp("wide")
    sizes = {"hidden_size": 512, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 128}
    sizes |= {"intermediate_size": 512}
    tiny.make_model("llama", **sizes, num_hidden_layers=8, max_position_embeddings=32000).save_pretrained(
        folder
    )
    return folder


@pytest.mark.parametrize("feeds", [[[[1, 2]], [[3]]], [[[1, 2], [3]], [[4], []]]], ids=["one row", "a batch"])
def test_decode_is_given_to_xqa(wide, tmp_path, feeds):
    # The stand-in cannot run XQA, so only the choice is seen.
    switches = {"ORT_ENABLE_XQA": "1", "ORT_ENABLE_ATTENTION_KERNEL_DEBUG_INFO": "1"}
    assert (
        "Kernel=XQA" in feed_in_a_process(gb.build(wide, tmp_path, target="cuda"), feeds, **switches).stdout
    )


@pytest.mark.parametrize("mesh", [{}, {"tp": 2}])
def test_nothing_is_printed(built, mesh):
    done = feed_in_a_process(
        built("llama", target="cuda", **mesh), [[[1, 2]], [[3]], [[4]]], STANDIN_SECOND_GPU="1"
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


@pytest.mark.parametrize("mesh", [{}, {"tp": 2}, {"ring": 2}, {"tp": 2, "quantize": "int4"}], ids=label)
def test_the_card_holds_little_more_than_the_files(wide, tmp_path, mesh):
    folder = gb.build(wide, tmp_path, target="cuda", **mesh)
    files = sum(path.stat().st_size for path in folder.glob("*.data"))
    bytes_before, handles_before = count("bytes"), count("handles")
    with on_gpu(folder) as model:
        state = model.start()
        for rows in ([[1, 2]], [[3]], [[4]]):
            state.feed(rows)
        assert 0.9 * files < count("bytes") - bytes_before < files + 16e6
        # A session has one for the thread that loads it and one for its rank's.
        handles = count("handles") - handles_before
        # Layers share sessions, except those whose quantized weights the kernel repacks: two a layer.
        sessions = 10 + 2 * 8 * ("quantize" in mesh)
        assert 0 < handles <= 2 * sessions * len(model._executor.programs)


def test_generations_reuse_their_captured_graphs(built):
    with on_gpu(built("llama", target="cuda")) as model:
        graphs, launches = count("graphs"), count("launches")
        for length in range(1, 51):
            model.generate_tokens([[1] * length] * (1 + length % 2), max_new_tokens=5, stop_tokens=[])
        assert count("graphs") - graphs == 2
        assert count("launches") - launches >= 50 * 3
    assert count("graphs") == graphs


def test_states_that_live_together_have_their_own_graphs_up_to_a_limit(built, monkeypatch):
    monkeypatch.setattr("graphbuilder.runtime.execution.step.MOST_CAPTURED_STEPS", 3)
    with on_gpu(built("llama", target="cuda")) as model:
        before, states = count("graphs"), [model.start() for _ in range(5)]
        for state in states * 6:
            state.feed([[1]])
        assert count("graphs") - before == 3


def test_a_cache_grows_forks_and_is_cleared_on_the_card(built, monkeypatch):
    def keys(state):
        return cache_buffers(state)["past_key_values.1.key"]

    with on_gpu(built("llama", target="cuda")) as model:
        state = model.start()
        state.feed([[1] * 5, [1] * 3])
        marks = np.random.default_rng(0).standard_normal(keys(state).shape).astype(np.float16)
        keys(state).write(marks)
        with monkeypatch.context() as patch:
            patch.setattr(CUDABuffer, "read", None)
            patch.setattr(CUDABuffer, "write", None)
            state._cache.prepare(range(2), 5, 200)
            fork = state.fork()
        assert keys(state).shape[2] > marks.shape[2]
        for copy in (keys(state).read(), keys(fork).read()):
            for row, length in enumerate([5, 3]):
                assert np.array_equal(copy[row, :, :length], marks[row, :, :length])
                assert not copy[row, :, length:].any()
        keys(fork).clear_slots(1, 2)
        keys(fork).copy_slots(0, 0, keys(fork), 0, range(1, 5))
        edited = keys(fork).read()
        assert np.array_equal(edited[0, :, :4], marks[0, :, 1:5])
        assert np.array_equal(edited[1, :, :2], marks[1, :, :2]) and not edited[1, :, 2:].any()
        del state, fork
        fresh = model.start()
        fresh.feed([[1] * 5, [1] * 3])
        assert not keys(fresh).read().any()
