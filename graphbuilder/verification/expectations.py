"""What the reference expects of the trials, at the outputs and at every step inside."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphbuilder.core.manifest import ModelSpec
from graphbuilder.core.options import Quantization
from graphbuilder.core.quantization import SCHEMES, mlp_mode, quantize, values_mode, vocabulary_modes
from graphbuilder.core.source import Source
from graphbuilder.core.specs import AttentionSpec, DecoderSpec
from graphbuilder.core.weights import Weight, Weights
from graphbuilder.runtime.sessions import summary
from graphbuilder.verification import reference
from graphbuilder.verification.reference import AttentionSteps, Doubles, LayerSteps
from graphbuilder.verification.report import StepError, relative_error
from graphbuilder.verification.subjects import (
    CONTEXT_TOKENS,
    CannotRunError,
    Extras,
    Piece,
    Row,
    Seed,
    by_token,
)

# In the order of blame. Wrong values in the cache mean a wrong write; wrong keys alone, a wrong turn.
_STEPS = {
    "embedding": "embedding",
    "q": "projection",
    "k": "projection",
    "v": "projection",
    "values": "cache",
    "keys": "rotary",
    "probabilities": "attention",
    "attended": "attention",
    "output": "output projection",
    "mlp": "MLP",
}


@dataclass
class Expected:
    """One sequence, from position `start`. `inside` maps a layer and a step to [tokens, channels]."""

    start: int = 0
    outputs: Doubles = field(default_factory=lambda: np.zeros(0))
    inside: dict[tuple[int | None, str], NDArray[Any]] = field(default_factory=dict)
    # Each layer's keys before rotary, and its values.
    memory: list[NDArray[np.float32]] = field(default_factory=list)

    def record(self, layer: int, steps: AttentionSteps, **others: Doubles) -> None:
        found = {name: getattr(steps, name) for name in ("q", "k", "v", "attended", "output")}
        found |= {"keys": by_token(steps.keys), "values": by_token(steps.values), **others}
        self.inside |= {(layer, name): values.astype(np.float32) for name, values in found.items()}
        self.memory.append(np.array([steps.unturned, steps.values], np.float32))

    def errors(self, pieces: Sequence[Piece]) -> list[StepError]:
        """Each rank's worst error at each step, in the order in which the model computes them."""
        worst: dict[tuple[int, int, int], StepError] = {}
        for piece in pieces:
            whole = self.inside.get((piece.layer, piece.step))
            if whole is None or not len(piece.positions):
                continue
            channels = slice(piece.first_channel, piece.first_channel + piece.values.shape[1])
            expected = whole[piece.positions - self.start, channels]
            # Against the whole step's size, so that a rank's small share is not held to a stricter bar.
            error = relative_error(piece.values, expected, np.abs(whole).max())
            step = _STEPS[piece.step]
            key = (
                -1 if piece.layer is None else piece.layer,
                [*_STEPS.values()].index(step),
                piece.rank or 0,
            )
            if key not in worst or error > worst[key].error:
                worst[key] = StepError(piece.rank, piece.layer, step, error)
        return [worst[key] for key in sorted(worst)]


def expect(
    spec: ModelSpec, weights: Weights, row: Row, extras: Extras, start: int = 0, past: Seed | None = None
) -> Expected:
    result = Expected(start)
    if isinstance(spec, AttentionSpec):
        mask = extras.mask(start, len(row), CONTEXT_TOKENS if spec.context_size else start + len(row))
        steps = reference.attention(
            spec,
            weights,
            row,
            context=extras.context,
            mask=mask,
            head_mask=extras.head_mask,
            past=past(0) if past else None,
        )
        result.outputs = steps.output
        result.record(0, steps, probabilities=by_token(steps.probabilities.transpose(2, 1, 0)))
        return result

    def observe(layer: int, _: int, steps: LayerSteps) -> None:
        result.record(layer, steps.attention, mlp=steps.mlp)
        result.inside.setdefault((None, "embedding"), steps.input)

    assert isinstance(spec, DecoderSpec)
    (result.outputs,) = reference.decoder(spec, weights, [row.tolist()], pasts=[past], observe=observe)
    return result


def as_quantized(source: Source, mode: Quantization | None) -> Weights:
    """The numbers that a quantized build holds, so that a fault is not mistaken for rounding loss."""

    def rounded(weight: Weight, mode: Quantization | None) -> Weight:
        if mode is None:
            return weight
        width, scheme = weight.shape[1], SCHEMES[mode]
        return replace(
            weight, read=lambda start, stop: quantize(weight.read(start, stop), scheme).values()[:, :width]
        )

    def stored(name: str, weight: Weight) -> Weight:
        if mode is None or len(weight.shape) != 2 or name == "embed_positions.weight":
            return weight
        if ".mlp." in name and isinstance(source.spec, DecoderSpec):
            return rounded(weight, mlp_mode(mode, int(name.split(".")[1]), len(source.spec.layers)))
        if name not in ("embed_tokens.weight", "lm_head.weight"):
            return rounded(weight, values_mode(mode) if name.endswith("v_proj.weight") else mode)
        parts = vocabulary_modes(mode, weight.shape[0])
        return Weight.stack(weight.name, [rounded(weight.rows(rows), how) for rows, how in parts])

    return Weights({name: stored(name, weight) for name, weight in source.weights.entries.items()})


def distribution_shift(logits: NDArray[Any], exact: NDArray[Any]) -> dict[str, float]:
    """The mean KL divergence from `exact`, and how often both have the same likeliest token."""

    def log_probabilities(x: NDArray[Any]) -> Doubles:
        shifted = x.astype(np.float64) - x.max(axis=-1, keepdims=True)
        result: Doubles = shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
        return result

    with np.errstate(invalid="ignore"):
        ours, theirs = log_probabilities(logits), log_probabilities(exact)
    return {
        "kl_divergence": float((np.exp(theirs) * (theirs - ours)).sum(axis=-1).mean()),
        "top1_agreement": float((logits.argmax(axis=-1) == exact.argmax(axis=-1)).mean()),
        "tokens": len(logits),
    }


def transformers_logits(folder: Path, row: Row) -> NDArray[np.float32]:
    """From an oracle that shares nothing with us, not even the reading of the config."""
    try:
        import torch
        import transformers
    except ImportError:
        raise CannotRunError("it needs torch and transformers installed") from None
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, trust_remote_code=False
        )
    except (ValueError, OSError) as error:
        raise CannotRunError(f"transformers cannot load the source: {summary(error):.150}") from None
    with torch.no_grad():
        return np.asarray(model(torch.tensor([row.tolist()])).logits[0].numpy())
