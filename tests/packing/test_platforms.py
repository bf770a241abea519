"""Packed folders on other processors and systems, and the C example.

tests/kernels/install.sh sets them up.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import onnxruntime
import pytest

import graphbuilder as gb
from tests.packing.hosts import decoder_steps, expected_logits, in_host, logits_of, task
from tests.support import mods, tiny
from tests.support.commands import command, run_process
from tests.support.mpi_jobs import mpiexec

pytestmark = pytest.mark.platforms
TOOLS = Path(os.environ.get("KERNEL_TOOLS", "."))
EXAMPLE = Path(__file__).parents[2] / "examples/generate.c"
HEADERS = f"-I{TOOLS}/headers/include/onnxruntime/core/session"
PROMPT, NEW_TOKENS = [5, 9, 7, 33, 2], 6


@pytest.fixture(scope="module")
def generate(tmp_path_factory):
    folder = tmp_path_factory.mktemp("example")
    library = next(Path(onnxruntime.__file__).with_name("capi").glob("libonnxruntime.so*"))
    (folder / "libonnxruntime.so.1").symlink_to(library)
    flags = ["-Wall", "-Werror", HEADERS, library, f"-Wl,-rpath,{folder}"]
    subprocess.run(["cc", EXAMPLE, *flags, "-o", folder / "generate"], check=True)
    return folder / "generate"


def assert_generates(program, folder, build, **options):
    done = run_process([*program, folder, NEW_TOKENS, *PROMPT], timeout=240, **options)
    assert done.returncode == 0, done.stderr
    with gb.load(build, kernels="stock") as model:
        (expected,) = model.generate_tokens([PROMPT], max_new_tokens=NEW_TOKENS, stop_tokens=[])
    assert list(map(int, done.stdout.split())) == expected


@pytest.mark.parametrize(("family", "ranks"), [("llama", 1), ("qwen3_5_text", 1), ("llama", 2)])
def test_the_c_example(built, packed, generate, family, ranks):
    build = built(family, tp=ranks)
    assert_generates([*(mpiexec(ranks) if ranks > 1 else []), generate], packed(build), build)


def test_an_old_processor_gets_an_error(built, packed, generate):
    done = run_process(
        ["qemu-x86_64", "-cpu", "Nehalem", generate, packed(built("llama")), 1, 1], timeout=240
    )
    assert done.returncode == 1 and "processor is too old" in done.stderr


def test_arm_under_qemu(built, packed, checkpoint, tmp_path):
    python = ["qemu-aarch64", "-cpu", "neoverse-n1", "-L", TOOLS / "root", TOOLS / "arm/bin/python3.11"]
    builds = [built("llama"), built("llama", quantize="int4")]
    tasks = [task(packed(build, platform="linux-aarch64"), decoder_steps()) for build in builds]
    floats, codes = map(logits_of, in_host(tmp_path, tasks, python=python)[0])
    assert tiny.relative_error(floats, expected_logits(checkpoint("llama")[1])) < 1e-4
    here = logits_of(in_host(tmp_path, [task(packed(builds[1]), decoder_steps())])[0][0])
    assert tiny.relative_error(codes[:, 0], here[:, 0]) < 0.02


def test_windows_under_wine(built, packed, tmp_path):
    dll = shutil.copy(TOOLS / "windows/onnxruntime/capi/onnxruntime.dll", tmp_path)
    zig = [sys.executable, "-m", "ziglang", "cc", "-target", "x86_64-windows-gnu"]
    subprocess.run([*zig, EXAMPLE, HEADERS, dll, "-o", tmp_path / "generate.exe"], check=True)
    env = os.environ | {"WINEPREFIX": str(TOOLS / "wine"), "WINEDEBUG": "-all"}
    for build in (built("llama"), built("llama", score_mod=mods.score_mod, mask_mod=mods.mask_mod)):
        folder = packed(build, platform="windows-x86_64")
        assert_generates(["wine", tmp_path / "generate.exe"], f"Z:{folder}", build, env=env)


def test_macos_compiles_and_says_that_it_has_not_run(built, tmp_path):
    done = command("pack", built("llama"), "-o", tmp_path, "--platform", "macos-arm64")
    assert done.returncode == 0 and "has not been run" in done.stderr
    assert (tmp_path / "libgraphbuilder.dylib").read_bytes()[:8] == bytes.fromhex("cffaedfe0c000001")
