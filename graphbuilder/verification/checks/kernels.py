"""Our CPU kernels against onnxruntime's own, on which the other checks prove the file."""

import numpy as np

from graphbuilder.reference.interface import Array
from graphbuilder.verification.checks.definition import Finding, check
from graphbuilder.verification.context import VerifyContext
from graphbuilder.verification.under_test import Mode, Trace

_DECODE_STEPS = 9
# Both kinds of kernel round a quantized product's activations. Ours may lose this many times as much.
_ROUNDING_MARGIN = 3


@check("kernels", applies=lambda context: context.options.native_kernels)
def kernels(context: VerifyContext) -> Finding:
    row = context.sample.short
    steps = min(_DECODE_STEPS, len(row) // 2) if context.traits.has_cache else 0
    cuts = range(len(row) - steps, len(row) + 1)
    exact = context.feed(row, cuts)
    if not context.traits.bits:
        error = context.feed(row, cuts, Mode.NATIVE).error_from(exact, *context.near_ties([row]))
        return Finding(error, context.self_tolerance, "graphbuilder's kernels against onnxruntime's")
    stock, native = (
        _token_errors(context.feed(row, cuts, mode), exact) for mode in (Mode.AS_SHIPPED, Mode.NATIVE)
    )
    # A model can magnify one token's rounding without limit, so the prompt and the decode steps each go by
    # their median token.
    phases = [phase for phase in (exact.positions < cuts[0], exact.positions >= cuts[0]) if phase.any()]
    error, rounding = (max(float(np.median(errors[phase])) for phase in phases) for errors in (native, stock))
    detail = (
        f"graphbuilder's kernels against unrounded activations, from which onnxruntime's are {rounding:.2g}"
    )
    return Finding(error, max(_ROUNDING_MARGIN * rounding, context.self_tolerance), detail)


def _token_errors(trace: Trace, exact: Trace) -> Array:
    """The length of each token's error, over that of its exact outputs. NaN counts as infinite."""
    sizes = np.linalg.norm(exact.outputs.astype(np.float64), axis=1)
    errors = np.linalg.norm(trace.outputs.astype(np.float64) - exact.outputs, axis=1) / np.where(
        sizes, sizes, 1
    )
    return np.asarray(np.nan_to_num(errors, nan=np.inf, posinf=np.inf))
