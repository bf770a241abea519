"""Builds for transformers.js in real headless Chromium, on its WebGPU and on WebAssembly."""

import os
import re
import shutil
import sys
from collections import Counter
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread

import numpy as np
import onnx
import pytest

import graphbuilder as gb
from graphbuilder.verification.report import TOLERANCES
from tests.support import tiny
from tests.webgpu.parity import FOR_TRANSFORMERS_JS, genai_export

pytestmark = pytest.mark.webgpu
EXAMPLE = Path(__file__).parents[2] / "examples" / "browser"
NODE_MODULES = Path(sys.prefix, "webgpu", "node_modules")
IS_SOFTWARE = "ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER" in os.environ
FLAGS = ["--enable-unsafe-webgpu", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
FLAGS += ["--use-webgpu-adapter=swiftshader"] if IS_SOFTWARE else ["--enable-features=Vulkan"]
# A software device miscomputes the shaders that use subgroups.
WITHOUT_SUBGROUPS = """
const request = GPUAdapter.prototype.requestDevice;
GPUAdapter.prototype.requestDevice = function ({ requiredFeatures = [], ...rest } = {}) {
  const kept = [...requiredFeatures].filter((name) => !name.includes("subgroup"));
  return request.call(this, { ...rest, requiredFeatures: kept });
};
"""
LOAD = """
async ({ name, device }) => {
  window.library = await import("/node_modules/@huggingface/transformers/dist/transformers.js");
  const options = { device, session_options: { logSeverityLevel: 0 } };
  window.model = await library.AutoModelForCausalLM.from_pretrained(name, options);
}
"""
# It gives the logits from which `generate` picks each of three tokens, and those tokens.
GENERATE = """
async ({ ids, mask }) => {
  const { Tensor } = library;
  const tensor = (rows) => new Tensor("int64", rows.flat().map(BigInt), [rows.length, rows[0].length]);
  const logits = [];
  const record = (_, each) => (logits.push(each.tolist()), each);
  const options = { max_new_tokens: 3, eos_token_id: [], logits_processor: [record] };
  const inputs = { input_ids: tensor(ids), attention_mask: tensor(mask) };
  const sequences = await model.generate({ ...inputs, ...options });
  return [logits, sequences.tolist().map((row) => row.slice(-3).map(Number))];
}
"""


@pytest.fixture
def site(tmp_path):
    """A copy of the example, as a user would have it."""
    folder = shutil.copytree(
        EXAMPLE, tmp_path / "site", ignore=shutil.ignore_patterns("model", "node_modules")
    )
    (folder / "node_modules").symlink_to(NODE_MODULES)
    return folder


@pytest.fixture
def page(site):
    from playwright.sync_api import sync_playwright

    handler = partial(SimpleHTTPRequestHandler, directory=site)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server, sync_playwright() as playwright:
        Thread(target=server.serve_forever, daemon=True).start()
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS)
        page = browser.new_page(base_url=f"http://127.0.0.1:{server.server_port}")
        page.set_default_timeout(900_000)
        if IS_SOFTWARE:
            page.add_init_script(WITHOUT_SUBGROUPS)
        yield page
        browser.close()
        server.shutdown()


def load(page, name, device):
    """Loads a build into the page, and gives the number of its nodes on each provider."""
    log = []
    page.on("console", lambda message: log.append(message.text))
    page.goto("/")
    page.evaluate(LOAD, {"name": name, "device": device})
    placed = re.findall(r"placed on \[(\w+)ExecutionProvider\]\. Number of nodes: (\d+)", "\n".join(log))
    return Counter({provider: int(count) for provider, count in placed})


def generate(page, rows):
    """The logits [step, row, vocabulary] and the tokens that follow some rows."""
    width = max(map(len, rows))
    ids = [[0] * (width - len(row)) + list(map(int, row)) for row in rows]
    mask = [[0] * (width - len(row)) + [1] * len(row) for row in rows]
    logits, picked = page.evaluate(GENERATE, {"ids": ids, "mask": mask})
    return np.array(logits), picked


@pytest.mark.parametrize("device", ["webgpu", "wasm"])
@pytest.mark.parametrize(
    "family",
    [pytest.param(family, marks=[pytest.mark.slow] * (family != "gemma2")) for family in FOR_TRANSFORMERS_JS],
)
def test_a_padded_batch_matches_transformers(site, page, built, checkpoint, family, device):
    (site / "tiny").symlink_to(built(family, runtime="transformers.js"))
    rows = tiny.rows(37, 5)
    assert ("WebGpu" in load(page, "tiny", device)) == (device == "webgpu")
    logits, picked = generate(page, rows)
    for index, row in enumerate(rows):
        expected = tiny.logits(checkpoint(family)[1], [*row, *picked[index][:-1]])[len(row) - 1 :]
        assert tiny.relative_error(logits[:, index], expected) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("device", ["webgpu", "wasm"])
@pytest.mark.parametrize("dtype", ["fp32", "fp16"])
def test_int4_gives_the_logits_that_it_gives_on_the_cpu(site, page, built, dtype, device):
    if IS_SOFTWARE and (dtype, device) == ("fp16", "webgpu"):
        pytest.skip("Chromium's software device has no fp16")
    (site / "tiny").symlink_to(built("granite", runtime="transformers.js", quantize="int4", dtype=dtype))
    load(page, "tiny", device)
    (row,) = tiny.rows(37)
    logits, (picked,) = generate(page, [row])
    with gb.load(built("granite", target="portable", quantize="int4"), kernels="stock") as model:
        expected = model.start().feed([[*row, *picked[:-1]]], all_positions=True)[0, -3:]
    # Some kernels round their activations to 8 bits.
    assert tiny.relative_error(logits[:, 0], expected) < TOLERANCES["fp16"]


@pytest.mark.parametrize(
    ("quantize", "precision"), [pytest.param(None, "fp32", marks=pytest.mark.slow), ("int4", "int4")]
)
def test_no_more_nodes_are_on_the_cpu_than_in_genais_export(site, page, tmp_path, quantize, precision):
    source, export = genai_export(tmp_path, precision, "use_webgpu_fp32=true")
    ours = gb.build(source, site / "ours", runtime="transformers.js", quantize=quantize)
    # Their graph goes into our layout, which is the one that transformers.js reads.
    (graph,) = (shutil.copytree(ours, site / "theirs") / "onnx").glob("*.onnx")
    graph.with_name(f"{graph.name}_data").unlink()
    onnx.save(
        onnx.load(export / "model.onnx"), graph, save_as_external_data=True, location=f"{graph.name}_data"
    )
    ours, theirs = (load(page, name, "webgpu") for name in ("ours", "theirs"))
    assert ours["WebGpu"] and ours["CPU"] <= theirs["CPU"]


@pytest.mark.download
def test_the_example_answers(site, page):
    gb.build(
        "HuggingFaceTB/SmolLM2-135M-Instruct", site / "model", runtime="transformers.js", quantize="int4"
    )
    page.goto("/")
    page.get_by_role("button").click()
    # The whole answer would take minutes on a software device.
    six_words = page.locator("output", has_text=re.compile(r"(\S+ ){5}\S"))
    six_words.or_(page.locator("button:enabled")).first.wait_for()
    assert page.text_content("output").startswith("The capital of France is Paris"), page.text_content("p")
