"""What the graph loses as it ships, with every rounding on: on our sample, and on the user's own text."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from graphbuilder.core.errors import InputError
from graphbuilder.core.progress import progress
from graphbuilder.reference.interface import FAST, Array
from graphbuilder.runtime.text.tokenizer import tokenizer_from
from graphbuilder.verification.checks.unit import Finding, check
from graphbuilder.verification.distributions import Comparison
from graphbuilder.verification.examination import Examination
from graphbuilder.verification.subject import CannotRunError, Mode, Subject, Traits, feed_in_steps

# Mean KL divergences that rounding alone does not reach, even in a very small model.
_KL_LIMITS = {"fp32": 1e-4, "fp16": 0.01, "bf16": 0.05, 8: 0.05, 4: 1.0}
# A lone layer has no distribution, so its outputs are compared. The second is for int4 against float weights.
_LAYER_TOLERANCE, _UNROUNDED_LAYER_TOLERANCE = 0.2, 0.5
_DECODE_STEPS = 6
WINDOW = 1024


@check("quantization", applies=lambda exam: exam.traits.bits, compares=True)
def quantization(exam: Examination) -> Finding:
    if exam.signature.vocab_size is None:
        row, opaque = exam.sample.short, exam.facts.is_opaque
        expected = exam.source_outputs(row, FAST) if opaque else exam.expectation.expected.outputs
        tolerance = _UNROUNDED_LAYER_TOLERANCE if opaque and exam.traits.bits == 4 else _LAYER_TOLERANCE
        return Finding(
            exam.feed(row, [len(row)], Mode.AS_SHIPPED).error_from(expected),
            tolerance,
            "as it ships, against the reference",
        )
    figures = _compare(exam, exam.sample.long, lambda window: exam.source_outputs(window, FAST))
    exam.quantization = {key: figures[key] for key in ("kl_divergence", "top1_agreement", "tokens")}
    tokens = "tokens of English" if exam.sample.is_english else "random tokens"
    detail = f"KL divergence from the unquantized source over {figures['tokens']} {tokens}"
    detail += f"; top-1 agrees on {figures['top1_agreement']:.1%}"
    if exam.traits.scales_whole_batch:
        detail += (
            ". One scale rounds all of a step's activations, so results also depend on batching and chunking"
        )
    return Finding(figures["kl_divergence"], _limit(exam, exam.traits), detail)


def _wants_text(exam: Examination) -> bool:
    asked = exam.request.text is not None or (exam.request.max_kl is not None and not exam.traits.bits)
    return asked and (exam.facts.has_reference or exam.request.against is None)


@check("text", applies=_wants_text, compares=True)
def on_text(exam: Examination) -> Finding:
    figures = exam.quality["source"] = _compare(
        exam, _ids(exam), lambda window: exam.source_outputs(window, FAST)
    )
    return Finding(figures["kl_divergence"], _limit(exam, exam.traits), _describe(figures, "the source"))


@check("against", applies=lambda exam: exam.request.against)
def against(exam: Examination) -> Finding:
    other = exam.request.against
    assert other is not None
    length = other.signature.max_length
    figures = exam.quality["against"] = _compare(
        exam, _ids(exam), lambda window: _all_logits(other, window), length
    )
    limit = max(_limit(exam, exam.traits), _limit(exam, other.traits))
    return Finding(figures["kl_divergence"], limit, _describe(figures, "the other graph"))


def _limit(exam: Examination, traits: Traits) -> float:
    if exam.request.max_kl is not None:
        return exam.request.max_kl
    # Outliers crush the other activations that share their scale, which costs as much as 4-bit weights do.
    return _KL_LIMITS[
        4 if traits.scales_whole_batch else traits.bits or (8 if traits.has_int8_cache else traits.precision)
    ]


def _ids(exam: Examination) -> Array:
    if exam.request.text is None:
        return exam.sample.long
    files = exam.facts.text_files or exam.subject.text_files()
    ids = np.array(tokenizer_from(files).encode_prompt(exam.request.text, chat=False))
    if len(ids) < 2 or ids.max() >= (exam.signature.vocab_size or 0):
        raise InputError("the text must have at least two tokens, all inside the model's vocabulary")
    return ids


def _compare(
    exam: Examination, ids: Array, baseline: Callable[[Array], Array], longest: int = WINDOW
) -> dict[str, Any]:
    """All of the text, in windows that each start with an empty cache."""
    comparison, size = Comparison(), min(WINDOW, longest, exam.signature.max_length)
    with progress("Comparing on the text", len(ids)) as advance:
        for window in np.split(ids, range(size, len(ids), size)):
            theirs, ours = baseline(window), _all_logits(exam.subject, window)
            if ours.shape != theirs.shape:
                raise InputError(
                    f"the logits are {list(ours.shape)}, and those to compare with {list(theirs.shape)}"
                )
            comparison.add(window, ours, theirs)
            advance(len(window))
    return comparison.figures()


def _all_logits(subject: Subject, ids: Array) -> Array:
    """Through both the prefill and the decode kernels."""
    traits, start, count = subject.traits, subject.starts(Mode.AS_SHIPPED)[0], len(ids)
    if not (traits.has_cache or traits.gives_every_position):
        raise CannotRunError("the graph has no cache, and gives only the last token's logits")
    singly = (_DECODE_STEPS if traits.gives_every_position else math.inf) if traits.has_cache else 0
    return feed_in_steps(start(1), ids, range(int(max(count - singly, 1)), count + 1)).outputs


def _describe(figures: dict[str, Any], baseline: str) -> str:
    return (
        f"KL divergence from {baseline} over {figures['tokens']:,} tokens; "
        f"top-1 agrees on {figures['top1_agreement']:.1%}; "
        f"perplexity {figures['perplexity']:.4g} against its {figures['baseline_perplexity']:.4g}"
    )
