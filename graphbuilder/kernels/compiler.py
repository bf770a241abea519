"""Compiles C into shared libraries, and keeps them in the user's cache."""

import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path

import platformdirs
from filelock import FileLock

from graphbuilder.core.cores import on_all_cores
from graphbuilder.core.errors import DeviceError, summary
from graphbuilder.core.progress import progress
from graphbuilder.kernels.isa import InstructionSet

SOURCES = Path(__file__).with_name("csrc")
FLAGS = (
    "-std=gnu11",
    "-O3",
    "-fPIC",
    "-fvisibility=hidden",
    # These two let loops of float arithmetic vectorize. NaN and infinity keep their meaning.
    "-fno-math-errno",
    "-fno-trapping-math",
    # A mod's integers wrap around, as onnxruntime's do.
    "-fwrapv",
)
_INSTALL = 'install gcc or clang, or `pip install ".[ziglang]"` in a clone of graphbuilder'
_WRITABLE_BY_OTHERS = 0o022


def kernel_sources() -> dict[str, str]:
    """The text of each of the kernels' C files, by its name."""
    return {path.name: path.read_text(encoding="utf-8") for path in sorted(SOURCES.glob("*.c"))}


def shared_library(sources: Mapping[str, str], isa: InstructionSet, description: str) -> Path:
    """The cached library of these C files, compiled first if need be. Raises DeviceError if it cannot be."""
    # Hosts that share a home folder get one library for each instruction set and C library.
    identity = (sources, _headers(), isa, FLAGS, os.environ.get("CC"), sys.platform, platform.libc_ver())
    name = f"{isa.name}-{hashlib.sha256(repr(identity).encode()).hexdigest()[:32]}"
    try:
        library = _cache_folder() / f"{name}.so"
        if not _is_whole(library):
            with FileLock(library.with_suffix(".lock")):
                if not _is_whole(library):
                    _compile_with_any(sources, isa, description, library)
    except OSError as error:
        raise DeviceError(f"their cache cannot be used ({summary(error)}); set XDG_CACHE_HOME") from None
    return library


def compilers() -> list[list[str]]:
    """The commands to try, in order: $CC or else the system's compiler, and then ziglang's."""
    named = (
        [shlex.split(os.environ["CC"])] if os.environ.get("CC", "").strip() else [["cc"], ["gcc"], ["clang"]]
    )
    system = [command for command in named if shutil.which(command[0])][:1]
    return system + ([[sys.executable, "-m", "ziglang", "cc"]] if find_spec("ziglang") else [])


@cache
def _headers() -> list[bytes]:
    return [path.read_bytes() for path in sorted(SOURCES.glob("*.h"))]


def _cache_folder() -> Path:
    """What lies here gets run, so nobody else may be able to write to it."""
    folder = platformdirs.user_cache_path("graphbuilder") / "kernels"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = folder.stat()
    if status.st_uid != os.geteuid() or status.st_mode & _WRITABLE_BY_OTHERS:
        raise PermissionError(f"other users can write to {folder}")
    return folder


def _is_whole(library: Path) -> bool:
    """Whether a library is as it was compiled. Loading a truncated one would kill the process."""
    checksum = library.with_suffix(".sha256")
    return library.exists() and checksum.exists() and checksum.read_bytes() == _checksum(library)


def _checksum(library: Path) -> bytes:
    return hashlib.sha256(library.read_bytes()).hexdigest().encode()


def _compile_with_any(
    sources: Mapping[str, str], isa: InstructionSet, description: str, library: Path
) -> None:
    problems = []
    for compiler in compilers():
        try:
            with progress(description, len(sources)) as advance:
                _compile(compiler, sources, isa, library, advance)
        except subprocess.CalledProcessError as error:
            lines = error.stderr.splitlines()
            said = next((line for line in lines if "error" in line), " ".join(lines))
            problems.append(f"{shlex.join(compiler)} cannot compile them ({said[:200] or 'no reason given'})")
        else:
            return
    raise DeviceError("; ".join([*(problems or ["there is no C compiler"]), _INSTALL]))


def _compile(
    compiler: list[str],
    sources: Mapping[str, str],
    isa: InstructionSet,
    library: Path,
    advance: Callable[[int], None],
) -> None:
    """The library appears whole or not at all, so other processes need no lock to open it."""
    with tempfile.TemporaryDirectory(dir=library.parent) as scratch:

        def run(*arguments: str) -> None:
            words = [*compiler, *FLAGS, *_target_flags(compiler, isa), *arguments]
            subprocess.run(words, cwd=scratch, check=True, capture_output=True, text=True, errors="replace")

        for name, text in sources.items():
            Path(scratch, name).write_text(text, encoding="utf-8")
        jobs = [partial(run, isa.define, f"-I{SOURCES}", "-c", name, "-o", f"{name}.o") for name in sources]
        for _ in on_all_cores(jobs):
            advance(1)
        run("-shared", *(f"{name}.o" for name in sources), "-o", library.name, "-lm", "-pthread")
        library.with_suffix(".sha256").write_bytes(_checksum(Path(scratch, library.name)))
        Path(scratch, library.name).replace(library)


def _target_flags(compiler: list[str], isa: InstructionSet) -> tuple[str, ...]:
    if "ziglang" not in compiler:
        return isa.compiler_flags
    # Left alone, zig would use all that this processor has, and not only what the library's name says.
    return ("-mcpu=baseline+dotprod",) if isa.name == "neon" else ("-mcpu=baseline", *isa.compiler_flags)
