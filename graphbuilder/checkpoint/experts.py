"""Reads a layer's experts from any of the layouts that checkpoints have, into the one that we use.

That is two matrices, each with every expert below the one before: `experts.gate_up_proj`, whose rows
alternate between the gate and the up projection, and `experts.down_proj`.
"""

from collections.abc import Callable, Iterable
from functools import lru_cache

import numpy as np

from graphbuilder.checkpoint.layouts import Renamer
from graphbuilder.checkpoint.tensors import Codes
from graphbuilder.core.weights import Floats, Weight, Weights
from graphbuilder.specs.models import DecoderSpec, ExpertsSpec
from graphbuilder.util.errors import SourceError

# Gives one expert's matrix or bias, by its number.
Expert = Callable[[int], Floats]
_RENAMED = {
    "gate.weight": "router.weight",
    "router.layer.weight": "router.weight",
    "gate.e_score_correction_bias": "router.choice_bias",
    "e_score_correction_bias": "router.choice_bias",
    "input_linear.weight": "experts.gate_up_proj",
    "output_linear.weight": "experts.down_proj",
}
# The values of MXFP4's sixteen codes, and how many of them share a scale.
_FP4 = np.array([sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)], np.float32)
_MX_BLOCK = 32


def with_experts(
    decoder: DecoderSpec, weights: Renamer, spec: ExpertsSpec, layers: Iterable[int] | None = None
) -> DecoderSpec:
    """The decoder with experts in these layers, or in all."""
    indices = tuple(range(len(decoder.layers)) if layers is None else layers)
    weights.replace_in_names(".block_sparse_moe.", ".mlp.")
    for index in indices if weights.weights else ():
        _Layer(weights.weights, f"layers.{index}.mlp.", spec).restack()
    return decoder.replace(experts=spec, expert_layers=indices)


class _Layer:
    def __init__(self, weights: dict[str, Weight], scope: str, spec: ExpertsSpec) -> None:
        self._weights, self._scope, self._spec = weights, scope, spec
        self._count, self._hidden, self._inner = spec.count, spec.mlp.hidden_size, spec.mlp.inner_size

    def restack(self) -> None:
        for old, new in _RENAMED.items():
            if self._has(old) and not self._has(new):
                self._weights[self._scope + new] = self._weights.pop(self._scope + old)
        if self._spec.mlp.bias:
            gate_up, down = self._of_gpt_oss()
        else:
            gate_up, down = self._stacked() if self._has("experts.gate_up_proj") else self._one_by_one()
        gate_up = self._adapted("gate_up_proj", gate_up, 2 * self._inner, self._hidden)
        down = self._adapted("down_proj", down, self._hidden, self._inner)
        self._put("gate_up_proj.weight", gate_up, 2 * self._inner, self._hidden)
        self._put("down_proj.weight", down, self._hidden, self._inner)

    def _adapted(self, name: str, expert: Expert, rows: int, columns: int) -> Expert:
        """The experts with a LoRA's update, if an adapter left its factors here."""
        if not self._has(f"experts.{name}.lora_A"):
            return expert
        count = self._count
        rank = self._weights[f"{self._scope}experts.{name}.lora_A"].height // count
        a = self._take(f"experts.{name}.lora_A", count * rank, columns)
        b = self._take(f"experts.{name}.lora_B", rows, rank * count)
        is_in_halves = name == "gate_up_proj" and not self._spec.mlp.bias

        def merged(index: int) -> Floats:
            # A has each expert's ranks together, and B each rank's experts.
            update = b.numpy()[:, index::count] @ a.read(index * rank, (index + 1) * rank)
            return expert(index) + (_alternated(*np.split(update, 2)) if is_in_halves else update)

        return merged

    def _one_by_one(self) -> tuple[Expert, Expert]:
        names = (
            ("w1", "w3", "w2") if self._has("experts.0.w1.weight") else ("gate_proj", "up_proj", "down_proj")
        )
        shapes = [(self._inner, self._hidden)] * 2 + [(self._hidden, self._inner)]
        gates, ups, downs = (
            [self._take(f"experts.{expert}.{name}.weight", *shape) for expert in range(self._count)]
            for name, shape in zip(names, shapes, strict=True)
        )
        return lambda e: _alternated(gates[e].numpy(), ups[e].numpy()), lambda e: downs[e].numpy()

    def _stacked(self) -> tuple[Expert, Expert]:
        """[experts, out, in], with all of the gate before all of the up projection."""
        both = self._take("experts.gate_up_proj", self._count, 2 * self._inner, self._hidden)
        down = self._take("experts.down_proj", self._count, self._hidden, self._inner)
        return lambda e: _alternated(*np.split(both.read(e, e + 1)[0], 2)), lambda e: down.read(e, e + 1)[0]

    def _of_gpt_oss(self) -> tuple[Expert, Expert]:
        """The gate and the up projection alternate already."""

        def projection(name: str, rows: int, columns: int) -> Expert:
            bias = self._take(f"experts.{name}_bias", self._count, rows)
            self._put(f"{name}.bias", lambda e: bias.read(e, e + 1)[0], rows)
            if self._has(f"experts.{name}_blocks"):
                return self._mxfp4(f"experts.{name}", rows, columns)
            transposed = self._take(f"experts.{name}", self._count, columns, rows)
            return lambda e: transposed.read(e, e + 1)[0].T.copy()

        hidden, inner = self._hidden, self._inner
        return projection("gate_up_proj", 2 * inner, hidden), projection("down_proj", hidden, inner)

    def _mxfp4(self, name: str, rows: int, columns: int) -> Expert:
        """Two codes a byte, the low half first.

        A block's scale is a power of two, whose exponent is biased by 127.
        """
        shape = (self._count, rows, columns // _MX_BLOCK)
        blocks, scales = (
            self._take(f"{name}_blocks", *shape, _MX_BLOCK // 2),
            self._take(f"{name}_scales", *shape),
        )
        if not (isinstance(blocks, Codes) and isinstance(scales, Codes)) or columns % _MX_BLOCK:
            raise SourceError(
                f"'{blocks.name}' and its scales must be whole blocks of bytes, in a safetensors file"
            )

        def expert(index: int) -> Floats:
            packed, exponents = (
                blocks.raw(index, index + 1),
                scales.raw(index, index + 1).astype(np.int32) - 127,
            )
            values = _FP4[np.stack([packed & 15, packed >> 4], axis=-1)]
            with np.errstate(over="ignore"):
                return np.asarray(np.ldexp(values, exponents[..., None, None])).reshape(rows, columns)

        return expert

    def _has(self, name: str) -> bool:
        return self._scope + name in self._weights

    def _take(self, name: str, *shape: int) -> Weight:
        Weights(self._weights).take(self._scope + name, shape)
        return self._weights.pop(self._scope + name)

    def _put(self, name: str, expert: Expert, rows: int, *columns: int) -> None:
        def read(start: int, stop: int) -> Floats:
            indices = range(start // rows, -(-stop // rows))
            return np.concatenate(
                [_in_hand(expert, e)[max(start - e * rows, 0) : stop - e * rows] for e in indices]
            )

        name = f"{self._scope}experts.{name}"
        self._weights[name] = Weight(name, (self._count * rows, *columns), read)


def _alternated(gate: Floats, up: Floats) -> Floats:
    return np.stack([gate, up], axis=1).reshape(-1, gate.shape[1])


@lru_cache(maxsize=2)
def _in_hand(expert: Expert, index: int) -> Floats:
    """An expert is read whole, and then asked for a few rows at a time."""
    return expert(index)
