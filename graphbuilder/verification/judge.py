"""Turns what the trials gave into named checks."""

from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from graphbuilder.core.options import Quantization
from graphbuilder.core.source import Source
from graphbuilder.core.specs import DecoderSpec
from graphbuilder.verification.expectations import (
    Expected,
    as_quantized,
    distribution_shift,
    expect,
    transformers_logits,
)
from graphbuilder.verification.report import (
    ROUNDED_ACTIVATIONS_TOLERANCE,
    TOLERANCES,
    Check,
    Report,
    StepError,
    relative_error,
)
from graphbuilder.verification.subjects import CannotRunError, Extras
from graphbuilder.verification.trials import FAR_TOKENS, Far, Observations, Plan

# Mean KL divergences that rounding alone does not reach, even in a very small model.
_KL_LIMITS = {"int8": 0.05, "int4": 1.0}
_TRANSFORMERS_TOLERANCE = 5 * TOLERANCES["fp32"]


@dataclass(frozen=True)
class Case:
    """Everything about a subject that its judgement needs. Without a `source`, `no_source` says why."""

    plan: Plan
    tolerance: float
    source: Source | None
    no_source: str = ""
    extras: Extras = field(default_factory=Extras)
    quantize: Quantization | None = None
    natural_text: bool = False
    # Another tool's graph: its rounding is not ours to reproduce, and its cache may have its own layout.
    foreign: bool = False
    # The checkpoint, if transformers is to be asked too.
    transformers: Path | None = None

    @property
    def names(self) -> list[str]:
        """The numerical checks that apply."""
        causal = self.plan.causal
        applies = {
            "prefill": True,
            "decode": self.plan.stateful,
            "layers": True,
            "chunking": causal,
            "batching": True,
            "causality": causal,
            "far positions": causal,
            "last slot": causal,
            "finite": True,
            "quantization": self.quantize is not None,
            "transformers": self.transformers is not None,
        }
        return [name for name, wanted in applies.items() if wanted]

    def all_skipped(self, reason: str) -> list[Check]:
        return [Check(name, "skipped", reason) for name in self.names]


class Judge:
    """Works out what the main row should give at once, since the far trial is made from that."""

    def __init__(self, case: Case) -> None:
        self._case, self._seen = case, Observations()
        self.near: Expected | None = None
        self._far: Expected | None = None
        self._exact: Expected | None = None
        self._steps: list[StepError] = []
        self._far_steps: list[StepError] = []
        self._shift: dict[str, float] | None = None
        if (source := case.source) is None:
            return
        self._expect = partial(expect, source.spec, as_quantized(source, case.quantize), extras=case.extras)
        if not (case.foreign and case.quantize):
            self.near = self._expect(case.plan.row)
        if case.quantize and isinstance(source.spec, DecoderSpec):
            self._exact = expect(source.spec, source.weights, case.plan.row, case.extras)

    def report(self, path: Path, structure: list[Check], seen: Observations, far: Far | None) -> Report:
        self._seen = seen
        if self.near:
            self._steps = self.near.errors(seen.pieces)
        if far:
            self._far = self._expect(far.row, start=far.start, past=far.past)
            self._far_steps = self._far.errors(seen.far_pieces)
        checks = [self._check(name) for name in self._case.names]
        failed = {check.name for check in checks if check.status == "failed"}
        wrong = [step for step in self._steps if step.error > self._case.tolerance and "layers" in failed]
        if not wrong and failed & {"far positions", "last slot"} and "prefill" not in failed:
            wrong = [step for step in self._far_steps if step.error > self._far_tolerance]
        divergence = None
        if wrong:
            divergence = max(
                (s for s in wrong if (s.layer, s.step) == (wrong[0].layer, wrong[0].step)), key=_size
            )
        elif "prefill" in failed and self._steps and checks[0].error and not self._case.foreign:
            divergence = StepError(
                None, None, "head" if self._case.plan.row.ndim == 1 else "output", checks[0].error
            )
        return Report(str(path), (*structure, *checks), divergence, tuple(self._steps), self._shift)

    def _check(self, name: str) -> Check:
        trial = {"last slot": "far positions", "transformers": "prefill"}.get(name, name)
        if trial in self._seen.failed:
            return Check(name, "failed", self._seen.failed[trial])
        try:
            if trial in self._seen.skipped:
                raise CannotRunError(self._seen.skipped[trial])
            return Check.measured(name, *getattr(self, f"_{name.replace(' ', '_')}")())
        except CannotRunError as reason:
            return Check(name, "skipped", str(reason))

    # Each of these gives an error, its tolerance, and what was compared.

    def _prefill(self) -> tuple[float, float, str]:
        error = relative_error(self._outputs("prefill")[0], self._reference().outputs)
        return error, self._case.tolerance, f"{len(self._case.plan.row)} tokens against the float64 reference"

    def _decode(self) -> tuple[float, float, str]:
        (outputs,) = self._outputs("decode")
        what = (
            "one token at a time after a prompt" if self._case.plan.causal else "a second step on one context"
        )
        return relative_error(outputs, self._reference().outputs[: len(outputs)]), self._case.tolerance, what

    def _layers(self) -> tuple[float, float, str]:
        self._reference()
        if not self._steps:
            raise CannotRunError("the graph shows nothing of its inside")
        if self._cache_is_opaque():
            raise CannotRunError("its logits are right, so its cache has a layout of its own")
        worst = max(self._steps, key=_size)
        return worst.error, self._case.tolerance, f"{len(self._steps)} steps inside the model"

    def _chunking(self) -> tuple[float, float, str]:
        whole = self._outputs("prefill")[0]
        error = max(relative_error(cut, whole[: len(cut)]) for cut in self._outputs("chunking"))
        return error, self._case.tolerance, "whole against chunked against token by token"

    def _batching(self) -> tuple[float, float, str]:
        alone, *batches = self._outputs("batching")
        error = min(relative_error(batch, alone) for batch in batches)
        return error, self._case.tolerance, "a ragged batch against each row alone"

    def _causality(self) -> tuple[float, float, str]:
        # Both runs do the same arithmetic on the same numbers, so no precision excuses a difference.
        tolerance = (
            TOLERANCES["fp32"] if not (self._case.foreign and self._case.quantize) else self._case.tolerance
        )
        changed, original = self._outputs("causality")
        return relative_error(changed, original), tolerance, "later tokens leave earlier outputs alone"

    def _far_positions(self) -> tuple[float, float, str]:
        self._reference()
        if self._far is None:
            raise CannotRunError("the context is too short to have any")
        start = self._far.start
        if self._cache_is_opaque():
            raise CannotRunError("its cache has a layout of its own, so it cannot be seeded")
        error = relative_error(self._outputs("far positions")[0], self._far.outputs)
        return error, self._far_tolerance, f"positions {start} to {start + FAR_TOKENS - 1}, on a seeded cache"

    def _last_slot(self) -> tuple[float, float, str]:
        self._far_positions()
        assert self._case.source is not None and self._far is not None
        end, limit = self._far.start + FAR_TOKENS, self._case.source.spec.max_length
        if end < limit:
            raise CannotRunError(f"seeding all {limit} slots would take too much memory; {end} were seeded")
        error = max((step.error for step in self._far_steps), default=np.inf)
        return error, self._far_tolerance, f"what every layer computes and caches up to slot {limit - 1}"

    def _finite(self) -> tuple[float, float, str]:
        outputs = [output for trial in self._seen.outputs.values() for output in trial]
        if not outputs:
            raise CannotRunError("no trial ran")
        bad = sum(int(np.count_nonzero(~np.isfinite(output))) for output in outputs)
        return bad, 0, f"NaN or infinity among {sum(output.size for output in outputs):,} outputs"

    def _quantization(self) -> tuple[float, float, str]:
        (logits,) = self._outputs("quantization")
        if self._exact is None or self._case.quantize is None:
            error = relative_error(logits, self._reference().outputs)
            return (
                error,
                ROUNDED_ACTIVATIONS_TOLERANCE,
                "as it ships, against the reference with rounded weights",
            )
        if logits.shape != self._exact.outputs.shape:
            return np.inf, 0, "the logits have another shape than the source's"
        shift = self._shift = distribution_shift(logits, self._exact.outputs)
        tokens = f"{len(logits)} {'tokens of English' if self._case.natural_text else 'random tokens'}"
        agreement = f"top-1 agrees on {shift['top1_agreement']:.1%}"
        detail = f"KL divergence from the unquantized reference over {tokens}; {agreement}"
        return shift["kl_divergence"], _KL_LIMITS[self._case.quantize], detail

    def _transformers(self) -> tuple[float, float, str]:
        assert self._case.transformers is not None
        theirs = transformers_logits(self._case.transformers, self._case.plan.row)
        if self._exact:
            return (
                relative_error(self._exact.outputs, theirs),
                _TRANSFORMERS_TOLERANCE,
                "our reference against it",
            )
        tolerance = max(self._case.tolerance, _TRANSFORMERS_TOLERANCE)
        return (
            relative_error(self._outputs("prefill")[0], theirs),
            tolerance,
            "the graph against it, in float32",
        )

    @property
    def _far_tolerance(self) -> float:
        """A float32 sum over n keys may be off by n roundings. So may other tools' float32 rotary angles."""
        roundings = (self._far.start if self._far else 0) * (2 if self._case.foreign else 1)
        return self._case.tolerance + roundings * float(np.finfo(np.float32).eps)

    def _cache_is_opaque(self) -> bool:
        tolerance = self._case.tolerance
        differs = self._case.foreign and any(step.error > tolerance for step in self._steps)
        return differs and all(self._check(name).status == "passed" for name in ("prefill", "decode"))

    def _outputs(self, trial: str) -> list[np.ndarray]:
        if trial not in self._seen.outputs:
            raise CannotRunError(f"the {trial} trial did not run")
        return self._seen.outputs[trial]

    def _reference(self) -> Expected:
        if self.near is None:
            raise CannotRunError(
                self._case.no_source or "another tool quantized it; see the quantization check"
            )
        return self.near


def _size(step: StepError) -> float:
    return step.error
