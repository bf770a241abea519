"""Merges a PEFT LoRA adapter into its base weights, a few rows at a time as they are read."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from graphbuilder.checkpoint.config import Config
from graphbuilder.checkpoint.documents import read_document, within
from graphbuilder.checkpoint.keys import Keys
from graphbuilder.checkpoint.tensors import ADAPTER_FILES, read_weights
from graphbuilder.checkpoint.wrappers import plain_name, unwrapped
from graphbuilder.core.weights import Floats, Weight
from graphbuilder.util.errors import SourceError

ADAPTER_CONFIG = "adapter_config.json"
_HEAD = "lm_head.weight"
# PEFT's tasks that put a new head on a base, and those heads' modules.
_CLASSIFIERS = {"SEQ_CLS": "ForSequenceClassification", "TOKEN_CLS": "ForTokenClassification"}
_NEW_HEAD = re.compile(r"(classifier|pre_classifier|score)\.")
_EMBEDDING = re.compile(r"(^|\.)(embed_tokens|wte|word_embeddings)\.weight$")
_FACTOR = re.compile(r"(.+)\.lora_(embedding_)?([AB])(?:\.default)?(?:\.weight)?")
_SAVED_WHOLE = re.compile(r"\.(base_layer|modules_to_save(\.default)?)\.")
# PEFT wraps a module of stacked experts once for each of these parameters that it adapts, in this order.
_EXPERTS = re.compile(r"(.+\.experts)((?:\.base_layer)*)")
_EXPERT_PARAMETERS = ("gate_up_proj", "down_proj")
# Any other way to start training changes the base's weights too.
_PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal")
KEYS = Keys(
    honoured="""
        peft_type base_model_name_or_path revision peft_version r lora_alpha alpha_pattern rank_pattern
        use_rslora target_modules target_parameters exclude_modules layers_to_transform layers_pattern bias
        fan_in_fan_out modules_to_save init_lora_weights ensure_weight_tying task_type
    """,
    harmless="""
        auto_mapping inference_mode lora_dropout runtime_config megatron_config megatron_core
        qalora_group_size velora_config loftq_config eva_config corda_config astra_config lora_ga_config
    """,
    # Each of these makes the result other than W + scale * B @ A.
    refused="""
        use_dora use_qalora use_bdlora lora_bias layer_replication trainable_token_indices
        alora_invocation_tokens arrow_config kasa_config monteclora_config
    """,
)


class Adapter:
    def __init__(self, folder: Path, notes: list[str]) -> None:
        self.folder, self.config, self._notes = folder, Config(read_document(folder / ADAPTER_CONFIG)), notes
        with within(folder / ADAPTER_CONFIG):
            self.config.require(peft_type="LORA")
            KEYS.check(self.config, ADAPTER_CONFIG, notes)
            if (start := self.config.values.get("init_lora_weights")) not in _PLAIN_STARTS:
                raise SourceError(
                    f"init_lora_weights = {start!r:.40} changes the base too; save it as a plain LoRA"
                )

    def merged(self, base: Mapping[str, Weight], model_type: object) -> dict[str, Weight]:
        """The base's weights with the updates added.

        The factors of stacked experts are only put beside them, for `experts.py` to add.
        """
        paths = [self.folder / name for name in ADAPTER_FILES]
        own = unwrapped(read_weights(next(filter(Path.exists, paths), paths[0])), self._notes)
        weights = dict(base)
        factors: dict[str, dict[str, Weight]] = {}
        # The modules that store [in, out]: tables, and GPT-2's Conv1D.
        transposed = set()
        copies, trained_apart = {}, tuple(map(str, self.config.typed("modules_to_save", list, [])))
        for name, weight in own.items():
            if match := _FACTOR.fullmatch(name):
                factors.setdefault(match[1], {})[match[3]] = weight
                if match[2] or (model_type == "gpt2" and ".c_" in name):
                    transposed.add(match[1])
            elif ".original_module." in name:
                continue
            elif (plain := _SAVED_WHOLE.sub(".", name)).rpartition(".")[0].endswith(
                trained_apart
            ) or _NEW_HEAD.match(plain):
                copies[plain] = weight
            else:
                # This is the base's own tensor, so a head that is tied to it changes too.
                weights[_place(plain, weights)] = weight

        changed = [*copies, *(f"{module}.weight" for module in factors)]
        if any(name == _HEAD or _EMBEDDING.search(name) for name in changed):
            self.config.refuse("ensure_weight_tying")
            # PEFT adapts a tied embedding and head each by itself.
            weights.update(
                (_HEAD, weights[name]) for name in base if _EMBEDDING.search(name) and _HEAD not in weights
            )
        weights |= {name if _NEW_HEAD.match(name) else _place(name, weights): w for name, w in copies.items()}
        for module, pair in factors.items():
            if pair.keys() != {"A", "B"} or not pair["A"].height:
                raise SourceError(f"the adapter lacks one of the two factors for '{module}'")
            if match := _EXPERTS.fullmatch(module):
                weights |= self._expert_factors(match[1], match[2].count("."), pair, model_type, weights)
            else:
                name = _place(f"{module}.weight", weights)
                weights[name] = self._with_update(module, weights[name], pair, module in transposed)
        self._notes.append(f"merged a LoRA adapter into {len(factors)} matrices")
        return weights

    def head_settings(self, merged: Mapping[str, Weight]) -> dict[str, Any]:
        """The keys of config.json for a classifier that only the adapter has."""
        architecture = _CLASSIFIERS.get(self.config.typed("task_type", str, ""))
        heads = (merged.get(f"{name}.weight") for name in ("classifier.out_proj", "classifier", "score"))
        if not (architecture and (head := next(filter(None, heads), None))):
            return {}
        own = read_document(path) if (path := self.folder / "config.json").exists() else {}
        names = {"id2label": own["id2label"]} if "id2label" in own else {}
        return {"architectures": [architecture], "num_labels": head.height, **names}

    def _with_update(
        self, module: str, weight: Weight, pair: Mapping[str, Weight], is_transposed: bool
    ) -> Weight:
        a, b, rank = pair["A"], pair["B"], pair["A"].height
        outputs, inputs = (weight.width, weight.height) if is_transposed else (weight.height, weight.width)
        if (a.shape, b.shape) != ((rank, inputs), (outputs, rank)):
            raise SourceError(
                f"the adapter's factors for '{module}' do not fit this base: "
                f"{a.shape} and {b.shape} on {weight.shape}"
            )
        scale = self._scale(module, rank)

        def read(start: int, stop: int) -> Floats:
            update = (
                a.numpy()[:, start:stop].T @ b.numpy().T if is_transposed else b.read(start, stop) @ a.numpy()
            )
            merged: Floats = weight.read(start, stop) + scale * update
            return merged

        return Weight(weight.name, weight.shape, read)

    def _expert_factors(
        self,
        module: str,
        depth: int,
        pair: Mapping[str, Weight],
        model_type: object,
        base: Mapping[str, Weight],
    ) -> dict[str, Weight]:
        """A and the scaled B, named for their parameter. `depth` counts PEFT's wrappers from outside."""
        targets = tuple(f".{target}" for target in self.config.typed("target_parameters", list, []))
        adapted = [name for name in _EXPERT_PARAMETERS if f".{module}.{name}".endswith(targets)]
        if depth >= len(adapted) or f"{module}.{adapted[-1 - depth]}.lora_A" in base:
            raise SourceError(f"target_parameters does not name one parameter for the factors of '{module}'")
        version = self.config.typed("peft_version", str, "")
        if model_type != "gpt_oss" and re.match(r"0\.(1[78]\.|19\.0)", version):
            raise SourceError(
                f"peft_version = {version!r:.20} transposes the experts' factors; merge them in PEFT"
            )
        parameter, b = f"{module}.{adapted[-1 - depth]}", pair["B"]
        rank = Config(self.config.typed("rank_pattern", dict, {}))
        scale = self._scale(parameter, int(_for_module(rank, parameter, self.config.integer("r", 8))))
        scaled = Weight(b.name, b.shape, lambda start, stop: b.read(start, stop) * np.float32(scale))
        return {f"{parameter}.lora_A": pair["A"], f"{parameter}.lora_B": scaled}

    def _scale(self, module: str, rank: int) -> float:
        patterns = Config(self.config.typed("alpha_pattern", dict, {}))
        alpha = _for_module(patterns, module, self.config.number("lora_alpha", 8))
        return alpha / (math.sqrt(rank) if self.config.flag("use_rslora", False) else rank)


def _for_module(patterns: Config, module: str, default: float) -> float:
    """The number under the first of PEFT's patterns that matches the module."""
    for pattern in patterns.values:
        try:
            if plain_name(pattern) == module or re.fullmatch(rf"(.*\.)?({pattern})", module):
                return patterns.number(pattern)
        except re.error as error:
            raise SourceError(f"the adapter has {pattern!r:.60}, which is not a pattern: {error}") from None
    return default


def embedding_height(weights: Mapping[str, Weight]) -> int | None:
    return next((weight.height for name, weight in weights.items() if _EMBEDDING.search(name)), None)


def _place(name: str, weights: Mapping[str, Weight]) -> str:
    """The base's name for an adapter's weight. Either may have been saved without the base model's prefix."""
    names = (name, name.replace(".mlp.", ".block_sparse_moe."))
    for candidate in (each for whole in names for each in (whole, whole.partition(".")[2])):
        if candidate in weights or candidate == _HEAD:
            return candidate
    if len(prefixed := [key for key in weights if key.partition(".")[2] in names]) == 1:
        return prefixed[0]
    raise SourceError(f"the adapter has '{name}', which its base lacks")
