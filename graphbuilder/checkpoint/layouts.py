"""Gives a checkpoint's weights neutral names, and takes fused ones apart by meaning."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial

import numpy as np

from graphbuilder.core.sharding import consecutive
from graphbuilder.core.weights import Floats, Weight, Weights
from graphbuilder.specs.layers import AttentionSpec
from graphbuilder.util.errors import SourceError


class Renamer:
    """Moves weights from a checkpoint's names to ours. What is never moved keeps its name, and is refused
    later as unused."""

    def __init__(self, weights: Mapping[str, Weight], *, strip: str = "") -> None:
        self.weights = {name.removeprefix(strip): weight for name, weight in weights.items()}
        self.notes: list[str] = []
        if len(self.weights) < len(weights):
            raise SourceError(f"some weights are there twice, with and without '{strip}'")

    def has(self, module: str) -> bool:
        return f"{module}.weight" in self.weights

    def move(self, old: str, new: str) -> None:
        for part, weight in self._pop(old).items():
            self._put(f"{new}.{part}", weight)

    def rename(self, old: str, new: str) -> None:
        """For a weight that is not a module's `weight` or `bias`."""
        if old in self.weights:
            self._put(new, self.weights.pop(old))

    def replace_in_names(self, old: str, new: str) -> None:
        for name in [name for name in self.weights if old in name]:
            self.rename(name, name.replace(old, new))

    def copy(self, old: str, new: str) -> None:
        """For a weight that has two uses."""
        if self.has(old):
            self._put(f"{new}.weight", self.weights[f"{old}.weight"])

    def share(self, old: str, new: Sequence[str]) -> None:
        """For a module that many layers use."""
        for part, weight in self._pop(old).items():
            for name in new:
                self._put(f"{name}.{part}", weight)

    def flatten(self, module: str, taps: int) -> None:
        """Makes a matrix [out, in * taps] of a convolution's weight [out, in, taps]."""
        if weight := self.weights.get(f"{module}.weight"):
            if weight.shape[2:] != (taps,):
                raise SourceError(
                    f"the convolution '{weight.name}' has shape {list(weight.shape)}, "
                    f"but needs [out, in, {taps}]. "
                    "MLX saves it so, and changes other weights too; build from the original checkpoint"
                )
            self.weights[f"{module}.weight"] = Weight(
                weight.name, (weight.height, weight.width), lambda a, b: weight.read(a, b).reshape(b - a, -1)
            )

    def rename_all(self, patterns: Mapping[str, str]) -> None:
        """Replaces each regular expression in every name, in the order given."""
        for pattern, new in patterns.items():
            for name in [name for name in self.weights if re.search(pattern, name)]:
                self.rename(name, re.sub(pattern, new, name))

    def reshape(
        self,
        name: str,
        stored: Sequence[int],
        shape: Sequence[int],
        change: Callable[[Floats], Floats] = np.asarray,
    ) -> None:
        """Gives a small weight of the `stored` shape another, after any `change`."""
        if name in self.weights:
            weight = Weights(self.weights).take(name, stored)
            self.weights[name] = Weight(
                weight.name,
                tuple(shape),
                lambda start, stop: change(_whole(weight)).reshape(shape)[start:stop],
            )

    def move_in_layers(self, count: int, modules: Mapping[str, str], *, within: str = "layers") -> None:
        """In the order given, since one module's new name may be another's old one."""
        for index in range(count):
            for old, new in modules.items():
                self.move(f"{within}.{index}.{old}", f"layers.{index}.{new}")

    def drop(self, *prefixes: str) -> None:
        """For weights that serve only training."""
        if names := [name for name in self.weights if name.startswith(prefixes)]:
            self.notes.append(
                f"{len(names)} weights that serve only training were left out, such as {names[0]!r:.100}"
            )
        self.weights = {name: w for name, w in self.weights.items() if not name.startswith(prefixes)}

    def add_one_to_norms(self, *, but: str | None = None) -> None:
        """For a family that stores each norm's gain less one."""
        for name, weight in self.weights.items():
            if name.endswith("norm.weight") and not (but and but in name):
                self.weights[name] = replace(weight, read=partial(_plus_one, weight))

    def transpose(self, module: str) -> None:
        """For a weight stored [in, out]."""
        if (weight := self.weights.get(f"{module}.weight")) and len(weight.shape) == 2:
            self.weights[f"{module}.weight"] = Weight(
                weight.name, weight.shape[::-1], lambda start, stop: _whole(weight)[:, start:stop].T.copy()
            )

    def unstack(self, old: str, new: Sequence[str], sizes: Sequence[int], *, repeats: int = 1) -> None:
        """Rows hold `sizes[i] / repeats` of each part in turn, `repeats` times over."""
        for part, weight in self._pop(old).items():
            if weight.shape[:1] != (sum(sizes),):
                raise SourceError(
                    f"the weight '{weight.name}' has shape {list(weight.shape)}, but needs {sum(sizes)} rows"
                )
            period = sum(sizes) // repeats
            for name, run in zip(new, consecutive([size // repeats for size in sizes]), strict=True):
                runs = [
                    weight.rows(range(i * period + run.start, i * period + run.stop)) for i in range(repeats)
                ]
                self._put(f"{name}.{part}", Weight.stack(weight.name, runs))

    def unstack_qkv(
        self, old: str, scope: str, spec: AttentionSpec, *, per_head: bool, parts: str = "qkv"
    ) -> None:
        """`per_head` is the layout q0 k0 v0 q1 k1 v1 ...; the other is all of Q, then K, then V."""
        widths = {
            "q": spec.heads * spec.head_dim,
            "k": spec.kv_heads * spec.head_dim,
            "v": spec.kv_heads * spec.value_dim,
        }
        sizes = [widths[part] for part in parts]
        self.unstack(
            old, [f"{scope}{part}_proj" for part in parts], sizes, repeats=spec.kv_heads if per_head else 1
        )

    def tie(self, configured: bool) -> bool:
        """Whether the head is the embedding. A stored head that differs from it overrules the config."""
        embedding, head = self.weights.get("embed_tokens.weight"), self.weights.get("lm_head.weight")
        if not configured or head is None:
            return configured
        if embedding and not (
            embedding.shape == head.shape and all(map(np.array_equal, embedding.chunks(), head.chunks()))
        ):
            return False
        self.weights["embed_tokens.weight"] = self.weights.pop("lm_head.weight")
        return True

    def _pop(self, module: str) -> dict[str, Weight]:
        parts = [part for part in ("weight", "bias") if f"{module}.{part}" in self.weights]
        return {part: self.weights.pop(f"{module}.{part}") for part in parts}

    def _put(self, name: str, weight: Weight) -> None:
        if name in self.weights:
            raise SourceError(f"both '{weight.name}' and '{self.weights[name].name}' claim to be '{name}'")
        self.weights[name] = weight


@lru_cache(maxsize=1)
def _whole(weight: Weight) -> Floats:
    """Columns cannot be read without their rows, so the matrix in hand is kept."""
    return weight.numpy()


def _plus_one(weight: Weight, start: int, stop: int) -> Floats:
    return weight.read(start, stop) + np.float32(1)
