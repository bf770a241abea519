"""What the graph loses as it ships, with every rounding on: on our sample, and on the user's own text."""

import math
from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from graphbuilder.core.signature import Task
from graphbuilder.reference.interface import Array
from graphbuilder.text.tokenizer import tokenizer_from
from graphbuilder.util.errors import InputError
from graphbuilder.util.progress import progress
from graphbuilder.verification.checks.definition import Finding, check
from graphbuilder.verification.context import VerifyContext
from graphbuilder.verification.metrics.distributions import Comparison
from graphbuilder.verification.metrics.similarity import Baseline, compare_vectors, outputs_of
from graphbuilder.verification.report import relative_error
from graphbuilder.verification.under_test.base import (
    CannotRunError,
    Mode,
    ModelUnderTest,
    Traits,
    feed_in_steps,
)

# Mean KL divergences that rounding alone does not reach, even in a very small model.
_KL_LIMITS = {"fp32": 1e-4, "fp16": 0.01, "bf16": 0.05, 8: 0.05, 4: 1.0}
# The same, for one less the mean cosine.
_COSINE_LIMITS = {"fp32": 1e-4, "fp16": 2e-3, "bf16": 0.02, 8: 0.02, 4: 0.15}
# A layer or an encoder has no distribution. Rounded activations may move its outputs by the first share of
# the largest, and all rounding together by the second share of their length.
_ACTIVATION_TOLERANCE, DISTANCE_LIMITS = 0.2, {8: 0.2, 4: 0.5}
_DECODE_STEPS = 6
WINDOW = 1024


def _rounds_vectors(context: VerifyContext) -> bool:
    return bool(context.traits.bits) and not (
        context.signature.task == Task.GENERATE or context.source_info.is_opaque
    )


@check("activations", applies=_rounds_vectors, compares=True)
def activations(context: VerifyContext) -> Finding:
    expectation, row = context.expectation, context.sample.short
    error = expectation.error_of(context.feed(row, [len(row)], Mode.AS_SHIPPED))
    return Finding(error, _ACTIVATION_TOLERANCE, "as it ships, against the reference on the stored weights")


@check("quantization", applies=lambda context: context.traits.bits, compares=True)
def quantization(context: VerifyContext) -> Finding:
    if context.signature.task != Task.GENERATE:
        row = context.sample.short
        expected, actual = context.source_output(row), context.feed(row, [len(row)], Mode.AS_SHIPPED).outputs
        limit = DISTANCE_LIMITS[context.traits.bits or 8]
        return Finding(distance(actual, expected), limit, "the relative distance from the unquantized source")
    figures = _compare(context, context.sample.long, context.source_output)
    context.quantization = {key: figures[key] for key in ("kl_divergence", "top1_agreement", "tokens")}
    tokens = "tokens of English" if context.sample.is_english else "random tokens"
    detail = f"KL divergence from the unquantized source over {figures['tokens']} {tokens}"
    detail += f"; top-1 agrees on {figures['top1_agreement']:.1%}"
    if context.traits.scales_whole_batch:
        detail += (
            ". One scale rounds all of a step's activations, so results also depend on batching and chunking"
        )
    return Finding(figures["kl_divergence"], _limit(context, context.traits), detail)


def _wants_text(context: VerifyContext) -> bool:
    asked = context.options.text is not None or (
        context.options.max_kl is not None and not context.traits.bits
    )
    return asked and (context.source_info.has_reference or context.options.against is None)


@check("text", applies=_wants_text, compares=True)
def on_text(context: VerifyContext) -> Finding:
    if context.signature.task != Task.GENERATE:
        return _on_vectors(context, "source", context.source_outputs, [context.traits])
    figures = context.quality["source"] = _compare(context, _ids(context), context.source_output)
    return Finding(
        figures["kl_divergence"], _limit(context, context.traits), _describe(figures, "the source")
    )


@check("against", applies=lambda context: context.options.against)
def against(context: VerifyContext) -> Finding:
    other = context.options.against
    assert other is not None
    length = other.signature.max_length
    if context.signature.task != Task.GENERATE:
        return _on_vectors(
            context, "against", partial(outputs_of, other), [context.traits, other.traits], length
        )
    figures = context.quality["against"] = _compare(
        context, _ids(context), partial(_all_logits, other), length
    )
    limit = max(_limit(context, context.traits), _limit(context, other.traits))
    return Finding(figures["kl_divergence"], limit, _describe(figures, "the other graph"))


def distance(actual: Array, expected: Array) -> float:
    """The length of the error over that of the expected outputs. A wrong shape or a NaN gives infinity."""
    if math.isinf(relative_error(actual, expected)):
        return math.inf
    return float(np.linalg.norm(actual - expected) / (np.linalg.norm(expected) or 1))


def _on_vectors(
    context: VerifyContext, key: str, baseline: Baseline, traits: list[Traits], longest: int = WINDOW
) -> Finding:
    figures = context.quality[key] = compare_vectors(context, baseline, min(longest, WINDOW))
    detail = (
        f"1 - the mean cosine with {'the source' if key == 'source' else 'the other graph'} over "
        f"{figures['texts']:,} texts; the least cosine is {figures['least_cosine']:.4f}"
    )
    if figures["rank_agreement"] is not None:
        detail += f"; rank agreement {figures['rank_agreement']:.4f}"
    return Finding(
        1 - figures["mean_cosine"], max(_COSINE_LIMITS[_coarseness(each)] for each in traits), detail
    )


def _coarseness(traits: Traits) -> str | int:
    """The precision or the bits whose limits apply."""
    # Outliers crush the other activations that share their scale, which costs as much as 4-bit weights do.
    return (
        4 if traits.scales_whole_batch else traits.bits or (8 if traits.has_int8_cache else traits.precision)
    )


def _limit(context: VerifyContext, traits: Traits) -> float:
    return _KL_LIMITS[_coarseness(traits)] if context.options.max_kl is None else context.options.max_kl


def _ids(context: VerifyContext) -> Array:
    if context.options.text is None:
        return context.sample.long
    parts = tokenizer_from(context.text_files).encode_long(context.options.text)
    ids = np.fromiter(chain.from_iterable(parts), np.int64)
    if len(ids) < 2 or ids.max() >= context.signature.input_vocabulary:
        raise InputError("the text must have at least two tokens, all inside the model's vocabulary")
    return ids


def _compare(
    context: VerifyContext, ids: Array, baseline: Callable[[Array], Array], longest: int = WINDOW
) -> dict[str, Any]:
    """The figures over all of the text, in windows that each start with an empty cache."""
    comparison, size = Comparison(), min(WINDOW, longest, context.signature.max_length)
    with progress("Comparing on the text", len(ids)) as advance:
        for window in np.split(ids, range(size, len(ids), size)):
            theirs, ours = baseline(window), _all_logits(context.model, window)
            if ours.shape != theirs.shape:
                raise InputError(
                    f"the logits are {list(ours.shape)}, and those to compare with {list(theirs.shape)}"
                )
            comparison.add(window, ours, theirs)
            advance(len(window))
    return comparison.figures()


def _all_logits(model: ModelUnderTest, ids: Array) -> Array:
    """The logits at every position, from both the prefill and the decode kernels."""
    traits, count = model.traits, len(ids)
    if not (traits.has_cache or traits.gives_every_position):
        raise CannotRunError("the graph has no cache, and gives only the last token's logits")
    singly = (_DECODE_STEPS if traits.gives_every_position else math.inf) if traits.has_cache else 0
    return feed_in_steps(
        model.start(Mode.AS_SHIPPED), ids, range(int(max(count - singly, 1)), count + 1)
    ).outputs


def _describe(figures: dict[str, Any], baseline: str) -> str:
    return (
        f"KL divergence from {baseline} over {figures['tokens']:,} tokens; "
        f"top-1 agrees on {figures['top1_agreement']:.1%}; "
        f"perplexity {figures['perplexity']:.4g} against its {figures['baseline_perplexity']:.4g}"
    )
