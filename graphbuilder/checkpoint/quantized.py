"""Reads GPTQ, AWQ, compressed-tensors and fp8 weights, as floats and where it can as their own codes too."""

import re
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from graphbuilder.checkpoint.config import Config
from graphbuilder.checkpoint.quantization_config import check_method
from graphbuilder.checkpoint.tensors import Codes
from graphbuilder.core.weights import Floats, Rounded, Rounding, Segment, Storage, Weight
from graphbuilder.quantization.formats import FORMATS, format_holding
from graphbuilder.util.errors import SourceError

Bytes = NDArray[np.uint8]
# Where each of eight neighbouring outputs lies in one of AWQ's words.
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]
_AWQ_DIVISORS = re.compile(r"(.+\.mlp)\.(act|gelu_impl)\.scales")
_STACKED = re.compile(r"(.+\.experts\.(?:gate_up_proj|down_proj))(?:[._](?!bias$)(\w+))?")
# These describe how another runtime rounds activations and caches.
_ACTIVATION_SCALES = re.compile(
    r"\.((input|output|activation|[qkv]|kv|prob)_(scale|zero_point)|input_scale_ub)$"
)


@dataclass(frozen=True, eq=False)
class Integers:
    """weight[row, column] = (code - zeros[row, group]) * scales[row, group], where group = groups[column].

    The large parts are read only when they are needed.
    """

    bits: int
    shape: tuple[int, int]
    groups: NDArray[np.intp]
    codes: Callable[[], Bytes]
    scales: Callable[[], Floats]
    zeros: Callable[[], Bytes]

    def weight(self, name: str) -> Weight:
        storage = self._storage()
        rounding = (
            Rounding(prepared=partial(self._rounded, storage), prepared_as=storage) if storage else Rounding()
        )
        whole = Segment(name, range(self.shape[0]), range(self.shape[1]), rounding=rounding)
        return Weight(name, self.shape, self._read, segments=(whole,))

    def _storage(self) -> Storage | None:
        """The format that holds these codes, if there is one, and none of its blocks has two groups in it."""
        is_symmetric = (self.zeros() == 1 << (self.bits - 1)).all()
        if (storage := format_holding(self.bits, None if is_symmetric else "codes")) is None:
            return None
        size = FORMATS[storage].block_size or 1
        return (
            storage
            if np.array_equal(self.groups, self.groups[::size].repeat(size)[: len(self.groups)])
            else None
        )

    def _read(self, start: int, stop: int) -> Floats:
        codes, scales, zeros = (part[start:stop] for part in _in_hand(self))
        values: Floats = (codes.astype(np.float32) - zeros[:, self.groups]) * scales[:, self.groups]
        return values

    def _rounded(self, storage: Storage, rows: range) -> Rounded:
        (codes, scales, zeros), size = (
            (part[rows.start : rows.stop] for part in _in_hand(self)),
            FORMATS[storage].block_size or 1,
        )
        whole_blocks, of_blocks = np.pad(codes, ((0, 0), (0, -codes.shape[1] % size))), self.groups[::size]
        return Rounded(
            whole_blocks, scales[:, of_blocks], zeros[:, of_blocks] if FORMATS[storage].zero_points else None
        )


@lru_cache(maxsize=2)
def _in_hand(matrix: Integers) -> tuple[NDArray[Any], ...]:
    """Most formats pack along the other axis, so a matrix is unpacked whole."""
    return matrix.codes(), matrix.scales(), matrix.zeros()


def quantized_names(stored: Mapping[str, Weight]) -> list[str]:
    return [name for name, weight in stored.items() if isinstance(weight, Codes) and weight.dtype != np.int64]


def dequantized(stored: Mapping[str, Weight], settings: Config, notes: list[str]) -> dict[str, Weight]:
    """Each quantized module's tensors become one `weight`. `settings` is the quantization_config."""
    weights, method = dict(stored), settings.typed("quant_method", str, "")
    coded = quantized_names(stored)
    if method == "mxfp4" and all(name.endswith(("_blocks", "_scales")) for name in coded):
        return weights
    if not coded:
        notes += [
            f"its quantization_config ({method!r:.40}) was ignored, since its weights are floats"
        ] * bool(settings.values)
        return weights
    check_method(settings)
    # Stacked experts are parameters and not modules, so their tensors' names have suffixes in place of parts.
    parameters = {match[1] for match in map(_STACKED.fullmatch, coded) if match}
    weights = {_as_part(name, parameters): weight for name, weight in weights.items()}
    for module, _, part in (name.rpartition(".") for name in quantized_names(weights)):
        if part in ("qweight", "weight_packed", "weight"):
            is_stacked = len(weights[f"{module}.{part}"].shape) == 3
            read = _stacked_experts if is_stacked else _matrix
            weights[module if module in parameters else f"{module}.weight"] = read(
                weights, module, part, settings
            )
    if method == "awq":
        _fold_activation_divisors(weights)
    if unused := [name for name in weights if _ACTIVATION_SCALES.search(name)]:
        notes.append(
            f"{len(unused)} scales of activations and caches were left out, such as {unused[0]!r:.100}"
        )
    return {name: weight for name, weight in weights.items() if not _ACTIVATION_SCALES.search(name)}


def _as_part(name: str, parameters: Container[str]) -> str:
    """The name that a tensor of one of these parameters would have in a module."""
    if not ((match := _STACKED.fullmatch(name)) and match[1] in parameters):
        return name
    suffix = (match[2] or "").removeprefix("weight").removeprefix("_")
    is_of_weight = suffix in ("", "scale", "scale_inv", "packed", "shape", "zero_point")
    return f"{match[1]}.{f'weight_{suffix}'.removesuffix('_') if is_of_weight else suffix}"


def _matrix(weights: dict[str, Weight], module: str, part: str, settings: Config) -> Weight:
    return _Module(weights, module, settings).read(part, settings.typed("quant_method", str, ""))


def _stacked_experts(weights: dict[str, Weight], module: str, part: str, settings: Config) -> Weight:
    """Reads [experts, ...] as a matrix for each expert, from that expert's slice of each tensor."""
    codes = weights[f"{module}.{part}"]
    names = [
        name for name in weights if name.startswith(f"{module}.") and not _ACTIVATION_SCALES.search(name)
    ]
    own = {name: weights.pop(name) for name in names if not name.endswith(".bias")}
    matrices = []
    for expert in range(codes.height):
        slices = {name: _of_expert(name, tensor, expert, codes.height) for name, tensor in own.items()}
        matrices.append(_matrix(slices, module, part, settings))
        weights |= {name: own[name] for name in slices}
    shape = (codes.height, *matrices[0].shape)
    return Weight(
        codes.name, shape, lambda start, stop: np.stack([each.numpy() for each in matrices[start:stop]])
    )


def _of_expert(name: str, tensor: Weight, expert: int, count: int) -> Weight:
    """One expert's slice of a tensor, or all of one that the experts share."""
    if isinstance(tensor, Codes) and name.endswith(".weight_shape") and len(tensor.shape) == 1:
        return replace(tensor, shape=(2,), raw=lambda *_: tensor.whole()[-2:], segments=())
    if tensor.shape[:1] != (count,):
        return tensor

    def sliced(read: Callable[[int, int], NDArray[Any]]) -> Callable[[int, int], NDArray[Any]]:
        return lambda start, stop: np.atleast_1d(read(expert, expert + 1)[0])[start:stop]

    raw: dict[str, Any] = {"raw": sliced(tensor.raw)} if isinstance(tensor, Codes) else {}
    return replace(tensor, shape=tensor.shape[1:], read=sliced(tensor.read), segments=(), **raw)


def _fold_activation_divisors(weights: dict[str, Weight]) -> None:
    """Moves the vector by which AutoAWQ divides an ungated MLP's activation into the next matrix."""
    for match in list(filter(None, map(_AWQ_DIVISORS.fullmatch, weights))):
        for name in (f"{match[1]}.{module}.weight" for module in ("c_proj", "dense_4h_to_h")):
            if name in weights and weights[match[0]].shape == (weights[name].width,):
                read = partial(_divided, weights[name], weights.pop(match[0]))
                weights[name] = Weight(weights[name].name, weights[name].shape, read)
                break


def _divided(matrix: Weight, divisors: Weight, start: int, stop: int) -> Floats:
    return matrix.read(start, stop) / divisors.numpy()


class _Module:
    def __init__(self, weights: dict[str, Weight], module: str, settings: Config) -> None:
        self._weights, self._module, self._settings = weights, module, settings
        # compressed-tensors states sizes by group of modules. They matter where the last block is short.
        groups = settings.typed("config_groups", dict, {}).values()
        schemes = (group["weights"] for group in groups if isinstance(group, dict) and group.get("weights"))
        self._scheme: dict[str, Any] = next(schemes, {})

    def read(self, part: str, method: str) -> Weight:
        name = self._weights[f"{self._module}.{part}"].name
        if part == "qweight" and method in ("gptq", "awq"):
            return self._gptq_or_awq(method == "awq").weight(name)
        if part == "weight_packed":
            return self._packed().weight(name)
        codes = self._codes(part)
        if part == "weight" and codes.dtype == np.int8 and self._has("weight_scale"):
            return self._int8(codes).weight(codes.name)
        if part == "weight" and codes.dtype.kind not in "iu":
            return self._fp8(codes)
        raise SourceError(f"'{codes.name}' is pre-quantized, and the config does not say how")

    def _gptq_or_awq(self, is_awq: bool) -> Integers:
        """Both store [in, out]. GPTQ packs its codes along the inputs, and AWQ along the outputs."""
        keys = ("checkpoint_format", "version", "format") if is_awq else ("checkpoint_format", "format")
        stated = (self._settings.typed(key, str, "").lower() for key in keys)
        layout = next(filter(None, stated), "gemm" if is_awq else "gptq")
        self._require(
            layout in ("gemm", "gptq", "gptq_v2"), f"has the layout {layout!r:.40}, which is not supported"
        )
        packed, zeros, scales = (
            self._codes("qweight", np.int32),
            self._codes("qzeros", np.int32),
            self._pop("scales"),
        )
        self._require(
            zeros.height == scales.height and len(scales.shape) == 2, "has scales and zeros that do not fit"
        )
        rows = scales.width
        bits = 32 * zeros.width // rows
        self._require(
            bits == 4 or (bits in (2, 8) and not is_awq), f"has {bits}-bit codes, which are not supported"
        )
        columns = packed.height if is_awq else packed.height * 32 // bits
        self._require(
            packed.width == (zeros.width if is_awq else rows), "has codes that do not fit its scales"
        )

        def along_outputs(words: NDArray[Any]) -> Bytes:
            fields = _fields(words, bits)
            return (
                (fields.reshape(len(fields), -1, 8)[..., _AWQ_PLACES] if is_awq else fields)
                .reshape(-1, rows)
                .T
            )

        # GPTQ's first format takes one from every zero by subtracting from the whole word, so a 0 borrows.
        ones = np.int32(sum(1 << shift for shift in range(0, 32, bits)) if layout == "gptq" else 0)
        return Integers(
            bits,
            (rows, columns),
            self._groups("g_idx", columns, scales.height),
            lambda: along_outputs(packed.whole()) if is_awq else _fields(packed.whole().T, bits),
            lambda: scales.numpy().T,
            lambda: along_outputs(zeros.whole() + ones),
        )

    def _packed(self) -> Integers:
        """compressed-tensors packs codes along the inputs, and zeros along the outputs."""
        packed, shape = self._codes("weight_packed", np.int32), self._codes("weight_shape").whole().tolist()
        self._require(len(shape) == 2 and shape[0] == packed.height, "has a weight_shape that does not fit")
        rows, columns = shape
        bits = next((bits for bits in (4, 8, 2) if -(-columns * bits // 32) == packed.width), 0)
        self._require(bits > 0, "has codes of other than 2, 4 or 8 bits, which are not supported")
        return self._with_scales(bits, (rows, columns), lambda: _fields(packed.whole(), bits)[:, :columns])

    def _int8(self, codes: Codes) -> Integers:
        return self._with_scales(
            8, (codes.height, codes.width), lambda: codes.whole().view(np.uint8) ^ np.uint8(128)
        )

    def _with_scales(self, bits: int, shape: tuple[int, int], codes: Callable[[], Bytes]) -> Integers:
        scales, middle = self._pop("weight_scale"), 1 << (bits - 1)
        self._require(scales.height in (1, shape[0]), "has scales that do not fit")
        spread = partial(np.broadcast_to, shape=(shape[0], scales.width))
        stored = self._codes("weight_zero_point") if self._has("weight_zero_point") else None

        def zeros() -> Bytes:
            if stored is not None and stored.dtype == np.int32:
                return _fields(stored.whole().T, bits).T[: shape[0]]
            signed = 0 if stored is None else stored.whole().astype(np.int32).reshape(stored.height, -1)
            return spread(np.asarray(signed + middle, np.uint8))

        self._require(stored is None or stored.width == scales.width, "has zero points that do not fit")
        groups = self._groups("weight_g_idx", shape[1], scales.width)
        return Integers(
            bits, shape, groups, codes, lambda: spread(scales.numpy().reshape(scales.height, -1)), zeros
        )

    def _fp8(self, codes: Codes) -> Weight:
        """With one scale, or one for each row or block.

        In spite of its name, `weight_scale_inv` multiplies too.
        """
        name = next(filter(self._has, ("weight_scale", "weight_scale_inv")), None)
        self._require(name is not None and len(codes.shape) == 2, "has 8-bit floats with no scale")
        scales = self._pop(str(name))
        grid = (scales.height, scales.width)
        even = [-(-size // count) for size, count in zip(codes.shape, grid, strict=True)]
        # The last block may be short, so the shapes alone do not give the size.
        stated = self._settings.typed(
            "weight_block_size", list, self._scheme.get("block_structure") or [128, 128]
        )
        fits = len(stated) == 2 and all(isinstance(size, int) and size > 0 for size in stated)
        fits = (
            fits and tuple(-(-size // block) for size, block in zip(codes.shape, stated, strict=True)) == grid
        )
        self._require(
            fits or all(size % count == 0 for size, count in zip(codes.shape, grid, strict=True)),
            "has scales that do not fit",
        )
        height, width = stated if fits else even

        def read(start: int, stop: int) -> Floats:
            factors = _fp8_scales(scales).reshape(grid)
            own = factors[np.arange(start, stop) // height][:, np.arange(codes.width) // width]
            values: Floats = codes.raw(start, stop).astype(np.float32) * own
            return values

        return Weight(codes.name, codes.shape, read)

    def _groups(self, name: str, columns: int, count: int) -> NDArray[np.intp]:
        """Each column's group: as stored, or else in order."""
        sizes = Config({**self._scheme, **self._settings.with_aliases(q_group_size="group_size").values})
        stated = sizes.integer("group_size", -1, least=-1)
        size = stated if stated > 0 and -(-columns // stated) == count else -(-columns // count)
        groups = self._codes(name).whole().astype(np.intp) if self._has(name) else np.arange(columns) // size
        self._require(
            groups.shape == (columns,) and 0 <= groups.min() <= groups.max() < count,
            f"has a {name} that does not fit",
        )
        return groups

    def _has(self, name: str) -> bool:
        return f"{self._module}.{name}" in self._weights

    def _pop(self, name: str) -> Weight:
        self._require(self._has(name), f"lacks its {name}")
        weight = self._weights.pop(f"{self._module}.{name}")
        self._require(0 not in weight.shape, f"has an empty {name}")
        return weight

    def _codes(self, name: str, dtype: type[np.generic] | None = None) -> Codes:
        codes = self._pop(name)
        if not isinstance(codes, Codes) or (dtype and codes.dtype != dtype):
            raise SourceError(f"'{codes.name}' is pre-quantized in a way that is not supported")
        return codes

    def _require(self, holds: bool, problem: str) -> None:
        if not holds:
            raise SourceError(f"the pre-quantized '{self._module}' {problem}")


def _fp8_scales(scales: Weight) -> Floats:
    """The scales as floats. MXFP8 stores a byte `e` that means 2 ** (e - 127)."""
    if isinstance(scales, Codes) and scales.dtype == np.uint8:
        return np.asarray(scales.whole().view(ml_dtypes.float8_e8m0fnu), np.float32)
    if isinstance(scales, Codes) and scales.dtype.kind not in "iu":
        return scales.whole().astype(np.float32)
    return scales.numpy()


def _fields(words: NDArray[Any], bits: int) -> Bytes:
    """The fields of each 32-bit word along the last axis, lowest first."""
    octets = np.ascontiguousarray(words, "<i4").view(np.uint8)
    fields = np.stack([(octets >> shift) & ((1 << bits) - 1) for shift in range(0, 8, bits)], axis=-1)
    return np.asarray(fields.reshape(len(words), -1), np.uint8)
