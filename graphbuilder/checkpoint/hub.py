"""Checkpoints from the Hugging Face hub, fetched file by file, since not every mirror lists a commit's tree.

The cache holds only the files that some program has asked for. So a file that is not there is absent only if
the hub has said so.
"""

import io
import re
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from http import HTTPStatus
from pathlib import Path, PurePosixPath
from typing import IO, Any

from graphbuilder.checkpoint.config import Config
from graphbuilder.checkpoint.documents import read_list
from graphbuilder.checkpoint.quantization_config import OWN_FILES
from graphbuilder.checkpoint.tensors import ADAPTER_FILES, WEIGHT_FILES, files_of, has_weights
from graphbuilder.core.source import TEXT_FILES
from graphbuilder.util.errors import OptionError, SourceError

# The first of these that a repository has tells its commit.
_ENTRY_FILES = (
    "config.json",
    "adapter_config.json",
    "model_index.json",
    "tokenizer_config.json",
    *(f"{name}{index}" for name in WEIGHT_FILES for index in (".index.json", "")),
)
_SETTINGS = (*_ENTRY_FILES[:3], *TEXT_FILES, *OWN_FILES, "generation_config.json", "modules.json")
# Early releases of sentence-transformers named the first of these for the architecture.
_SENTENCE_SETTINGS = (
    *(f"sentence_{name}_config.json" for name in ("bert", "roberta", "distilbert", "xlm-roberta")),
    "config_sentence_transformers.json",
)
_DOWNLOADS_AT_ONCE = 8
_FILE_SUFFIXES = (".toml", ".json", ".safetensors", ".npz", ".bin", ".onnx", ".gguf")
_READ_AHEAD_BYTES = 1 << 22
_LOG_IN = "log in with `hf auth login`, or set HF_TOKEN"


def is_hub_id(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name)) and not name.endswith(_FILE_SUFFIXES)


def gguf_name(name: str, subfolder: str | None) -> str | None:
    """OWNER/MODEL:FILE, if that or OWNER/MODEL/FILE.gguf is the name. FILE may be just a quantization."""
    match = re.fullmatch(r"(?:hf\.co/)?(\w[\w.-]*/\w[\w.-]*)(?::|/(?=.+\.gguf$))(\w[\w./+-]*)", name)
    if match and subfolder:
        raise OptionError("--subfolder is not for a GGUF file; give its whole path after the colon")
    return f"{match[1]}:{match[2]}" if match and ".." not in match[2] else None


class _UnreachableError(SourceError):
    """The hub gave no answer about a file that is not in the cache."""


@dataclass(frozen=True)
class Repository:
    """A model's folder on the hub. After `opened`, its `revision` is a commit."""

    model_id: str
    revision: str | None = None
    subfolder: str = ""

    def opened(self) -> tuple["Repository", Path]:
        """Pins the commit, fetches the settings, and returns the pinned repository and its local folder."""
        entry = self._first_of(_ENTRY_FILES)
        if entry is None:
            place = f" in a subfolder {self.subfolder!r:.100}" if self.subfolder else ""
            with suppress(_UnreachableError):
                place += "".join(
                    f"; for a GGUF file, write {self.model_id}:{x}" for x in self.gguf_files()[:1]
                )
            raise SourceError(f"'{self.model_id}' has no checkpoint{place}")
        snapshot = entry.parents[len(PurePosixPath(self.subfolder).parts)]
        pinned = replace(self, revision=snapshot.name)
        # Without a network, whoever needs one of these files requires it again.
        with suppress(_UnreachableError):
            pinned.require(_SETTINGS)
        return pinned, entry.parent

    def gguf_files(self) -> list[str]:
        return [name for name in self._listing() if name.lower().endswith(".gguf")]

    def pinned_by(self, name: str, *, downloads: bool) -> "Repository":
        """The repository at the commit that has this file."""
        if path := self._local(name, downloads):
            return replace(self, revision=path.parents[len(PurePosixPath(name).parts) - 1].name)
        return replace(self, revision=self._remote(name).commit)

    def open(self, name: str, *, downloads: bool) -> IO[bytes]:
        """A file. Unless it `downloads`, one that the cache lacks is read from the hub piece by piece."""
        if path := self._local(name, downloads):
            return path.open("rb")
        return io.BufferedReader(self._remote(name), _READ_AHEAD_BYTES)

    def _local(self, name: str, downloads: bool) -> Path | None:
        from huggingface_hub import try_to_load_from_cache

        if not downloads:
            cached = try_to_load_from_cache(self.model_id, name, revision=self.revision)
            return Path(cached) if isinstance(cached, str) else None
        if (path := self._first_of([name])) is None:
            raise SourceError(f"'{self.model_id}' has no file {name!r:.200}")
        return path

    def _remote(self, name: str) -> "_RemoteFile":
        from huggingface_hub import hf_hub_url

        url = hf_hub_url(self.model_id, name, revision=self.revision)
        return _RemoteFile(url, lambda error: self._failure(error, name))

    def require(self, names: Sequence[str]) -> None:
        """Makes sure that the cache has each of these files that the repository has."""
        with _progress_on_a_terminal(), ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as pool:
            list(pool.map(self._fetch, dict.fromkeys(names)))

    def require_modules(self, folder: Path) -> None:
        """Fetches the files of sentence-transformers' modules, if there are any."""
        if not self._fetch("modules.json"):
            return
        self.require(_SENTENCE_SETTINGS)
        for module in map(Config, read_list(folder / "modules.json")):
            kind, path = module.typed("type", str).rpartition(".")[2], module.typed("path", str, "")
            if path and PurePosixPath(path).name == path != "..":
                self.require([f"{path}/config.json"])
                if kind == "Dense":
                    self._first_of([f"{path}/{name}" for name in WEIGHT_FILES])

    def require_weights(self, folder: Path) -> None:
        """Fetches the weights in the safest form that the repository has, and its adapter's."""
        is_adapter = (folder / "adapter_config.json").exists()
        if is_adapter:
            self._require_one_set(folder, ADAPTER_FILES)
        if not (self._require_one_set(folder, WEIGHT_FILES) or is_adapter or has_weights(folder)):
            # AutoGPTQ, for one, names its file for its settings.
            paths = (PurePosixPath(name) for name in self._listing() if name.endswith(".safetensors"))
            # Its subfolders hold other models.
            self.require([path.name for path in paths if path.parent == PurePosixPath(self.subfolder)])

    def _require_one_set(self, folder: Path, choices: Sequence[str]) -> bool:
        def is_whole(name: str) -> bool:
            return all((folder / file).exists() for file in files_of(folder, name))

        if any(map(is_whole, choices)):
            return True
        for name in choices:
            if self._first_of([f"{name}.index.json", name]):
                self.require(files_of(folder, name))
                return True
        return False

    def _first_of(self, names: Sequence[str]) -> Path | None:
        with _progress_on_a_terminal():
            return next(filter(None, map(self._fetch, names)), None)

    def _fetch(self, name: str) -> Path | None:
        """The file in the cache, or None if the repository does not have it."""
        from huggingface_hub import _CACHED_NO_EXIST, hf_hub_download, try_to_load_from_cache
        from huggingface_hub.errors import RemoteEntryNotFoundError

        path = str(PurePosixPath(self.subfolder, name))
        is_pinned = bool(re.fullmatch("[0-9a-f]{40}", self.revision or ""))
        cached = try_to_load_from_cache(self.model_id, path, revision=self.revision)
        # The client would ask again, and retry for seconds where the hub is out of reach.
        if is_pinned and cached is _CACHED_NO_EXIST:
            return None
        if cached is None and path not in (_tree(self.model_id, self.revision) or [path]):
            if is_pinned:
                self._remember_absence(path)
            return None
        try:
            return Path(hf_hub_download(self.model_id, path, revision=self.revision))
        except RemoteEntryNotFoundError:
            return None
        except Exception as error:
            # A mirror may answer a plain 404, which for a known commit can only mean the file.
            if cached is _CACHED_NO_EXIST or (is_pinned and _status(error) == 404):
                return None
            raise self._failure(error, name) from None

    def _remember_absence(self, path: str) -> None:
        """Leaves the mark that the client's cache has for a file that the hub has denied."""
        from huggingface_hub.constants import HF_HUB_CACHE
        from huggingface_hub.file_download import repo_folder_name

        folder = repo_folder_name(repo_id=self.model_id, repo_type="model")
        mark = Path(HF_HUB_CACHE, folder, ".no_exist", self.revision or "", path)
        with suppress(OSError):
            mark.parent.mkdir(parents=True, exist_ok=True)
            mark.touch()

    def _listing(self) -> list[str]:
        """The paths of all of the repository's files."""
        from huggingface_hub import model_info

        try:
            siblings = model_info(self.model_id, revision=self.revision).siblings or []
        except Exception as error:
            raise self._failure(error, "weights under another name") from None
        return [sibling.rfilename for sibling in siblings]

    def _failure(self, error: Exception, name: str) -> Exception:
        # The hub client raises its own kinds, and those of its HTTP library. No other is the hub's fault.
        if type(error).__module__.startswith(("huggingface_hub", "httpx", "httpcore")):
            return _UnreachableError(_explained(error, self.model_id, self.revision, name))
        if isinstance(error, OSError):
            return SourceError(f"cannot store '{self.model_id}' in Hugging Face's local cache: {error}")
        return error


@lru_cache(maxsize=8)
def _tree(model_id: str, revision: str | None) -> list[str] | None:
    """A commit's files, which spare a request for each that it lacks. None if the hub lists none."""
    from huggingface_hub import list_repo_files

    try:
        return list_repo_files(model_id, revision=revision)
    except Exception:  # whatever is wrong, the request for a file will say
        return None


class _RemoteFile(io.RawIOBase):
    """A file of the hub, read by ranges. `failure` makes our error of the client's."""

    def __init__(self, url: str, failure: Callable[[Exception], Exception]) -> None:
        from huggingface_hub import get_hf_file_metadata

        try:
            metadata = get_hf_file_metadata(url)
        except Exception as error:
            raise failure(error) from None
        self._url, self._failure, self._place = url, failure, 0
        self.commit, self._size = metadata.commit_hash, metadata.size or 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._place = offset + (0, self._place, self._size)[whence]
        return self._place

    def readinto(self, buffer: Any) -> int:
        from huggingface_hub import get_session
        from huggingface_hub.utils._headers import build_hf_headers

        if (count := min(len(buffer), self._size - self._place)) <= 0:
            return 0
        headers = build_hf_headers() | {"Range": f"bytes={self._place}-{self._place + count - 1}"}
        try:
            with get_session().stream("GET", self._url, headers=headers, follow_redirects=True) as reply:
                if reply.raise_for_status().status_code != HTTPStatus.PARTIAL_CONTENT:
                    raise SourceError(
                        "this hub serves only whole files; download the file, and name its path"
                    )
                buffer[:count] = reply.read()
        except Exception as error:
            raise self._failure(error) from None
        self._place += count
        return count


def _progress_on_a_terminal() -> AbstractContextManager[object]:
    from huggingface_hub.utils.tqdm import disable_progress_bars

    return nullcontext() if sys.stderr.isatty() else disable_progress_bars()


def _cause(error: Exception) -> BaseException:
    """The hub's own answer, which the client wraps when it has looked in the cache too."""
    return error if hasattr(error, "response") else error.__cause__ or error


def _status(error: Exception) -> int | None:
    return getattr(getattr(_cause(error), "response", None), "status_code", None)


def _explained(error: Exception, model_id: str, revision: str | None, name: str) -> str:
    from huggingface_hub.errors import GatedRepoError, RevisionNotFoundError

    cause = _cause(error)
    if isinstance(cause, GatedRepoError):
        return f"'{model_id}' is gated: accept its terms on its Hugging Face page, then {_LOG_IN}"
    if isinstance(cause, RevisionNotFoundError):
        return f"'{model_id}' has no branch, tag or commit {revision!r:.80}"
    refusal = f"'{model_id}' is not a path or a preset, and Hugging Face did not serve it"
    if _status(error) in (401, 403, 404):
        return f"{refusal}. Check its spelling; if it is private or gated, {_LOG_IN}"
    reason = (str(error).strip().splitlines() or [type(error).__name__])[0]
    if name in _ENTRY_FILES[:3]:
        return f"{refusal}: {reason:.200}"
    unknown = f"the cache does not know whether '{model_id}' has {name}"
    return f"{unknown}, and Hugging Face cannot be asked: {reason:.200}"
