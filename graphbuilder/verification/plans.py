"""Chooses the inputs of the trials."""

from importlib.resources import files
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from graphbuilder.core.errors import InputError
from graphbuilder.core.manifest import ModelSpec
from graphbuilder.core.specs import AttentionSpec, BlockSpec, DecoderSpec
from graphbuilder.runtime.tokenizer import load_tokenizer
from graphbuilder.verification.subjects import Row, Seed
from graphbuilder.verification.trials import FAR_TOKENS, TRIAL_TOKENS, Plan

# Enough for a steady KL divergence.
QUANTIZED_TOKENS = 256
# The seeded cache holds no more numbers than this, which is 2 GiB in float32.
MAX_SEEDED_NUMBERS = 1 << 29
_SEED_PERIOD = 251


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
    length = min(TRIAL_TOKENS, spec.max_length)
    if isinstance(spec, DecoderSpec):
        row, other = token_rows(
            spec.vocab_size, text, min(QUANTIZED_TOKENS, spec.max_length) if quantized else length
        )
        return Plan(row, other, True, True, free_batches, *_far(spec.layers, spec.max_length))
    row, other = np.random.default_rng(0).standard_normal((2, length, spec.hidden_size), np.float32)
    stateful = spec.causal or spec.context_size is not None
    if isinstance(spec, BlockSpec) or not spec.causal:
        return Plan(row, other, spec.causal, stateful, free_batches)
    return Plan(row, other, True, stateful, free_batches, *_far((spec,), spec.max_length))


def _far(layers: tuple[AttentionSpec, ...], max_length: int) -> tuple[int | None, Seed | None]:
    """A past that ends just before the cache's last slots, or as far out as memory allows."""
    per_token = sum(2 * layer.kv_heads * layer.head_dim for layer in layers)
    # The reference also holds one layer's scores, several times over and in float64.
    per_token = max(per_token, 16 * FAR_TOKENS * layers[0].heads)
    length = min(max_length, MAX_SEEDED_NUMBERS // per_token) - FAR_TOKENS
    if length < 1:
        return None, None

    def past(index: int) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        # A short pattern, repeated: independent values would average out to nothing and hide faults.
        shape = (2, layers[index].kv_heads, _SEED_PERIOD, layers[index].head_dim)
        pattern = np.random.default_rng(index).integers(-16, 17, shape).astype(np.float32) / 32
        keys, values = pattern.take(np.arange(length) % _SEED_PERIOD, axis=2)
        return keys, values

    return length, past
