import json
import os
import shutil

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# The tests already run side by side, and idle BLAS threads would spin against each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import functools

import pytest
from hypothesis import HealthCheck, settings

import graphbuilder as gb
from tests import tiny

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """checkpoint(name) is a tiny checkpoint's folder, and the transformers model that is its oracle."""

    @functools.cache
    def write(name):
        folder = tmp_path_factory.mktemp(name)
        return folder, tiny.write_checkpoint(name, folder)

    return write


@pytest.fixture(scope="session")
def built(checkpoint, tmp_path_factory):
    """built(name, **options) is a build of a tiny checkpoint. Tests share it, so they must not change it."""

    @functools.cache
    def build(name, **options):
        return gb.build(checkpoint(name)[0], tmp_path_factory.mktemp("build"), **options)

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
