"""Chooses the inputs of the trials."""

from collections.abc import Sequence
from dataclasses import replace
from importlib.resources import files
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from graphbuilder.core.errors import InputError
from graphbuilder.core.manifest import ModelSpec
from graphbuilder.core.specs import AttentionSpec, DecoderSpec
from graphbuilder.runtime.tokenizer import load_tokenizer
from graphbuilder.verification.reference_rotary import rotate
from graphbuilder.verification.subjects import Row
from graphbuilder.verification.trials import FAR_TOKENS, TRIAL_TOKENS, Far, Plan

# Enough for a steady KL divergence.
QUANTIZED_TOKENS = 256
# The seeded cache holds no more numbers than this, which is 2 GiB in float32.
MAX_SEEDED_NUMBERS = 1 << 29


def natural_text(folder: Path | None, vocab_size: int) -> list[int] | None:
    """Our sample of English as token ids, if the folder has a tokenizer that suits the model."""
    text = files(__package__).joinpath("sample.txt").read_text(encoding="utf-8")
    try:
        ids = load_tokenizer(folder).encode(text, chat=False) if folder else []
    except InputError:
        return None
    return ids if len(ids) >= QUANTIZED_TOKENS and max(ids) < vocab_size else None


def token_rows(vocab_size: int, text: list[int] | None, length: int) -> tuple[Row, Row]:
    ids = np.array(text) if text else np.random.default_rng(0).integers(0, vocab_size, 2 * QUANTIZED_TOKENS)
    return ids[:length], ids[-TRIAL_TOKENS:][:length]


def plan_for(spec: ModelSpec, text: list[int] | None, *, quantized: bool, free_batches: bool = True) -> Plan:
    if isinstance(spec, DecoderSpec):
        length = min(QUANTIZED_TOKENS if quantized else TRIAL_TOKENS, spec.max_length)
        return Plan(*token_rows(spec.vocab_size, text, length), True, True, free_batches)
    shape = (2, min(TRIAL_TOKENS, spec.max_length), spec.hidden_size)
    row, other = np.random.default_rng(0).standard_normal(shape, np.float32)
    return Plan(row, other, spec.causal, spec.causal or spec.context_size is not None, free_batches)


def cached_layers(spec: ModelSpec) -> Sequence[AttentionSpec]:
    if isinstance(spec, DecoderSpec):
        return spec.layers
    return [spec] if isinstance(spec, AttentionSpec) and spec.causal else []


def with_far_trial(plan: Plan, spec: ModelSpec, memory: NDArray[np.float32]) -> Plan:
    """Moves the end of the plan's row to the cache's last slots, or as far out as memory allows.

    `memory` [layers, 2, kv_heads, tokens, head_dim] is the row's own keys, before rotary, and values.
    The cache is filled with copies of them, the last one turned to where it stands. Random numbers would not
    do: a trained model that finds nothing familiar to attend to magnifies every rounding error.
    """
    layers, told = cached_layers(spec), len(plan.short) - FAR_TOKENS
    if not layers or told < 1:
        return plan
    # The reference also holds one layer's scores, several times over and in float64.
    per_token = max(memory[..., 0, :].size, 16 * FAR_TOKENS * layers[0].heads)
    start = max(min(spec.max_length, MAX_SEEDED_NUMBERS // per_token) - FAR_TOKENS, told)
    order = np.concatenate([np.arange(start - told) % told, told + np.arange(told)])

    def past(index: int) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        (keys, values), rotary = memory[index, :, :, :told], layers[index].rotary
        turned = [rotate(rotary, keys.astype(np.float64), at) if rotary else keys for at in (0, start - told)]
        return np.concatenate(turned, 1, dtype=np.float32).take(order, axis=1), values.take(
            order % told, axis=1
        )

    return replace(plan, far=Far(start, past, plan.short[told:]))
