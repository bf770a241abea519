"""Weight files as declarations. Rows are read with plain reads, so a large file costs no memory."""

import json
import math
import re
import zipfile
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphbuilder.checkpoint.documents import read_document
from graphbuilder.core.dtypes import BFLOAT16, FLOAT16, FLOAT32, UINT8, DType
from graphbuilder.core.errors import SourceError
from graphbuilder.core.weights import Floats, Weight

_FLOATS = {"F64": np.dtype(np.float64), "F32": FLOAT32, "F16": FLOAT16, "BF16": BFLOAT16}
# Stored by some checkpoints, but derived from the config: rotary frequencies and causal masks.
_BUFFER = re.compile(
    r"(^|\.)(inv_freq|masked_bias|position_ids|token_type_ids|(attn|crossattention|transformer)\.bias)$"
)
_ENTRY_FILES = [
    f"{stem}{index}"
    for stem in ("model.safetensors", "diffusion_pytorch_model.safetensors", "pytorch_model.bin")
    for index in ("", ".index.json")
]


@dataclass(frozen=True)
class Codes(Weight):
    """A tensor of bytes, which mean nothing without their scales. `raw(start, stop)` gives its rows."""

    raw: Callable[[int, int], NDArray[Any]] = field(kw_only=True)


def read_weights(path: Path) -> dict[str, Weight]:
    """From a file, or from a checkpoint's folder."""
    path = _entry_file(path) if path.is_dir() else path
    weights = _read_index(path) if path.name.endswith(".index.json") else _read_file(path)
    return {name: weight for name, weight in weights.items() if not _BUFFER.search(name)}


def _entry_file(folder: Path) -> Path:
    for name in _ENTRY_FILES:
        if (folder / name).exists():
            return folder / name
    others = [*folder.glob("*.safetensors")] or [*folder.glob("pytorch_model*.bin")]
    if len(others) == 1:
        return others[0]
    found = f"{len(others)} weight files but no index" if others else "no model.safetensors or other weights"
    raise SourceError(f"{folder} has {found}")


def _read_index(path: Path) -> dict[str, Weight]:
    places = read_document(path).get("weight_map")
    if not isinstance(places, dict) or not all(isinstance(name, str) for name in places.values()):
        raise SourceError(f"{path} has no weight_map from weights to files")
    files = {}
    for name in sorted(set(places.values())):
        # By name and not by target: the hub's cache is made of symlinks that lead out of the folder.
        if Path(name).is_absolute() or ".." in Path(name.replace("\\", "/")).parts:
            raise SourceError(f"{path} names a file outside the checkpoint: {name}")
        files[name] = _read_file(path.parent / name)
    for key, name in places.items():
        if key not in files[name]:
            raise SourceError(f"{path} places '{key}' in {name}, which does not have it")
    return {key: weight for weights in files.values() for key, weight in weights.items()}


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
        elif entry["dtype"] == "U8":
            weights[name] = Codes(name, shape, refuse, raw=partial(_read_rows, path, offset, UINT8, shape))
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
    raise SourceError(f"the weight '{name}' is {dtype}: pre-quantized checkpoints are not supported")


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
