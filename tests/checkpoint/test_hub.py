"""The real hub client, against a small hub on this machine."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import numpy as np
import pytest
from safetensors.numpy import save_file

from graphbuilder.folder.reading import read_manifest
from tests.gguf.written import write
from tests.support import tiny
from tests.support.commands import refuses, succeeds

COMMIT = "c0ffee" + "0" * 34


class Hub(BaseHTTPRequestHandler):
    """Serves `server.folder` as the branch `tuned` of us/model. Like some mirrors, it lists no tree."""

    def do_GET(self):
        path, folder = unquote(urlsplit(self.path).path), self.server.folder
        names = [str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file()]
        if "us/model" not in path:
            self.reply(
                b"{}", 403 if "gated" in path else 401, "GatedRepo" if "gated" in path else "RepoNotFound"
            )
        elif "tuned" not in path and COMMIT not in path:
            self.reply(b"{}", 404, "RevisionNotFound")
        elif "/resolve/" in path:
            if (name := path.split("/", 5)[5]) in names and "Range" in self.headers:
                first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
                self.reply((folder / name).read_bytes()[first : last + 1], 206)
            elif name in names:
                self.server.fetched.add(name)
                self.reply((folder / name).read_bytes())
            else:
                self.reply(b"{}", 404, "EntryNotFound")
        elif "/tree/" in path:
            self.reply(b"{}", 404)
        else:
            self.reply(
                json.dumps(
                    {"id": "us/model", "sha": COMMIT, "siblings": [{"rfilename": n} for n in names]}
                ).encode()
            )

    def do_HEAD(self):
        self.do_GET()

    def reply(self, content, status=200, error=""):
        self.send_response(status)
        headers = {
            "Content-Length": len(content),
            "ETag": hashlib.sha1(content).hexdigest(),
            "X-Repo-Commit": COMMIT,
        }
        for name, value in (headers | {"X-Error-Code": error}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content * (self.command == "GET"))

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.fetched = tmp_path / "repository", set()
        server.folder.mkdir()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        own = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
        }
        server.options = {"env": os.environ | own | {"NO_PROXY": "127.0.0.1"}, "cwd": tmp_path}
        yield server
        server.shutdown()


@pytest.mark.slow
def test_a_revisions_subfolder_with_the_files_that_its_index_names(hub, checkpoint, tmp_path):
    text = hub.folder / "text"
    checkpoint("llama")[1].save_pretrained(text, max_shard_size="300KB")
    index = text / "model.safetensors.index.json"
    index.write_text(index.read_text().replace('"model-', '"part[1]-'))
    for shard in text.glob("model-*"):
        shard.rename(text / shard.name.replace("model-", "part[1]-"))
    shutil.copy(index, text / "consolidated.safetensors")
    succeeds("build", "us/model", "--revision", "tuned", "--subfolder", "text", "-o", "out", **hub.options)
    assert hub.fetched == {f"text/{path.name}" for path in text.iterdir()} - {"text/consolidated.safetensors"}
    assert read_manifest(tmp_path / "out").source.revision == COMMIT
    hub.shutdown()
    hub.server_close()
    assert "OK" in succeeds("verify", "out", **hub.options)


@pytest.mark.slow
def test_a_gguf_file_by_its_quantization_or_its_name(hub, tmp_path):
    (hub.folder / "Q4_K_M").mkdir()
    write(hub.folder / "Q4_K_M/model-Q4_K_M.gguf", ["Q4_K"], split_max_tensors=15)
    for name in ("model.Q8_0", "mmproj-Q8_0", "other-IQ4_K_M"):
        write(hub.folder / f"{name}.gguf", ["Q8_0"])
    flags = ["--revision", "tuned"]
    refuses("plan", "us/model", *flags, saying="for a GGUF file, write us/model:", **hub.options)
    refuses("plan", "us/model:Q2_K", *flags, saying="model.Q8_0.gguf", **hub.options)
    for name in ("us/model:q8_0", "us/model/model.Q8_0.gguf"):
        assert "llama" in succeeds("plan", name, *flags, **hub.options)
    assert not list(tmp_path.glob("cache/*/blobs/*"))
    succeeds("build", "us/model:Q4_K_M", *flags, "-o", "out", **hub.options)
    source = read_manifest(tmp_path / "out").source
    assert (source.location, source.revision) == ("us/model:Q4_K_M/model-Q4_K_M-00001-of-00002.gguf", COMMIT)
    hub.shutdown()
    hub.server_close()
    assert "OK" in succeeds("verify", "out", **hub.options)


@pytest.mark.slow
def test_a_layer_of_a_diffusion_pipeline(hub, tmp_path):
    (hub.folder / "unet").mkdir()
    weights = {
        f"mid.attn1.{name}.weight": np.eye(8, dtype="f") for name in ("to_q", "to_k", "to_v", "to_out.0")
    }
    save_file(weights, hub.folder / "unet/diffusion_pytorch_model.safetensors")
    (hub.folder / "unet/config.json").write_text("{}")
    (tmp_path / "layer.toml").write_text("hidden_size = 8\nheads = 2")
    flags = "--weights us/model --revision tuned --subfolder unet --prefix mid.attn1"
    assert "Built" in succeeds("build", "layer.toml", "-o", "out", *flags.split(), **hub.options)


def test_an_architecture_is_refused_before_its_weights_are_fetched(hub):
    (hub.folder / "config.json").write_text('{"model_type": "mamba"}')
    (hub.folder / "model.safetensors").write_text("large")
    refuses(
        "build", "us/model", "--revision", "tuned", "-o", "out", saying="architecture 'mamba'", **hub.options
    )
    assert hub.fetched == {"config.json"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("us/gated", "is gated: accept its terms on its Hugging Face page, then log in with `hf auth login`"),
        ("us/modle", "Check its spelling; if it is private or gated, log in"),
        ("us/model --revision v9", "has no branch, tag or commit 'v9'"),
    ],
)
def test_a_refusal_says_what_to_do(hub, words, message):
    refuses("build", *words.split(), "-o", "out", saying=message, **hub.options)


def test_weights_under_another_name(hub, checkpoint, tmp_path):
    shutil.copytree(checkpoint("llama")[0], hub.folder, dirs_exist_ok=True)
    shutil.copytree(checkpoint("gpt2")[0], hub.folder / "other")
    (hub.folder / "model.safetensors").rename(hub.folder / "gptq_model-4bit-128g.safetensors")
    succeeds("build", "us/model", "--revision", "tuned", "-o", "out", **hub.options)
    assert read_manifest(tmp_path / "out").model == "llama" and "other/model.safetensors" not in hub.fetched


@pytest.mark.slow
def test_a_cache_with_only_some_files_never_gives_another_pooling(hub, checkpoint, tmp_path):
    shutil.copytree(checkpoint("bert")[0], hub.folder, dirs_exist_ok=True)
    tiny.write_word_tokenizer(hub.folder)
    (hub.folder / "1_Pooling").mkdir()
    (hub.folder / "1_Pooling/config.json").write_text('{"pooling_mode_cls_token": true}')
    (hub.folder / "modules.json").write_text('[{"type": "Pooling", "path": "1_Pooling"}]')
    fetch = (
        "import sys, huggingface_hub as hub\n"
        "for name in sys.argv[1:]: hub.hf_hub_download('us/model', name, revision='tuned')"
    )
    subprocess.run(
        [sys.executable, "-c", fetch, "config.json", "model.safetensors", "tokenizer.json"],
        check=True,
        **hub.options,
    )
    command, offline = (
        ("build", "us/model", "--revision", COMMIT, "-o", "out"),
        hub.options["env"] | {"HF_HUB_OFFLINE": "1"},
    )
    refuses(*command, saying="the cache does not know whether", env=offline, cwd=tmp_path)
    succeeds(*command, **hub.options)
    succeeds(*command, "--force", env=offline, cwd=tmp_path)
    assert read_manifest(tmp_path / "out").signature.encoding.pooling == ("cls",)
