"""The graph's outputs, and each step on the way to them, against the reference."""

from pathlib import Path

import numpy as np

from graphbuilder.core.signature import Task
from graphbuilder.reference.interface import Array
from graphbuilder.util.errors import summary
from graphbuilder.verification.checks.definition import Finding, check
from graphbuilder.verification.context import VerifyContext
from graphbuilder.verification.metrics.expectation import excess, first_fault
from graphbuilder.verification.report import TOLERANCES, StepError, relative_error
from graphbuilder.verification.under_test.base import Activation, CannotRunError, Mode, Trace

_DECODE_STEPS = 6
_TRANSFORMERS_TOLERANCE = 5 * TOLERANCES["fp32"]


@check("prefill", compares=True)
def prefill(context: VerifyContext) -> Finding:
    expectation, trace = context.expectation, context.whole
    error = expectation.error_of(trace)
    # If no step inside is wrong, what follows the last layer is.
    last_step = StepError(None, None, "head" if context.signature.task == Task.GENERATE else "output", error)
    sees_inside = (expectation.step_tolerances or context.steps) and not context.traits.has_unknown_layout
    detail = f"{len(context.sample.short)} tokens at once, against the reference"
    return Finding(error, expectation.tolerance, detail, last_step if sees_inside else None)


@check(
    "decode",
    applies=lambda context: context.signature.causal or context.signature.context_size,
    compares=True,
)
def decode(context: VerifyContext) -> Finding:
    expectation, row = context.expectation, context.sample.short
    if context.signature.causal:
        steps = _DECODE_STEPS if context.traits.gives_every_position else len(row) // 2
        trace, detail = (
            context.feed(row, range(max(len(row) - steps, 1), len(row) + 1)),
            "one token at a time after a prompt",
        )
    else:
        run = context.model.start(Mode.EXACT)
        run.feed([context.sample.other])
        trace, detail = (
            context.counted(Trace.of_steps([len(row)], run.feed([row]))),
            "a second step on one context",
        )
    return Finding(expectation.error_of(trace), expectation.tolerance, detail)


@check("layers", applies=lambda context: not context.source_info.is_opaque)
def layers(context: VerifyContext) -> Finding:
    expectation, count = context.expectation, len(context.sample.short)
    activations: list[Activation] = []
    cuts = [count - 2, count - 1, count] if context.traits.has_cache else [count]
    trace = context.feed(context.sample.short, cuts, Mode.INSIDE, activations)
    if not (steps := context.step_errors(expectation, activations)):
        raise CannotRunError("the graph shows nothing of its inside")
    fault = first_fault(steps)
    if (
        fault
        and context.traits.has_unknown_layout
        and _is_layout(steps)
        and expectation.error_of(trace) <= expectation.tolerance
    ):
        context.cache_has_own_layout = True
        raise CannotRunError("its logits are right, so its cache has a layout of its own")
    context.steps, worst = steps, max(steps, key=excess)
    return Finding(worst.error, worst.tolerance, f"{len(steps)} steps inside the model", fault)


def _is_layout(steps: list[StepError]) -> bool:
    """True if every layer's cache differs, as under another layout and not under a small fault."""
    return {step.layer for step in steps if step.error > 0.1} == {step.layer for step in steps}


@check("transformers", applies=lambda context: context.options.transformers)
def transformers(context: VerifyContext) -> Finding:
    folder, row = context.options.transformers, context.sample.short
    assert folder is not None
    if context.traits.mods or context.signature.task == Task.EMBED or context.signature.is_conditioned:
        raise CannotRunError("it compares only decoders, without a score_mod or mask_mod")
    theirs = context.on_first_process(lambda: _transformers_logits(folder, row))
    if not context.traits.bits:
        tolerance = max(context.expectation.tolerance, _TRANSFORMERS_TOLERANCE)
        return Finding(
            context.whole.error_from(theirs, context.expectation.near_ties),
            tolerance,
            "the graph against it, in float32",
        )
    error = relative_error(context.source_output(row), theirs)
    return Finding(error, _TRANSFORMERS_TOLERANCE, "our reference against it, both unquantized")


def _transformers_logits(folder: Path, row: Array) -> Array:
    """transformers' logits. It shares nothing with us, not even the reading of the config and the weights."""
    try:
        import torch
        import transformers
    except ImportError:
        raise CannotRunError("it needs torch and transformers installed") from None
    try:
        folder, file = (folder.parent, folder.name) if folder.is_file() else (folder, None)
        model = transformers.AutoModelForCausalLM.from_pretrained(
            folder, gguf_file=file, dtype=torch.float32, trust_remote_code=False
        )
    except (ValueError, OSError, ImportError, RuntimeError) as error:
        raise CannotRunError(f"transformers cannot load the source: {summary(error):.150}") from None
    with torch.no_grad():
        return np.asarray(model(torch.tensor([row.tolist()])).logits[0].numpy())
