"""The inputs that `--input` gives: their results against the reference, and against any that the file has."""

from collections.abc import Collection
from typing import Any

import numpy as np

from graphbuilder.core.signature import Role, Task
from graphbuilder.reference.interface import Array, ReferenceInput
from graphbuilder.runtime.inputs.arrays import token_rows, unpadded_rows
from graphbuilder.runtime.tasks.function import Arrays
from graphbuilder.runtime.tasks.whole import run_graph
from graphbuilder.util.errors import InputError
from graphbuilder.verification.checks.definition import Finding, check, worst_of
from graphbuilder.verification.checks.quality import DISTANCE_LIMITS, distance
from graphbuilder.verification.context import VerifyContext
from graphbuilder.verification.report import relative_error
from graphbuilder.verification.under_test.base import CannotRunError, Mode

_RESULTS = (Role.LOGITS, Role.HIDDEN_STATES, Role.OUTPUT_VECTORS, Role.PROBABILITIES, "tokens")


def given_inputs(context: VerifyContext) -> Arrays | None:
    """The user's arrays, without those that are expected outputs."""
    given = context.options.inputs
    return (
        None
        if given is None
        else {name: np.asarray(x) for name, x in given.items() if name not in _outputs(context)}
    )


def _outputs(context: VerifyContext) -> Collection[str]:
    return (
        context.build.graph.outputs.keys() - context.build.graph.inputs.keys()
        if context.is_function
        else _RESULTS
    )


def _expected_outputs(context: VerifyContext) -> Arrays:
    given = context.options.inputs or {}
    # `run` writes the tokens that it generates, which depend on its flags.
    return {
        name: np.asarray(y) for name, y in given.items() if name in _outputs(context) and name != "tokens"
    }


@check("expected outputs", applies=_expected_outputs, compares=True)
def expected_outputs(context: VerifyContext) -> Finding:
    """Holds the results to the file's. Those may come from the model before it was quantized."""
    results, findings = _results(context), []
    for name, expected in _expected_outputs(context).items():
        if name not in results:
            raise InputError(f"--input has the output '{name}', and this graph gives {', '.join(results)}")
        actual, wanted = _comparable(context, results[name], expected)
        if actual.shape != wanted.shape:
            raise InputError(
                f"--input has '{name}' as {list(expected.shape)}, and it is {list(results[name].shape)}"
            )
        if bits := context.traits.bits:
            findings.append(
                Finding(
                    distance(actual, wanted), DISTANCE_LIMITS[bits], f"the distance of {name} from the file's"
                )
            )
        else:
            findings.append(
                Finding(relative_error(actual, wanted), context.self_tolerance, f"{name} against the file's")
            )
    return worst_of(findings)


def _has_rows_to_compare(context: VerifyContext) -> bool:
    can_compare = context.source_info.has_reference and not (
        context.signature.is_conditioned or context.signature.token_inputs
    )
    return context.options.inputs is not None and (can_compare or not _expected_outputs(context))


@check("given inputs", applies=_has_rows_to_compare)
def against_the_reference(context: VerifyContext) -> Finding:
    """Holds each row's results to the reference's."""
    results, given, signature = _results(context), given_inputs(context) or {}, context.signature
    if signature.is_conditioned or signature.token_inputs:
        raise CannotRunError(
            "the reference cannot take this model's inputs; add the expected outputs to the file"
        )
    lengths = _lengths(given)
    rows = [_reference_input(context, given, row, length) for row, length in enumerate(lengths) if length]
    names = {Task.GENERATE: [Role.LOGITS], Task.TENSORS: [Role.OUTPUT_VECTORS]}.get(
        signature.task, [Role.HIDDEN_STATES, Role.LOGITS]
    )
    findings = []
    for row, expectation in zip(np.flatnonzero(lengths), context.expect(rows), strict=True):
        # A text's logits stand at each of its tokens.
        parts = [np.atleast_2d(results[name][row]) for name in names if name in results]
        actual = np.concatenate([np.resize(y, (lengths[row], y.shape[1])) for y in parts], axis=1)
        error = relative_error(actual, expectation.expected.outputs, None, expectation.near_ties)
        findings.append(
            Finding(error, expectation.tolerance, f"row {row} of {len(lengths)}, against the reference")
        )
    if not findings:
        raise CannotRunError("every row is empty")
    return worst_of(findings)


def _results(context: VerifyContext) -> Arrays:
    given = given_inputs(context) or {}
    if context.is_build:
        return run_graph(context.build.whole_model(), given, all_positions=True)
    if given.keys() - {"input_ids", "lengths"} or "input_ids" not in given:
        raise InputError("for another tool's graph, --input has input_ids, and perhaps lengths")
    rows = token_rows(unpadded_rows(given, "input_ids"), context.signature.input_vocabulary)
    cuts = [[len(row)] if context.traits.gives_every_position else range(len(row) + 1) for row in rows]
    outputs = [
        context.feed(np.array(row), own, Mode.EXACT).outputs for row, own in zip(rows, cuts, strict=True)
    ]
    encoding, longest = context.signature.encoding, max(map(len, rows))
    name = Role.HIDDEN_STATES if encoding and not encoding.labels else Role.LOGITS
    return {name: np.array([np.pad(y, ((0, longest - len(y)), (0, 0))) for y in outputs])}


def _lengths(given: Arrays) -> list[int]:
    first = np.atleast_2d(
        next(given[name] for name in ("decoder_input_ids", "input_ids", "x") if name in given)
    )
    is_own = "lengths" in given and "decoder_input_ids" not in given
    return list(map(int, given["lengths"] if is_own else [first.shape[1]] * len(first)))


def _comparable(context: VerifyContext, actual: Array, expected: Array) -> tuple[Array, Array]:
    """Both arrays without their padding. The file may have only each row's last token."""
    if context.is_function or actual.ndim != 3:
        return actual, expected
    lengths = np.array(_lengths(given_inputs(context) or {}))
    if expected.ndim == 2:
        return actual[np.arange(len(actual)), lengths - 1], expected
    if expected.ndim != 3 or len(expected) != len(actual) or expected.shape[1] < lengths.max():
        return actual, expected
    return actual[np.arange(actual.shape[1]) < lengths[:, None]], expected[
        np.arange(expected.shape[1]) < lengths[:, None]
    ]


def _reference_input(context: VerifyContext, given: Arrays, row: int, length: int) -> ReferenceInput:
    def own(name: str, count: int) -> Any:
        return np.atleast_2d(given[name])[row, :count] if name in given else None

    keys = length
    if Role.CONTEXT in given:
        keys = int(
            given[Role.CONTEXT_LENGTHS][row]
            if Role.CONTEXT_LENGTHS in given
            else given[Role.CONTEXT].shape[1]
        )
    if (mask := given.get(Role.MASK)) is not None:
        mask = mask[:, None] if mask.ndim == 3 else mask.reshape((1,) * (4 - mask.ndim) + mask.shape)
        mask = mask[min(row, len(mask) - 1), :, :length, :keys]
    types = own(Role.TOKEN_TYPES, length)
    return ReferenceInput(
        own("input_ids" if "input_ids" in given else "x", length),
        context=own(Role.CONTEXT, keys),
        mask=mask,
        head_mask=given[Role.HEAD_MASK].ravel() if Role.HEAD_MASK in given else None,
        token_types=np.zeros(length, np.int64) if types is None else types,
        mods=context.traits.mods,
    )
