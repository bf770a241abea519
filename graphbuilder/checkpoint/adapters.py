"""Merges a PEFT LoRA adapter into its base weights, a few rows at a time as they are read."""

import re
from collections.abc import Mapping
from pathlib import Path

from graphbuilder.checkpoint.config import Config
from graphbuilder.checkpoint.documents import read_document, within
from graphbuilder.checkpoint.tensors import ADAPTER_FILES, read_weights
from graphbuilder.checkpoint.wrappers import plain_name, unwrapped
from graphbuilder.core.errors import SourceError
from graphbuilder.core.weights import Floats, Weight

ADAPTER_CONFIG = "adapter_config.json"
_HEAD = "lm_head.weight"
_EMBEDDING = re.compile(r"(^|\.)(embed_tokens|wte|word_embeddings)\.weight$")
_FACTOR = re.compile(r"(.+)\.lora_(embedding_)?([AB])(?:\.default)?(?:\.weight)?")
_SAVED_WHOLE = re.compile(r"\.(base_layer|modules_to_save(\.default)?)\.")
# Each of these makes it other than W + scale * B @ A.
_OTHER_KINDS = """
    use_dora use_qalora use_bdlora lora_bias layer_replication target_parameters trainable_token_indices
    alora_invocation_tokens arrow_config kasa_config monteclora_config
"""


class Adapter:
    def __init__(self, folder: Path) -> None:
        self.folder, self.config = folder, Config(read_document(folder / ADAPTER_CONFIG))
        with within(folder / ADAPTER_CONFIG):
            self.config.require(peft_type="LORA")
            self.config.refuse(*_OTHER_KINDS.split())
            if (start := self.config.values.get("init_lora_weights", True)) not in (
                True,
                False,
                None,
                "gaussian",
                "eva",
                "orthogonal",
            ):
                raise SourceError(
                    f"init_lora_weights = {start!r:.40} changes the base too; save it as a plain LoRA"
                )

    def merged(self, base: Mapping[str, Weight], *, has_conv1d: bool, notes: list[str]) -> dict[str, Weight]:
        """With `has_conv1d`, the modules named `c_*` store [in, out], as GPT-2's do."""
        path = next(
            filter(Path.exists, (self.folder / name for name in ADAPTER_FILES)),
            self.folder / ADAPTER_FILES[0],
        )
        own, weights = unwrapped(read_weights(path), notes), dict(base)
        factors: dict[str, dict[str, Weight]] = {}
        copies, trained_apart = {}, tuple(map(str, self.config.typed("modules_to_save", list, [])))
        for name, weight in own.items():
            if match := _FACTOR.fullmatch(name):
                factors.setdefault(match[1], {})[match[3]] = weight
            elif (plain := _SAVED_WHOLE.sub(".", name)).rpartition(".")[0].endswith(trained_apart):
                copies[plain] = weight
            elif ".original_module." not in name:
                # This is the base's own tensor, so a head that is tied to it changes too.
                weights[_place(plain, weights)] = weight

        changed = [*copies, *(f"{module}.weight" for module in factors)]
        if any(name == _HEAD or _EMBEDDING.search(name) for name in changed):
            self.config.refuse("ensure_weight_tying")
            # PEFT adapts a tied embedding and head each by itself.
            weights.update(
                (_HEAD, weights[name]) for name in base if _EMBEDDING.search(name) and _HEAD not in weights
            )
        weights |= {_place(name, weights): weight for name, weight in copies.items()}
        for module, pair in factors.items():
            name = _place(f"{module}.weight", weights)
            is_transposed = bool(_EMBEDDING.search(name)) or (has_conv1d and ".c_" in name)
            weights[name] = self._with_update(module, weights[name], pair, is_transposed)
        notes.append(f"merged a LoRA adapter into {len(factors)} matrices")
        return weights

    def _with_update(
        self, module: str, weight: Weight, pair: Mapping[str, Weight], is_transposed: bool
    ) -> Weight:
        shapes = {name: factor.shape for name, factor in pair.items()}
        rank, (outputs, inputs) = (
            next(iter(pair.values())).height,
            (weight.height, weight.width)[:: -1 if is_transposed else 1],
        )
        rank = pair["A"].height if "A" in pair else rank
        if shapes != {"A": (rank, inputs), "B": (outputs, rank)} or not rank:
            raise SourceError(
                f"the adapter's factors for '{module}' do not fit this base: {shapes} on {weight.shape}"
            )
        scale = self._alpha(module) / (rank**0.5 if self.config.flag("use_rslora", False) else rank)

        def read(start: int, stop: int) -> Floats:
            a, b = pair["A"].numpy(), pair["B"]
            update = a[:, start:stop].T @ b.numpy().T if is_transposed else b.read(start, stop) @ a
            merged: Floats = weight.read(start, stop) + scale * update
            return merged

        return Weight(weight.name, weight.shape, read)

    def _alpha(self, module: str) -> float:
        patterns = Config(self.config.typed("alpha_pattern", dict, {}))
        for pattern in patterns.values:
            try:
                if plain_name(pattern) == module or re.fullmatch(rf"(.*\.)?({pattern})", module):
                    return patterns.number(pattern)
            except re.error as error:
                raise SourceError(
                    f"alpha_pattern has {pattern!r:.60}, which is not a pattern: {error}"
                ) from None
        return self.config.number("lora_alpha", 8)


def embedding_height(weights: Mapping[str, Weight]) -> int | None:
    return next((weight.height for name, weight in weights.items() if _EMBEDDING.search(name)), None)


def _place(name: str, weights: Mapping[str, Weight]) -> str:
    """A base may have been saved without the prefix that the adapter knows it by."""
    for candidate in (name, name.partition(".")[2]):
        if candidate in weights or candidate == _HEAD:
            return candidate
    raise SourceError(f"the adapter has '{name}', which its base lacks")
