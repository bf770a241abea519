import hashlib
import json
import os
import shutil

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# The tests already run side by side, and idle BLAS threads would spin against each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import functools

import pytest
from filelock import FileLock
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("tests.support")

import graphbuilder as gb  # noqa: E402
from tests.support import tiny  # noqa: E402
from tests.support.covering import uncovering  # noqa: E402
from tests.support.two_hosts import two_hosts  # noqa: E402, F401

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--covering", action="store_true", help="run only a covering set of each slow matrix")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    def is_dear(item):
        return any(map(item.get_closest_marker, ("slow", "download", "standin", "runtimes", "webgpu")))

    if config.getoption("--covering"):
        dropped = {item for item in items if item.get_closest_marker("full")}
        dropped.update(uncovering([item for item in items if item not in dropped], is_dear))
        config.hook.pytest_deselected(items=list(dropped))
        items[:] = [item for item in items if item not in dropped]


@pytest.fixture(scope="session")
def made_once(tmp_path_factory):
    """made_once(key, make) is a folder that `make(folder)` filled, in whichever worker asked first."""
    base = tmp_path_factory.getbasetemp()
    home = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "shared"
    home.mkdir(exist_ok=True)

    def folder_for(key, make):
        folder = home / hashlib.sha256(repr(key).encode()).hexdigest()[:16]
        with FileLock(folder.with_suffix(".lock")):
            if not folder.with_suffix(".done").exists():
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir()
                make(folder)
                folder.with_suffix(".done").touch()
        return folder

    return folder_for


@pytest.fixture(scope="session")
def checkpoint(made_once):
    """checkpoint(name) is a tiny checkpoint's folder, and the transformers model that is its oracle."""

    def with_pictures(name):
        from tests.support import pictures

        parts = pictures.oracle(name), pictures.processor(name)
        return made_once(name, lambda folder: [part.save_pretrained(folder) for part in parts]), parts[0]

    @functools.cache
    def write(name):
        if name not in tiny.NAMES:
            return with_pictures(name)
        oracle = tiny.oracle(name)
        return made_once(name, lambda folder: tiny.save_checkpoint(name, oracle, folder)), oracle

    return write


@pytest.fixture(scope="session")
def built(checkpoint, made_once):
    """built(name, **options) is a build of a tiny checkpoint. Tests share it, so they must not change it."""
    # A function is known by its address, which must not be used again.
    kept = []

    def build(name, **options):
        kept.append(options)
        key = (name, sorted(options.items()), any(map(callable, options.values())) and os.getpid())
        return made_once(key, lambda folder: gb.build(checkpoint(name)[0], folder, **options))

    return build


@pytest.fixture(scope="session")
def talker(checkpoint, tmp_path_factory):
    """talker(name, **options) is a build with a tokenizer of the words w0 to w100, and a chat template."""

    @functools.cache
    def build(name, **options):
        source = shutil.copytree(checkpoint(name)[0], tmp_path_factory.mktemp("talker") / "source")
        tiny.write_word_tokenizer(source)
        (source / "tokenizer_config.json").write_text(json.dumps({"chat_template": tiny.TEMPLATE}))
        return gb.build(source, source.with_name("tiny"), **options)

    return build


@pytest.fixture(scope="session")
def endless_talker(talker):
    """A build on two ranks that never stops generating."""
    return talker("llama", tp=2, max_length=200000)


@pytest.fixture
def fed(monkeypatch):
    """How many tokens each forward pass has, without its padding."""
    from graphbuilder.runtime.engine.runner import ModelRunner

    counts, run = [], ModelRunner.run
    monkeypatch.setattr(ModelRunner, "run", lambda *given: counts.append(sum(given[2].counts)) or run(*given))
    return counts
