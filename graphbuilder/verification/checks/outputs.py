"""The graph's outputs, and each step on the way to them, against the reference."""

from pathlib import Path

import numpy as np

from graphbuilder.core.errors import summary
from graphbuilder.reference.interface import FAST, Array
from graphbuilder.verification.checks.unit import Finding, check
from graphbuilder.verification.examination import Examination
from graphbuilder.verification.expectation import excess, first_fault
from graphbuilder.verification.report import TOLERANCES, StepError, relative_error
from graphbuilder.verification.subject import CannotRunError, Mode, Piece, Trace

_DECODE_STEPS = 6
_TRANSFORMERS_TOLERANCE = 5 * TOLERANCES["fp32"]


@check("prefill", compares=True)
def prefill(exam: Examination) -> Finding:
    expectation, trace = exam.expectation, exam.whole
    error = trace.error_from(expectation.expected.outputs)
    # If no step inside is wrong, what follows the last layer is.
    last_step = StepError(None, None, "head" if exam.signature.vocab_size else "output", error)
    sees_inside = expectation.step_tolerances and not exam.traits.is_foreign
    detail = f"{len(exam.sample.short)} tokens at once, against the reference"
    return Finding(error, expectation.tolerance, detail, last_step if sees_inside else None)


@check("decode", applies=lambda exam: exam.signature.causal or exam.signature.context_size, compares=True)
def decode(exam: Examination) -> Finding:
    expectation, row = exam.expectation, exam.sample.short
    if exam.signature.causal:
        steps = _DECODE_STEPS if exam.traits.gives_every_position else len(row) // 2
        trace, detail = (
            exam.feed(row, range(max(len(row) - steps, 1), len(row) + 1)),
            "one token at a time after a prompt",
        )
    else:
        run = exam.subject.starts(Mode.EXACT)[0](1)
        run.feed([exam.sample.other])
        trace, detail = (
            exam.counted(Trace.of_steps([len(row)], run.feed([row]))),
            "a second step on one context",
        )
    return Finding(trace.error_from(expectation.expected.outputs), expectation.tolerance, detail)


@check("layers", applies=lambda exam: not exam.facts.is_opaque)
def layers(exam: Examination) -> Finding:
    expectation, count = exam.expectation, len(exam.sample.short)
    pieces: list[Piece] = []
    cuts = [count - 2, count - 1, count] if exam.traits.has_cache else [count]
    trace = exam.feed(exam.sample.short, cuts, Mode.INSIDE, pieces)
    if not (steps := exam.step_errors(expectation, pieces)):
        raise CannotRunError("the graph shows nothing of its inside")
    fault = first_fault(steps)
    if (
        fault
        and exam.traits.is_foreign
        and _is_layout(steps)
        and trace.error_from(expectation.expected.outputs) <= expectation.tolerance
    ):
        exam.cache_has_own_layout = True
        raise CannotRunError("its logits are right, so its cache has a layout of its own")
    exam.steps, worst = steps, max(steps, key=excess)
    return Finding(worst.error, worst.tolerance, f"{len(steps)} steps inside the model", fault)


def _is_layout(steps: list[StepError]) -> bool:
    """Another layout makes every layer's cache differ.

    A fault that is too small to reach the logits does not.
    """
    return {step.layer for step in steps if step.error > 0.1} == {step.layer for step in steps}


@check("transformers", applies=lambda exam: exam.request.transformers)
def transformers(exam: Examination) -> Finding:
    folder, row = exam.request.transformers, exam.sample.short
    assert folder is not None
    if exam.traits.mods or exam.signature.encoding:
        raise CannotRunError("it compares only decoders, without a score_mod or mask_mod")
    theirs = exam.on_first_process(lambda: _transformers_logits(folder, row))
    if not exam.traits.bits:
        tolerance = max(exam.expectation.tolerance, _TRANSFORMERS_TOLERANCE)
        return Finding(exam.whole.error_from(theirs), tolerance, "the graph against it, in float32")
    error = relative_error(exam.source_outputs(row, FAST), theirs)
    return Finding(error, _TRANSFORMERS_TOLERANCE, "our reference against it, both unquantized")


def _transformers_logits(folder: Path, row: Array) -> Array:
    """From an oracle that shares nothing with us, not even the reading of the config and the weights."""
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
