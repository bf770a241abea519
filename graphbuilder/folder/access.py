"""Puts a build into a folder so that, whenever the process dies, one whole build is there.

Files are written to a staging folder inside it. Renaming that to "ready" is the moment of commitment:
from then on, whoever next opens the folder finishes moving them into place.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from graphbuilder.folder.manifest import MANIFEST, Manifest
from graphbuilder.folder.reading import read_listing, read_manifest
from graphbuilder.util.errors import Error, FolderError, writing

_STAGING, _READY, _LOCK = ".graphbuilder-staging", ".graphbuilder-ready", ".graphbuilder-lock"


def settled(folder: Path) -> Path:
    """The folder, once any move of a committed build into it has been finished."""
    if (folder / _READY).is_dir():
        with _locked(folder, timeout=60), writing(folder):
            _finish(folder)
    return folder


def open_build(folder: Path) -> Manifest:
    return read_manifest(settled(folder))


@contextmanager
def unchanged(folder: Path, manifest: Manifest) -> Iterator[None]:
    """Raises if what was read inside may not all belong to the build that `manifest` describes."""

    def check() -> None:
        # In this order: a rebuild that moved any file has either not finished, or has replaced the manifest.
        if (folder / _READY).exists() or _identity(folder) != before or read_manifest(folder) != manifest:
            raise FolderError(f"{folder} was rebuilt while it was being read; try again") from None

    before = _identity(folder)
    try:
        yield
    except (Error, OSError):
        check()
        raise
    check()


def _identity(folder: Path) -> tuple[int, int] | None:
    with suppress(OSError):
        status = (folder / MANIFEST).stat()
        return status.st_ino, status.st_mtime_ns
    return None


@contextmanager
def replacing(folder: Path, *, force: bool) -> Iterator[Path]:
    """Yields an empty folder to write a build to. If that succeeds, it takes the old build's place."""
    if folder.exists() and not folder.is_dir():
        raise FolderError(f"{folder} is a file, not a folder")
    created, staging = not folder.exists(), folder / _STAGING
    try:
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
        # A reader that finishes the last build holds the lock for a moment.
        with _locked(folder, timeout=1):
            with writing(folder):
                _finish(folder)
                shutil.rmtree(staging, ignore_errors=True)
                if not force and any(path.name != _LOCK for path in folder.iterdir()):
                    raise FolderError(f"{folder} is not empty; pass --force to build there anyway")
                staging.mkdir()
            try:
                yield staging
                with writing(folder):
                    _refuse_collisions(folder, staging)
                    staging.rename(folder / _READY)
                    _finish(folder)
            finally:
                shutil.rmtree(staging, ignore_errors=True)
    finally:
        if created:
            with suppress(OSError):
                folder.rmdir()


def _finish(folder: Path) -> None:
    """Safe to repeat from any point, since the old manifest is the last thing to go."""
    ready = folder / _READY
    if (ready / MANIFEST).is_file():
        new = read_listing(ready).files
        for name in _written_by_us(folder) - {MANIFEST, *new}:
            # A link could lead to files that are not the build's.
            if (folder / name).parent.resolve().is_relative_to(folder.resolve()):
                (folder / name).unlink(missing_ok=True)
                with suppress(OSError):
                    (folder / name).parent.rmdir()
        for name in (*new, MANIFEST):
            if (ready / name).exists():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (ready / name).replace(folder / name)
    if ready.is_dir():
        shutil.rmtree(ready)


def _refuse_collisions(folder: Path, staging: Path) -> None:
    ours = _written_by_us(folder)
    for path in sorted(staging.rglob("*")):
        name = path.relative_to(staging).as_posix()
        shared_subfolder = path.is_dir() and (folder / name).is_dir() and not (folder / name).is_symlink()
        if os.path.lexists(folder / name) and name not in ours and not shared_subfolder:
            raise FolderError(
                f"{folder / name} is not part of a build that this release can read, so it is not "
                "replaced; move it, or choose another folder"
            )


def _written_by_us(folder: Path) -> set[str]:
    try:
        return {MANIFEST, *read_listing(folder).files}
    except Error:
        return set()


@contextmanager
def _locked(folder: Path, timeout: float) -> Iterator[None]:
    from filelock import FileLock, Timeout

    with writing(folder):
        try:
            lock = FileLock(folder / _LOCK).acquire(timeout)
        except Timeout:
            raise FolderError(f"another build is writing to {folder}") from None
    with lock:
        try:
            yield
        finally:
            with suppress(OSError):
                (folder / _LOCK).unlink()
