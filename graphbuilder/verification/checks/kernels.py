"""Our CPU kernels against onnxruntime's own, on which the other checks prove the file."""

import numpy as np

from graphbuilder.reference.interface import Array
from graphbuilder.verification import products
from graphbuilder.verification.checks.definition import Finding, check
from graphbuilder.verification.context import VerifyContext
from graphbuilder.verification.under_test import Mode, ModelUnderTest, Trace

_DECODE_STEPS = 9
# Both kinds of kernel round a quantized product's activations. Ours may lose this many times as much.
_ROUNDING_MARGIN = 3
# A model that magnifies rounding past this would hide a faulty kernel.
_MOST_TOLERANCE = 0.15


def _applies(context: VerifyContext) -> bool:
    """Every other check of a packed folder runs on our kernels, so only their rounding is left."""
    return bool(context.traits.bits) if context.model.library else context.options.native_kernels


@check("kernels", applies=_applies)
def kernels(context: VerifyContext) -> Finding:
    if context.model.library:
        return _products_alone(context)
    row = context.sample.short
    steps = min(_DECODE_STEPS, len(row) // 2) if context.traits.has_cache else 0
    cuts = range(len(row) - steps, len(row) + 1)
    exact = context.feed(row, cuts)

    def unrounded(mode: Mode) -> Finding:
        error = context.feed(row, cuts, mode).error_from(exact, *context.near_ties([row]))
        return Finding(error, context.self_tolerance, "graphbuilder's kernels against onnxruntime's")

    if not context.traits.bits:
        return unrounded(Mode.NATIVE)
    stock, native = (
        _token_errors(context.feed(row, cuts, mode), exact) for mode in (Mode.AS_SHIPPED, Mode.NATIVE)
    )
    # A model can magnify one token's rounding without limit, so the prompt and the decode steps each go by
    # their median token.
    phases = [phase for phase in (exact.positions < cuts[0], exact.positions >= cuts[0]) if phase.any()]
    error, rounding = (max(float(np.median(errors[phase])) for phase in phases) for errors in (native, stock))
    if _ROUNDING_MARGIN * rounding > _MOST_TOLERANCE:
        findings = (_products_alone(context), unrounded(Mode.NATIVE_EXACT))
        return max(findings, key=lambda each: each.error / each.tolerance)
    detail = (
        f"graphbuilder's kernels against unrounded activations, from which onnxruntime's are {rounding:.2g}"
    )
    return Finding(error, max(_ROUNDING_MARGIN * rounding, context.self_tolerance), detail)


def worst_products(model: ModelUnderTest) -> tuple[float, str]:
    return max(products.worst_product(path, model.library) for path in model.graph_files().values())


def _products_alone(context: VerifyContext) -> Finding:
    error, name = max(context.world.exchange("comparing products", worst_products(context.model)))
    return Finding(error, products.TOLERANCE, f"each kind of quantized product alone, such as {name}")


def _token_errors(trace: Trace, exact: Trace) -> Array:
    """The length of each token's error, over that of its exact outputs. NaN counts as infinite."""
    sizes = np.linalg.norm(exact.outputs.astype(np.float64), axis=1)
    errors = np.linalg.norm(trace.outputs.astype(np.float64) - exact.outputs, axis=1) / np.where(
        sizes, sizes, 1
    )
    return np.asarray(np.nan_to_num(errors, nan=np.inf, posinf=np.inf))
