"""The keys that attention chooses, on a prompt that is well past their number."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from graphbuilder.reference.interface import Array
from graphbuilder.verification.checks.definition import Finding, check, worst_of
from graphbuilder.verification.context import VerifyContext
from graphbuilder.verification.metrics.expectation import STEP_NAMES
from graphbuilder.verification.report import StepError
from graphbuilder.verification.under_test.base import Activation, CannotRunError, Mode, Trace

_SHORTEST, _LONGEST, _DECODED = 96, 8192, 8
# Near ties may change so much of a typical token's keys between two ways to run one graph.
_CHANGED_SHARE = 0.05
_STEP = STEP_NAMES["chosen"]


def _chooses_keys(context: VerifyContext) -> bool:
    return context.is_build and any(cache.kind == "index" for cache in context.build.graph.caches)


@check("choice", applies=_chooses_keys)
def choice(context: VerifyContext) -> Finding:
    """Holds the chosen keys to the reference's scores, and the outputs to the reference on those keys."""
    lowerings = (each for rank in context.build.graph.ranks for each in rank.lowerings)
    most = max(each.chosen_keys or 0 for each in lowerings)
    length = min(max(3 * most, _SHORTEST), _LONGEST, context.signature.max_length)
    if most >= length and length < context.signature.max_length:
        context.unreached.append(f"a choice of {most:,} keys, which needs more than {_LONGEST:,} tokens")
        raise CannotRunError(f"it takes at most {_LONGEST:,} tokens")
    # Tokens in a new order, since a repeated text would give many equal keys.
    row = context.sample.long[np.random.default_rng(0).integers(0, len(context.sample.long), length)]
    prompt = max(length - _DECODED, 1)
    trace, chosen = _run(context, row, [prompt // 2 + 1, *range(prompt, length + 1)])
    if not context.source_info.has_reference or context.source_info.is_opaque:
        return _against_itself(chosen, _run(context, row, [length])[1], prompt)
    (expectation,) = context.expect([replace(context.layer_inputs.for_reference(row), choices=chosen)])
    detail = f"up to {most:,} keys for each of {length:,} tokens, by the reference's scores"
    findings, expected = [], expectation.expected
    # A token that rounding has given other experts has other scores too, so then the typical one counts.
    is_coarse = context.traits.has_int8_cache or context.traits.precision != "fp32"
    is_upset = expectation.near_ties is not None and (
        is_coarse or trace.error_from(expected.outputs) > expectation.tolerance >= expectation.error_of(trace)
    )
    for layer, errors in expected.choice_errors.items():
        tolerance = max(expectation.step_tolerances[layer, "attended"], context.traits.usual_tolerance)
        phases = (errors[min(most, prompt - 1) : prompt], errors[prompt - 1 :])
        error = (
            max(np.median(phase) for phase in phases)
            if is_upset and np.isfinite(errors).all()
            else errors.max()
        )
        place = StepError(context.build.rank_of(layer), layer, _STEP, error, tolerance)
        findings.append(Finding(error, tolerance, detail, place))
    of_outputs = trace.error_from(expected.outputs, np.full(length, is_upset))
    findings.append(Finding(of_outputs, expectation.tolerance, detail))
    return next((each for each in findings if not each.error <= each.tolerance), worst_of(findings))


def _run(context: VerifyContext, row: Array, cuts: Sequence[int]) -> tuple[Trace, dict[int, Array]]:
    """The row's outputs, and by layer a mask [groups, queries, keys] of what any rank chose."""
    run, outputs, seen = context.model.start(Mode.INSIDE), [], list[Activation]()
    ends = sorted({*range(0, len(row), run.widest), *cuts})
    for first, last in pairwise(ends):
        outputs += run.feed([row[first:last]])
        seen += (each for each in run.activations() if isinstance(each, Activation) and each.step == "chosen")
    masks: dict[int, dict[int, Array]] = {}
    for each in (each for own in context.world.exchange("comparing the chosen keys", seen) for each in own):
        assert each.layer is not None
        for group, keys in enumerate(each.values.swapaxes(0, 1), each.first_channel):
            # -1 marks a spare last column.
            mask = masks.setdefault(each.layer, {}).setdefault(
                group, np.zeros((len(row), len(row) + 1), bool)
            )
            mask[each.positions[:, None], keys.clip(-1, len(row))] = True
    stacked = {
        layer: np.stack([own[group][:, :-1] for group in sorted(own)]) for layer, own in sorted(masks.items())
    }
    return context.counted(Trace.of_steps(ends[1:], outputs)), stacked


def _against_itself(in_steps: dict[int, Array], at_once: dict[int, Array], prompt: int) -> Finding:
    """For an index of the user's own, which no reference of ours describes."""
    findings = []
    for layer, mask in at_once.items():
        changed = (mask != in_steps[layer]).sum(axis=(0, 2)) / (2 * mask.sum(axis=(0, 2)).clip(1))
        error = max(float(np.median(phase)) for phase in (changed[prompt // 2 :], changed[prompt - 1 :]))
        place = StepError(None, layer, _STEP, error, _CHANGED_SHARE)
        findings.append(
            Finding(error, _CHANGED_SHARE, "the keys chosen in steps, against those at once", place)
        )
    return worst_of(findings)
