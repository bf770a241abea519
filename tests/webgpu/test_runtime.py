"""The runtime on WebGPU: its cache, captured steps, ranks and commands."""

import json
from concurrent.futures import ThreadPoolExecutor

import onnxruntime as ort
import pytest

import graphbuilder as gb
from graphbuilder.runtime.backends.webgpu_buffer import WebGPUBuffer
from tests.support import tiny
from tests.support.commands import succeeds
from tests.support.internals import cache_buffers
from tests.support.mpi_jobs import mpiexec
from tests.support.servers import serving
from tests.webgpu.parity import assert_matches, on_webgpu

pytestmark = pytest.mark.webgpu
GREEDY = {"max_new_tokens": 12, "stop_tokens": []}


@pytest.fixture
def fetched(monkeypatch):
    """The shape of everything that is copied from the device."""
    shapes, read = [], WebGPUBuffer.read
    monkeypatch.setattr(WebGPUBuffer, "read", lambda self: shapes.append(self.shape) or read(self))
    return shapes


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2", "gpt_oss"])
def test_the_cache_grows_and_slides_on_the_device(built, checkpoint, fetched, family):
    script = [(7, 60), *[(1, 1)] * 6, (0, 60), *[(1, 1)] * 4, (3, 100), *[(1, 1)] * 3]
    assert_matches(built(family, target="webgpu"), checkpoint(family)[1], [script])
    # Besides logits, only the one slot by which a new cache is tried.
    assert {shape[-1] for shape in fetched if shape != (1, 2, 1, 16)} == {tiny.VOCAB}


def test_decode_is_replayed_and_its_captures_are_freed(built, checkpoint, monkeypatch):
    used, released = [], []
    run, release = ort.InferenceSession.run_with_iobinding, ort.InferenceSession.release_captured_graph

    def recorded(session, binding, options=None):
        used.append(options and int(options.get_run_config_entry("gpu_graph_id")))
        run(session, binding, options)

    monkeypatch.setattr(ort.InferenceSession, "run_with_iobinding", recorded)
    monkeypatch.setattr(
        ort.InferenceSession,
        "release_captured_graph",
        lambda *given: released.append(given[1]) or release(*given),
    )
    # Replays cross the sizes at which the attention shader takes more tiles, and the cache's growth.
    script = [(55,), *[(1,)] * 90]
    assert_matches(built("llama", target="webgpu"), checkpoint("llama")[1], [script])
    captured = [graph_id for graph_id in used if graph_id and graph_id > 0]
    assert len(captured) == 88 and len(set(captured)) == 2
    assert set(released) == set(captured)


@pytest.mark.parametrize("family", ["qwen3", "phi3", "gpt_bigcode"])
def test_a_graph_that_counts_its_own_positions_is_captured(built, family):
    with on_webgpu(built(family, target="webgpu")) as model:
        assert model._executor.programs[0].captures


def test_greedy_decoding_fetches_one_number_a_row(built, fetched):
    rows = tiny.rows(5, 5)
    with on_webgpu(built("llama", target="webgpu")) as model, gb.load(built("llama")) as on_cpu:
        assert model.generate_tokens(rows, **GREEDY) == on_cpu.generate_tokens(rows, **GREEDY)
    assert fetched[1:] == [(2, 1, 1)] * 12


def test_a_fork_is_independent(built, checkpoint):
    (row,) = tiny.rows(12)
    with on_webgpu(built("qwen2", target="webgpu")) as model:
        state = model.start()
        state.feed([row[:9]])
        fork = state.fork()
        state.feed([[1, 2, 3]])
        assert {buffer.device.name for buffer in cache_buffers(fork).values()} == {"webgpu"}
        assert (
            tiny.relative_error(fork.feed([row[9:]])[0], tiny.logits(checkpoint("qwen2")[1], row)[-1]) < 1e-4
        )


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_the_engine_gives_the_cpus_tokens(built, family):
    """Rows of different lengths, with a shared prefix and with lookup, run as parts of one batch."""
    prefix, *tails = tiny.rows(70, 3, 40, 9)
    rows = [[*prefix, *tail] for tail in tails] + tiny.rows(2, 30, seed=1)
    with on_webgpu(built(family, target="webgpu")) as model, gb.load(built(family)) as on_cpu:
        for options in (GREEDY, GREEDY | {"lookup": True}):
            assert model.generate_tokens(rows, **options) == on_cpu.generate_tokens(rows, **options)


def test_the_server_answers_clients_at_once(talker):
    prompts = [" ".join(f"w{token}" for token in row) for row in tiny.rows(3, 50, 9, 20, 1, 35)]
    with gb.load(talker("llama")) as model:
        expected = model.generate(prompts, chat=False, max_new_tokens=10)
    with (
        serving(talker("llama", target="webgpu"), "--device", "webgpu") as client,
        ThreadPoolExecutor(6) as pool,
    ):
        replies = pool.map(
            lambda text: client.completions.create(model="tiny", prompt=text, max_tokens=10, temperature=0),
            prompts,
        )
        assert [reply.choices[0].text for reply in replies] == expected


def test_chat_and_bench(talker):
    folder = talker("llama", target="webgpu")
    with on_webgpu(folder) as model, gb.load(folder) as on_cpu:
        chats = [each.chat(max_new_tokens=5) for each in (model, on_cpu)]
        for turn in ("w7 w8", "w9"):
            assert chats[0].send(turn) == chats[1].send(turn)
    result = json.loads(
        succeeds("bench", folder, "--device", "webgpu", "--json", "--new-tokens", 4, "--repeats", 1)
    )
    assert result["device"] == "webgpu" and "GroupQueryAttention" in str(result)


def test_ranks_in_processes_of_their_own_verify(built):
    assert "OK" in succeeds(
        "verify", built("llama", target="webgpu", tp=2), "--device", "webgpu", launcher=mpiexec(2)
    )


@pytest.mark.download
def test_a_real_model_answers(tmp_path):
    said = succeeds(
        "build",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "-o",
        tmp_path,
        "--target",
        "webgpu",
        "--quantize",
        "int4",
    )
    assert "Right on the providers: WebGPU" in said and "--device webgpu" in said
    prompt = ("--prompt", "What is the capital of France?", "--max-new-tokens", 8)
    assert succeeds("run", tmp_path, "--device", "webgpu", *prompt).startswith(
        "The capital of France is Paris"
    )
