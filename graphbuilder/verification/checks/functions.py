"""The checks of a function: an imported ONNX file against the original, or a user's against its reference."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from graphbuilder.reference.encoders import SpeechReference
from graphbuilder.reference.users import Steps, call_reference
from graphbuilder.reference.vision import VisionReference
from graphbuilder.runtime.inputs.arrays import is_float
from graphbuilder.runtime.tasks.function import Arrays, checked_inputs, free_sizes
from graphbuilder.util.errors import Error, InputError
from graphbuilder.verification.checks.definition import Finding, check, worst_of
from graphbuilder.verification.checks.given import given_inputs
from graphbuilder.verification.checks.kernels import (
    MOST_ROUNDING,
    NARROW_DETAIL,
    ROUNDING_MARGIN,
    has_kernels,
    narrow_tolerance,
    narrows_attention,
    products_alone,
)
from graphbuilder.verification.checks.own_steps import in_the_build, judged, located, on_every_rank
from graphbuilder.verification.context import VerifyContext
from graphbuilder.verification.instruments.samples import inputs_of_many_sizes, pixel_samples, random_inputs
from graphbuilder.verification.metrics.nodes import first_divergence
from graphbuilder.verification.metrics.own_steps import OwnStep, as_steps, compare_steps
from graphbuilder.verification.report import TOLERANCES, relative_error
from graphbuilder.verification.under_test.base import Mode
from graphbuilder.verification.under_test.original import OriginalFile


def choose_samples(context: VerifyContext) -> None:
    """Sets the inputs that the checks run on: the user's, or random ones."""
    ports, given = context.build.graph.inputs, given_inputs(context)
    context.function_samples = (
        context.on_first_process(lambda: _made_up(context))
        if given is None
        else [checked_inputs(ports, given)]
    )
    for sample in context.function_samples:
        sizes = ", ".join(f"{dim} = {size}" for dim, size in free_sizes(ports, sample).items())
        kind = "random inputs" if given is None else "the given inputs"
        context.coverage.append(f"{kind}, with {sizes}" if sizes else kind)


@check("outputs", compares=True)
def outputs(context: VerifyContext) -> Finding:
    """Holds the outputs to those of the original file or of the reference."""
    context.require_reference()
    samples, tolerance, place = context.function_samples, context.traits.usual_tolerance, None
    expected = context.on_first_process(lambda: [_expected(context, each, rounded=True) for each in samples])
    errors = [_distance(_run(context, x), y) for x, y in zip(samples, expected, strict=True)]
    if max(errors) > tolerance and context.source_info.is_a_file:
        worst = samples[errors.index(max(errors))]
        place = first_divergence(
            context.build,
            lambda names: _original(context, rounded=True).tensors(worst, names),
            worst,
            tolerance,
        )
    if not context.source_info.is_a_file and context.source_info.is_opaque:
        worst = samples[errors.index(max(errors))]
        named = context.on_first_process(lambda: _steps(context, worst, rounded=True))
        steps = on_every_rank(context, compare_steps(context.build.tapped(worst), named, range(0), tolerance))
        place = judged(context, Finding(max(errors), tolerance, ""), steps).place
        errors.append(place.error if place else 0)
    against = "the original file" if context.source_info.is_a_file else "the reference"
    if context.traits.bits:
        plain = context.on_first_process(lambda: _expected(context, samples[0], rounded=False))
        loss = _distance(_run(context, samples[0], Mode.AS_SHIPPED), plain)
        context.coverage.append(f"quantization moves the outputs by up to {loss:.2g} of their largest value")
        against += ", with the quantized weights"
    return Finding(max(errors), tolerance, f"against {against}", place)


@check(
    "wiring", applies=lambda context: context.source_info.is_opaque and context.traits.is_lossy, compares=True
)
def wiring(context: VerifyContext) -> Finding:
    """Builds the function again in float32, since rounding would hide a mistake in it."""

    def error(inputs: Arrays) -> float:
        return _distance(
            context.unrounded.outputs_by_rank(inputs)[0], _expected(context, inputs, rounded=False)
        )

    def steps() -> list[OwnStep]:
        named = _steps(context, worst, rounded=False)
        return compare_steps(context.unrounded.tapped(worst), named, range(0), finding.tolerance)

    errors = context.on_first_process(lambda: list(map(error, context.function_samples)))
    finding = Finding(
        max(errors), TOLERANCES["fp32"], "the same function, built in float32, against the reference"
    )
    if finding.error <= finding.tolerance:
        return finding
    worst = context.function_samples[errors.index(finding.error)]
    return located(context, finding, in_the_build(context, context.on_first_process(steps)))


@check(
    "one rank",
    applies=lambda context: (
        context.world.size > 1 and context.source_info.can_be_traced and not context.source_info.is_a_file
    ),
)
def one_rank(context: VerifyContext) -> Finding:
    """Holds a sharded function to itself on one rank, which needs no reference."""
    sample = context.function_samples[0]
    alone = context.on_first_process(lambda: context.twin.outputs_by_rank(sample)[0])
    error = _distance(_run(context, sample), alone)
    finding = Finding(error, context.traits.usual_tolerance, "against the same function, built for one rank")
    if error <= finding.tolerance:
        return finding
    named = context.on_first_process(lambda: as_steps(context.twin.tapped(sample), 0))
    steps = compare_steps(context.build.tapped(sample), named, range(0), finding.tolerance)
    return located(context, finding, on_every_rank(context, steps))


@check("kernels", applies=has_kernels)
def kernels(context: VerifyContext) -> Finding:
    """Holds our kernels to onnxruntime's."""
    sample, tolerance = context.function_samples[0], context.traits.usual_tolerance
    exact, stock, native = (
        _run(context, sample, mode) for mode in (Mode.EXACT, Mode.AS_SHIPPED, Mode.NATIVE)
    )
    detail, rounding = "our kernels against onnxruntime's", ROUNDING_MARGIN * _distance(stock, exact)
    # A packed graph has only our kernels.
    if rounding <= MOST_ROUNDING and (rounding or not context.traits.bits) and not context.model.library:
        return Finding(_distance(native, exact), tolerance + rounding, detail)
    unrounded = _distance(_run(context, sample, Mode.NATIVE_EXACT), exact)
    return worst_of([products_alone(context), Finding(unrounded, tolerance, detail)])


@check("narrow attention", applies=narrows_attention)
def narrow_attention(context: VerifyContext) -> Finding:
    exact, narrow = (
        _run(context, context.function_samples[0], mode) for mode in (Mode.EXACT, Mode.NARROW_ATTENTION)
    )
    return Finding(_distance(narrow, exact), narrow_tolerance(context), NARROW_DETAIL)


def _made_up(context: VerifyContext) -> list[Arrays]:
    ports, source = context.build.graph.inputs, context.source_info
    if context.signature.images:
        return pixel_samples(context.build.graph)
    # A spectrogram's reference is slow, and only its batch is free.
    is_built_in = source.has_reference and not (source.is_opaque or source.is_a_file)
    has_free_axes = any(isinstance(dim, str) for port in ports.values() for dim in port.shape)
    usable = (each for each in inputs_of_many_sizes(ports) if not source.is_a_file or _runs_on(context, each))
    if not (samples := list(islice(usable, 2 if has_free_axes and not is_built_in else 1))):
        raise InputError(
            "the original file runs on none of the inputs that were made up; pass --input IN.npz"
        )
    reach = 0 if source.is_a_file or is_built_in else context.model.longest_reach
    return [*samples, random_inputs(ports, 1, reach + 8, 0)] if reach else samples


def _runs_on(context: VerifyContext, inputs: Arrays) -> bool:
    with suppress(Error):
        results = _original(context, rounded=False)(**inputs).values()
        return all(np.isfinite(y.astype(np.float64)).all() for y in results)
    return False


def _expected(context: VerifyContext, inputs: Arrays, *, rounded: bool) -> Mapping[str, ArrayLike]:
    """The reference's outputs, with the build's `rounded` weights or with the source's."""
    oracle, names = context.source.oracle, context.build.graph.outputs.keys()
    if oracle is None:
        return _original(context, rounded=rounded)(**inputs)
    if rounded and context.traits.bits:
        if not isinstance(oracle, SpeechReference | VisionReference):
            return context.twin.outputs_by_rank(inputs)[0]
        oracle = replace(oracle, weights=context.stored_weights())
    return call_reference(oracle, list(names), None, **_in_float64(inputs))[0]


def _steps(context: VerifyContext, inputs: Arrays, *, rounded: bool) -> Steps:
    """The steps of the user's reference, or with `rounded` weights, those of the build's copy in floats."""
    if rounded and context.traits.bits:
        return as_steps(context.twin.tapped(inputs), 0)
    assert context.source.oracle is not None
    names = list(context.build.graph.outputs)
    return call_reference(context.source.oracle, names, lambda step: step, **_in_float64(inputs))[1]


def _in_float64(inputs: Arrays) -> Arrays:
    return {name: x.astype(np.float64) if is_float(x.dtype) else x for name, x in inputs.items()}


def _original(context: VerifyContext, *, rounded: bool) -> OriginalFile:
    weights = context.stored_weights() if rounded and context.traits.bits else None
    return OriginalFile(Path(context.source.origin.location), weights)


def _run(context: VerifyContext, inputs: Arrays, mode: Mode = Mode.EXACT) -> Arrays:
    return context.world.exchange("comparing outputs", context.build.outputs_by_rank(inputs, mode)[0])[0]


def _distance(actual: Arrays, expected: Mapping[str, ArrayLike]) -> float:
    return max(relative_error(values, expected[name]) for name, values in actual.items())
