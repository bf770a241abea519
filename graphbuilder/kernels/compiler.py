"""Compiles C into shared libraries, and keeps them in the user's cache."""

import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import platformdirs
from filelock import FileLock

from graphbuilder.kernels.isa import InstructionSet, Platform, host_platform
from graphbuilder.kernels.sources import SOURCES, Unit, identifier, source_files, sources_id
from graphbuilder.util.cores import on_all_cores
from graphbuilder.util.errors import DeviceError, summary
from graphbuilder.util.progress import progress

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
INSTALL_ZIGLANG = '`pip install "ziglang>=0.17"`'
_WRITABLE_BY_OTHERS = 0o022
# So that no core waits for a slow unit.
_UNITS_AHEAD = 8


@dataclass(frozen=True)
class Compiler:
    command: tuple[str, ...]
    platform: Platform

    @staticmethod
    def ziglang(target: Platform) -> "Compiler | None":
        command = (sys.executable, "-m", "ziglang", "cc", "-target", target.triple, "-g0")
        return Compiler(command, target) if find_spec("ziglang") else None

    def make_library(self, units: Sequence[Unit], library: Path, description: str) -> None:
        """Compiles the units that the cache lacks, and links them all. Raises DeviceError if it cannot."""
        with scratch_folder() as scratch, progress(description, len(units)) as advance:
            objects, jobs = [], (partial(self._object, unit, scratch) for unit in units)
            for path in on_all_cores(jobs, ahead=_UNITS_AHEAD):
                objects.append(str(path))
                advance(1)
            name = self.platform.library
            self._run("-shared", *objects, "-o", name, *self.platform.link_flags, folder=scratch)
            shutil.move(scratch / name, library)

    def _object(self, unit: Unit, scratch: Path) -> Path:
        headers = [text for name, text in source_files().items() if name.endswith(".h")]
        cached = _cache_folder() / "objects" / f"{identifier(unit, headers, self, _toolchain()):x}.o"
        if not _is_whole(cached):
            source = scratch / f"{cached.stem}.c"
            source.write_text(unit.text, encoding="utf-8")
            includes = (f"-I{SOURCES / folder}" for folder in ("", "micro", "ranks"))
            flags = (*FLAGS, *self._flags_for(unit.isa), *includes)
            self._run(*flags, "-c", source.name, "-o", cached.name, folder=scratch)
            cached.parent.mkdir(exist_ok=True)
            _publish(scratch / cached.name, cached)
        return cached

    def _flags_for(self, isa: InstructionSet | None) -> tuple[str, ...]:
        if isa is None:
            return ()
        own = isa.zig_flags if "ziglang" in self.command else ()
        return (*isa.defines, *(own or isa.compiler_flags))

    def _run(self, *arguments: str, folder: Path) -> None:
        words = [*self.command, *arguments]
        done = subprocess.run(words, cwd=folder, capture_output=True, text=True, errors="replace")
        if done.returncode:
            lines = done.stderr.splitlines()
            said = next((line for line in lines if "error" in line), " ".join(lines)) or "no reason given"
            raise DeviceError(f"{shlex.join(self.command)} cannot compile them ({said[:200]})")


def host_compilers() -> list[Compiler]:
    """The compilers to try, in order: $CC or else the system's, and then ziglang."""
    host, stated = host_platform(), tuple(shlex.split(os.environ.get("CC", "")))
    commands = [stated] if stated else [("cc",), ("gcc",), ("clang",)]
    system = [Compiler(command, host) for command in commands if shutil.which(command[0])]
    return [*system[:1], *filter(None, [Compiler.ziglang(host)])]


def cached_library(units: Sequence[Unit], description: str) -> Path:
    """This machine's library of the units, compiled first if need be. Raises DeviceError if it cannot be."""
    name = f"{identifier(units, sources_id(), _toolchain()):x}{Path(host_platform().library).suffix}"
    with _using_the_cache():
        library = _cache_folder() / name
        if not _is_whole(library):
            with FileLock(library.with_suffix(".lock")), scratch_folder() as scratch:
                if not _is_whole(library):
                    _compile_with_any(units, scratch / name, description)
                    _publish(scratch / name, library)
    return library


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A private folder from which libraries can be loaded, which a system may forbid in its temporary one."""
    with (
        _using_the_cache(),
        tempfile.TemporaryDirectory(dir=_cache_folder(), ignore_cleanup_errors=True) as folder,
    ):
        yield Path(folder)


@contextmanager
def _using_the_cache() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DeviceError(
            f"the kernels' cache cannot be used ({summary(error)}); set XDG_CACHE_HOME"
        ) from None


def _toolchain() -> object:
    """What else a result depends on. Hosts that share a home folder may differ in it."""
    return FLAGS, os.environ.get("CC"), sys.platform, platform.machine(), platform.libc_ver()


def _cache_folder() -> Path:
    """The cache. What lies there gets run, so nobody else may be able to write to it."""
    folder = platformdirs.user_cache_path("graphbuilder") / "kernels"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = folder.stat()
    # On Windows, a user's cache is private by its access list.
    if sys.platform != "win32" and (status.st_uid != os.geteuid() or status.st_mode & _WRITABLE_BY_OTHERS):
        raise PermissionError(f"other users can write to {folder}")
    return folder


def _is_whole(file: Path) -> bool:
    """Whether a file is as it was compiled. Loading a truncated library would kill the process."""
    checksum = file.with_suffix(".sha256")
    return file.exists() and checksum.exists() and checksum.read_bytes() == _checksum(file)


def _checksum(file: Path) -> bytes:
    return hashlib.sha256(file.read_bytes()).hexdigest().encode()


def _publish(file: Path, cached: Path) -> None:
    """Moves a file into the cache. It appears whole or not at all, so other processes need no lock."""
    cached.with_suffix(".sha256").write_bytes(_checksum(file))
    file.replace(cached)


def _compile_with_any(units: Sequence[Unit], library: Path, description: str) -> None:
    problems = []
    for compiler in host_compilers():
        try:
            return compiler.make_library(units, library, description)
        except DeviceError as error:
            problems.append(str(error))
    advice = f"install gcc or clang, or {INSTALL_ZIGLANG}"
    raise DeviceError("; ".join([*(problems or ["there is no C compiler"]), advice]))
