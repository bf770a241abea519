"""Weight files as declarations. Rows are read with plain reads, so a large file costs no memory."""

import json
import math
import re
import zipfile
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from graphbuilder.checkpoint.documents import read_document
from graphbuilder.core.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from graphbuilder.core.weights import Floats, Weight
from graphbuilder.util.errors import SourceError

_FLOATS = {"F64": np.dtype(np.float64), "F32": FLOAT32, "F16": FLOAT16, "BF16": BFLOAT16}
# Stored by some checkpoints, but derived from the config: rotary frequencies and causal masks.
_BUFFER = re.compile(
    r"(^|\.)(inv_freq|masked_bias|position_ids|token_type_ids|(attn|crossattention|transformer)\.bias)$"
)
# Numbers that need a scale, or say how others are packed.
_CODES = {
    "U8": np.uint8,
    "I8": np.int8,
    "I32": np.int32,
    "I64": np.int64,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
}
# The best first. Each may instead have an index, named NAME.index.json.
WEIGHT_FILES = ("model.safetensors", "diffusion_pytorch_model.safetensors", "pytorch_model.bin")
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")


@dataclass(frozen=True)
class Codes(Weight):
    """A tensor of integers or 8-bit floats, which mean nothing by themselves.

    `raw(start, stop)` gives its rows.
    """

    raw: Callable[[int, int], NDArray[Any]] = field(kw_only=True)
    dtype: DType = field(kw_only=True)

    def whole(self) -> NDArray[Any]:
        return self.raw(0, self.height).reshape(self.shape)


def read_weights(path: Path) -> dict[str, Weight]:
    """From a file, or from a checkpoint's folder."""
    path = _entry_file(path) if path.is_dir() else path
    weights = _read_index(path) if path.name.endswith(".index.json") else _read_file(path)
    return {name: weight for name, weight in weights.items() if not _BUFFER.search(name)}


def has_weights(folder: Path) -> bool:
    patterns = ("*.safetensors", "*.index.json", "pytorch_model*.bin")
    return any(path.name not in ADAPTER_FILES for pattern in patterns for path in folder.glob(pattern))


def files_of(folder: Path, name: str) -> list[str]:
    """The files that hold the weights called `name`: that file, or those that its index names."""
    index = folder / f"{name}.index.json"
    return sorted(set(_places(index).values())) if index.exists() else [name]


def _entry_file(folder: Path) -> Path:
    for path in (folder / f"{name}{index}" for name in WEIGHT_FILES for index in ("", ".index.json")):
        if path.exists():
            return path
    others = [path for path in folder.glob("*.safetensors") if path.name not in ADAPTER_FILES] or [
        *folder.glob("pytorch_model*.bin")
    ]
    if len(others) == 1:
        return others[0]
    found = f"{len(others)} weight files but no index" if others else "no model.safetensors or other weights"
    raise SourceError(f"{folder} has {found}")


def _places(path: Path) -> dict[str, str]:
    places = read_document(path).get("weight_map")
    if not isinstance(places, dict) or not all(isinstance(name, str) for name in places.values()):
        raise SourceError(f"{path} has no weight_map from weights to files")
    for name in set(places.values()):
        # By name and not by target: the hub's cache is made of symlinks that lead out of the folder.
        if Path(name).is_absolute() or ".." in Path(name.replace("\\", "/")).parts:
            raise SourceError(f"{path} names a file outside the checkpoint: {name}")
    return places


def _read_index(path: Path) -> dict[str, Weight]:
    places = _places(path)
    files = {name: _read_file(path.parent / name) for name in sorted(set(places.values()))}
    for key, name in places.items():
        if key not in files[name]:
            raise SourceError(f"{path} places '{key}' in {name}, which does not have it")
    # A tensor that the index leaves out still counts, so that nothing is dropped unseen.
    unlisted = [(key, weight) for own in files.values() for key, weight in own.items() if key not in places]
    if twice := [key for key, count in Counter(key for key, _ in unlisted).items() if count > 1]:
        raise SourceError(f"several files have '{twice[0]}', and {path} does not say which one counts")
    return dict(unlisted) | {key: files[name][key] for key, name in places.items()}


def _read_file(path: Path) -> dict[str, Weight]:
    if not path.is_file():
        raise SourceError(f"{path} is missing")
    try:
        with path.open("rb") as file:
            if file.read(23) == b"version https://git-lfs":
                raise SourceError(f"{path} is a Git LFS pointer, not the weights; run `git lfs pull`")
    except OSError as error:
        raise SourceError(f"cannot read {path}: {error.strerror}") from None
    if path.suffix in (".bin", ".pt", ".pth"):
        return _read_pickle(path)
    return _read_npz(path) if path.suffix == ".npz" else _read_safetensors(path)


def _read_safetensors(path: Path) -> dict[str, Weight]:
    from safetensors import SafetensorError, safe_open

    try:
        # The library checks the header against the file and bounds its size, but does not give offsets.
        with safe_open(path, "numpy"), path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(length))
    except (SafetensorError, ValueError) as error:
        raise SourceError(f"{path} is truncated or is not a safetensors file ({error})") from None
    header.pop("__metadata__", None)
    weights = {}
    for name, entry in header.items():
        shape, offset = tuple(entry["shape"]), 8 + length + entry["data_offsets"][0]
        refuse = partial(_refuse, name, entry["dtype"])
        if dtype := _FLOATS.get(entry["dtype"]):
            weights[name] = Weight(name, shape, partial(_read_floats, path, offset, dtype, shape))
        elif entry["dtype"] in _CODES:
            dtype = np.dtype(_CODES[entry["dtype"]])
            weights[name] = Codes(
                name, shape, refuse, raw=partial(_read_rows, path, offset, dtype, shape), dtype=dtype
            )
        else:
            weights[name] = Weight(name, shape, refuse)
    return weights


def _read_floats(
    path: Path, offset: int, dtype: DType, shape: tuple[int, ...], start: int, stop: int
) -> Floats:
    return _read_rows(path, offset, dtype, shape, start, stop).astype(np.float32, copy=False)


def _read_rows(
    path: Path, offset: int, dtype: DType, shape: tuple[int, ...], start: int, stop: int
) -> NDArray[Any]:
    row = math.prod(shape[1:])
    try:
        raw = np.fromfile(
            path,
            np.uint8,
            (stop - start) * row * dtype.itemsize,
            offset=offset + start * row * dtype.itemsize,
        )
        return raw.view(dtype).reshape(stop - start, *shape[1:])
    except (OSError, ValueError):
        raise SourceError(f"{path} changed or vanished while it was being read") from None


def _refuse(name: str, dtype: object, start: int, stop: int) -> Floats:
    raise SourceError(f"the weight '{name}' is {dtype}: it is pre-quantized in a way that is not supported")


def _read_npz(path: Path) -> dict[str, Weight]:
    try:
        with np.load(path, allow_pickle=False) as archive:
            arrays = dict(archive)
    except (ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise SourceError(f"{path} is truncated or is not an .npz file ({error})") from None
    return {
        name: Weight.from_array(name, array)
        if array.dtype.kind == "f"
        else Weight(name, array.shape, partial(_refuse, name, array.dtype))
        for name, array in arrays.items()
    }


def _read_pickle(path: Path) -> dict[str, Weight]:
    try:
        import torch
    except ImportError:
        raise SourceError(
            f"{path} is a pickle, which only torch can read safely: install torch, or use a safetensors copy"
        ) from None
    try:
        tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # torch raises many kinds, and its text advises turning the protection off
        kind = type(error).__name__
        raise SourceError(
            f"{path} is truncated or holds more than tensors, so it was not loaded ({kind})"
        ) from None
    if not isinstance(tensors, dict) or not all(map(torch.is_tensor, tensors.values())):
        raise SourceError(f"{path} is not a table of tensors")

    def read(name: str, tensor: Any, start: int, stop: int) -> Floats:
        if not tensor.is_floating_point() or tensor.element_size() < 2:
            _refuse(name, tensor.dtype, start, stop)
        return np.asarray(tensor[start:stop].detach().float().numpy())

    return {name: Weight(name, tuple(t.shape), partial(read, name, t)) for name, t in tensors.items()}
