"""Getting the kernels: compilers, their cache, and what happens without them."""

import os
import stat
import subprocess
import sys
from dataclasses import replace

import pytest

import graphbuilder as gb
from graphbuilder.kernels import compiler, isa, library, packing
from graphbuilder.kernels.sources import Unit
from tests.support.commands import refuses, succeeds

ANSWER = [Unit("int answer = 42;")]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/graphbuilder/kernels"


@pytest.fixture
def undecided(monkeypatch):
    """As in a process that has not yet asked for the kernels."""
    monkeypatch.setattr(library, "_host_library", library.cache(library._host_library.__wrapped__))
    library._say_once.cache_clear()


def test_without_a_compiler_auto_says_why_once_and_native_refuses(built, undecided, monkeypatch, caplog):
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setattr(compiler, "find_spec", lambda _: None)
    for _ in range(2):
        assert gb.load(built("llama")).start().feed([[1, 2]]).any()
    (note,) = caplog.messages
    assert "no C compiler" in note and "ziglang" in note
    with pytest.raises(gb.Error, match="install gcc or clang"):
        gb.load(built("llama"), kernels="native")


def test_a_processor_that_is_not_served(built, undecided, monkeypatch):
    host = isa.host_platform()
    unmade = replace(host.instruction_sets[0], needs=isa.Feature.AVX2 | isa.Feature.ARM_DOT)
    monkeypatch.setitem(isa.PLATFORMS, host.name, replace(host, instruction_sets=(unmade,)))
    with pytest.raises(gb.Error, match="need a processor with AVX2"):
        gb.load(built("llama"), kernels="native")


def test_a_library_that_computes_wrongly_fails_its_self_test(undecided, monkeypatch):
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setattr(packing, "_fill", lambda field, rows, fill=packing._fill: fill(field, rows[:, ::-1]))
    assert library.choose_library("auto") is None
    with pytest.raises(gb.Error, match="failed its self-test"):
        library.choose_library("native")


@pytest.mark.slow
@pytest.mark.full
def test_ziglang_takes_over_from_a_broken_compiler(undecided, monkeypatch):
    monkeypatch.setenv("CC", "false")
    assert library.choose_library("native").path.exists()


@pytest.mark.slow
def test_processes_that_start_at_once_compile_once(tmp_path, cache):
    counting = tmp_path / "cc"
    counting.write_text(f'#!/bin/sh\necho >> "{tmp_path}/calls"\nsleep 1\nexec cc "$@"\n')
    counting.chmod(0o755)
    script = (
        "import ctypes; from graphbuilder.kernels.compiler import Unit, cached_library;"
        f"ctypes.CDLL(str(cached_library({ANSWER}, '')))"
    )
    environment = os.environ | {"CC": str(counting)}
    processes = [subprocess.Popen([sys.executable, "-c", script], env=environment) for _ in range(4)]
    assert [process.wait(120) for process in processes] == [0] * 4
    # One call compiles, and one links.
    assert len((tmp_path / "calls").read_text()) == 2
    assert sorted(path.suffix for path in cache.iterdir() if path.suffix != ".lock") == ["", ".sha256", ".so"]


def test_each_source_and_processor_has_a_library_of_its_own():
    other = [replace(ANSWER[0], isa=isa.host_platform().instruction_sets[-1])]
    paths = [compiler.cached_library(units, "") for units in (ANSWER, ANSWER, other, [Unit("int answer;")])]
    assert paths[0] == paths[1] and len(set(paths)) == 3


def test_the_cache_is_private_and_one_that_others_can_write_to_is_refused(cache):
    compiler.cached_library(ANSWER, "")
    assert stat.S_IMODE(cache.stat().st_mode) == 0o700
    cache.chmod(0o777)
    with pytest.raises(gb.Error, match="other users can write"):
        compiler.cached_library(ANSWER, "")


def test_the_flag(talker, monkeypatch):
    monkeypatch.delenv("XDG_CACHE_HOME")
    run = ("run", talker("llama"), "--prompt", "w1 w2", "--max-new-tokens", 8, "--kernels")
    assert succeeds(*run, "native") == succeeds(*run, "stock")
    refuses(*run, "fast", saying="native")
    with pytest.raises(gb.Error, match="auto, native or stock"):
        gb.load(talker("llama"), kernels=True)
