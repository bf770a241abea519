"""Our CPU kernels against onnxruntime's own, on which the other checks prove the file."""

import numpy as np

from graphbuilder.reference.interface import Array
from graphbuilder.verification.checks.definition import Finding, check, worst_of
from graphbuilder.verification.context import VerifyContext
from graphbuilder.verification.metrics import products
from graphbuilder.verification.under_test.base import Mode, Trace

_DECODE_STEPS = 9
# Both kinds of kernel round a quantized product's activations. Ours may lose this many times as much.
ROUNDING_MARGIN = 3
# A model that magnifies rounding past this would hide a faulty kernel.
MOST_ROUNDING = 0.15


def has_kernels(context: VerifyContext) -> bool:
    """Every other check of a packed folder runs on our kernels, so only their rounding is left."""
    return bool(context.traits.bits) if context.model.library else context.options.native_kernels


@check("kernels", applies=has_kernels)
def kernels(context: VerifyContext) -> Finding:
    if context.model.library:
        return products_alone(context)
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
    # For some formats onnxruntime rounds nothing, which leaves no measure of what rounding may cost.
    if not 0 < ROUNDING_MARGIN * rounding <= MOST_ROUNDING:
        return worst_of([products_alone(context), unrounded(Mode.NATIVE_EXACT)])
    detail = (
        f"graphbuilder's kernels against unrounded activations, from which onnxruntime's are {rounding:.2g}"
    )
    return Finding(error, max(ROUNDING_MARGIN * rounding, context.self_tolerance), detail)


def products_alone(context: VerifyContext) -> Finding:
    """Holds each kind of quantized product to float64, outside a model that could magnify rounding."""
    own = max(
        products.worst_product(path, context.model.library) for path in context.model.graph_files().values()
    )
    error, name = max(context.world.exchange("comparing products", own))
    return Finding(error, products.TOLERANCE, f"each kind of quantized product alone, such as {name}")


def _token_errors(trace: Trace, exact: Trace) -> Array:
    """The length of each token's error, over that of its exact outputs. NaN counts as infinite."""
    sizes = np.linalg.norm(exact.outputs.astype(np.float64), axis=1)
    errors = np.linalg.norm(trace.outputs.astype(np.float64) - exact.outputs, axis=1) / np.where(
        sizes, sizes, 1
    )
    return np.asarray(np.nan_to_num(errors, nan=np.inf, posinf=np.inf))
