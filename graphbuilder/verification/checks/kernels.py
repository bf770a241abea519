"""Our CPU kernels against onnxruntime's own, on which the other checks prove the file."""

import numpy as np

from graphbuilder.verification.checks.definition import Finding, check, worst_of
from graphbuilder.verification.context import VerifyContext
from graphbuilder.verification.metrics import products
from graphbuilder.verification.under_test.base import Mode, Trace

_DECODE_STEPS = 9
# Both kinds of kernel round a quantized product's activations. Ours may lose this many times as much.
ROUNDING_MARGIN = 3
# A model that magnifies rounding past this would hide a faulty kernel.
MOST_ROUNDING = 0.15
# Attention in 16 bits may lose this many times a float model's tolerance, and never more than the second.
_NARROW_MARGIN, _MOST_NARROWING = 25, 0.05
NARROW_DETAIL = "attention in 16 bits against fp32, with nothing else rounded"


def has_kernels(context: VerifyContext) -> bool:
    """Every other check of a packed folder runs on our kernels, so only their rounding is left."""
    return context.traits.rounds_on_our_kernels if context.model.library else context.options.native_kernels


def narrows_attention(context: VerifyContext) -> bool:
    return has_kernels(context) and context.traits.rounds_on_our_kernels


def narrow_tolerance(context: VerifyContext) -> float:
    return min(_NARROW_MARGIN * context.self_tolerance, _MOST_NARROWING)


@check("kernels", applies=has_kernels)
def kernels(context: VerifyContext) -> Finding:
    if context.model.library:
        return products_alone(context)
    exact = _run(context, Mode.EXACT)

    def unrounded(mode: Mode) -> Finding:
        error = _run(context, mode).error_from(exact, *context.near_ties([context.sample.short]))
        return Finding(error, context.self_tolerance, "graphbuilder's kernels against onnxruntime's")

    if not context.traits.rounds_on_our_kernels:
        return unrounded(Mode.NATIVE)
    rounding, error = (_typical_error(context, mode, exact) for mode in (Mode.AS_SHIPPED, Mode.NATIVE))
    # For some formats onnxruntime rounds nothing, which leaves no measure of what rounding may cost.
    if context.traits.keeps_codes or not 0 < ROUNDING_MARGIN * rounding <= MOST_ROUNDING:
        return worst_of([products_alone(context), unrounded(Mode.NATIVE_EXACT)])
    detail = (
        f"graphbuilder's kernels against unrounded activations, from which onnxruntime's are {rounding:.2g}"
    )
    return Finding(error, max(ROUNDING_MARGIN * rounding, context.self_tolerance), detail)


@check("narrow attention", applies=narrows_attention)
def narrow_attention(context: VerifyContext) -> Finding:
    error = _typical_error(context, Mode.NARROW_ATTENTION, _run(context, Mode.EXACT))
    return Finding(error, narrow_tolerance(context), NARROW_DETAIL)


def products_alone(context: VerifyContext) -> Finding:
    """Holds each kind of quantized product to float64, outside a model that could magnify rounding."""
    own = max(
        products.worst_product(path, context.model.library) for path in context.model.graph_files().values()
    )
    error, name = max(context.world.exchange("comparing products", own))
    return Finding(error, products.TOLERANCE, f"each kind of quantized product alone, such as {name}")


def _prompt_length(context: VerifyContext) -> int:
    length = len(context.sample.short)
    return length - (min(_DECODE_STEPS, length // 2) if context.traits.has_cache else 0)


def _run(context: VerifyContext, mode: Mode) -> Trace:
    """The sample as a prompt, and then some steps of one token."""
    row = context.sample.short
    return context.feed(row, range(_prompt_length(context), len(row) + 1), mode)


def _typical_error(context: VerifyContext, mode: Mode, exact: Trace) -> float:
    """The error of the median token, over its length, in the prompt or in the decode steps.

    A model can magnify a single token's rounding without limit. NaN counts as infinite.
    """
    sizes = np.linalg.norm(expected := exact.outputs.astype(np.float64), axis=1)
    errors = np.linalg.norm(_run(context, mode).outputs - expected, axis=1) / np.where(sizes, sizes, 1)
    errors, is_prompt = (
        np.nan_to_num(errors, nan=np.inf, posinf=np.inf),
        exact.positions < _prompt_length(context),
    )
    return max(float(np.median(errors[phase])) for phase in (is_prompt, ~is_prompt) if phase.any())
