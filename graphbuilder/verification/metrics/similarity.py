"""How like another model's an encoder's or a layer's vectors are, on a text: cosines and rank agreement."""

import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np

from graphbuilder.reference.interface import Array, ReferenceInput
from graphbuilder.reference.pooling import pooled
from graphbuilder.text.pair_tokenizer import PairTokenizer
from graphbuilder.util.errors import InputError
from graphbuilder.util.progress import progress
from graphbuilder.util.sample import sample_text
from graphbuilder.verification.context import VerifyContext
from graphbuilder.verification.under_test.base import Mode, ModelUnderTest

# Gives each row's outputs [tokens, channels].
Baseline = Callable[[Sequence[ReferenceInput]], list[Array]]
# A sentence or a line, or a part of a long one.
_PASSAGE = re.compile(r"\S.{0,1000}?(?:[.!?](?=\s)|\u3002|$)|\S.{1000}", re.MULTILINE)
_TEXTS_AT_ONCE = 32
# Ranks are compared among so many of the first texts, since their pairs grow with the square.
_RANKED_TEXTS = 256


def outputs_of(model: ModelUnderTest, inputs: Sequence[ReferenceInput]) -> list[Array]:
    """The graph's outputs for each row, as it ships."""
    return [
        model.start(Mode.AS_SHIPPED).feed(
            [row.tokens], None if row.token_types is None else [row.token_types]
        )[0]
        for row in inputs
    ]


def compare_vectors(context: VerifyContext, baseline: Baseline, longest: int) -> dict[str, Any]:
    """The mean and the least cosine, and Spearman's correlation of how the two models rank the texts.

    An embedder ranks pairs of texts by their cosine, and a classifier ranks texts by their logits.
    """
    passages = _PASSAGE.findall(sample_text() if context.options.text is None else context.options.text)
    if not passages:
        raise InputError("the text is empty")
    inputs, ours, theirs = _inputs(context, passages, min(longest, context.signature.max_length)), [], []
    with progress("Comparing on the text", len(passages)) as advance:
        while batch := list(islice(inputs, _TEXTS_AT_ONCE)):
            ours += [_vector(context, outputs) for outputs in outputs_of(context.model, batch)]
            theirs += [_vector(context, outputs) for outputs in baseline(batch)]
            advance(len(batch))
    a, b = np.array(ours, np.float64), np.array(theirs, np.float64)
    if a.shape != b.shape:
        raise InputError(f"its vectors have {a.shape[1]} channels, and those to compare with {b.shape[1]}")
    if context.signature.encoding and context.signature.encoding.labels:
        cosines, scores = (_unit(a.T) * _unit(b.T)).sum(axis=1), [a.ravel(), b.ravel()]
    else:
        cosines, firsts = (_unit(a) * _unit(b)).sum(axis=1), (_unit(x[:_RANKED_TEXTS]) for x in (a, b))
        scores = [(x @ x.T)[np.triu_indices(len(x), 1)] for x in firsts]
    cosines = np.nan_to_num(cosines, nan=-1).clip(max=1)
    ranks = [each.argsort().argsort() for each in scores]
    return {
        "mean_cosine": float(cosines.mean()),
        "least_cosine": float(cosines.min()),
        "rank_agreement": float(np.asarray(np.corrcoef(ranks))[0, 1]) if len(ranks[0]) > 1 else None,
        "texts": len(passages),
    }


def _inputs(context: VerifyContext, passages: Sequence[str], length: int) -> Iterator[ReferenceInput]:
    """Each passage as a row. A reranker's query is the first passage, and a layer gets a vector a word."""
    if (encoding := context.signature.encoding) is None:
        for passage in passages:
            seeds = (zlib.crc32(word.encode()) for word in passage.split()[:length])
            vectors = [np.random.default_rng(seed).standard_normal(context.signature.width) for seed in seeds]
            yield context.layer_inputs.for_reference(np.array(vectors, np.float32))
        return
    tokenizer, query = PairTokenizer(context.text_files, encoding, length), passages[: encoding.labels == 1]
    for passage in passages:
        ids, types = tokenizer.encode(*query, passage)
        if not ids or max(ids) >= encoding.vocab_size:
            raise InputError("every passage of the text must have tokens, all inside the model's vocabulary")
        yield ReferenceInput(np.array(ids), token_types=np.array(types), mods=context.traits.mods)


def _vector(context: VerifyContext, outputs: Array) -> Array:
    """One vector for a text: a classifier's logits, an embedder's pooled states, or a layer's mean output."""
    if (encoding := context.signature.encoding) is None:
        return np.asarray(outputs.mean(axis=0))
    return outputs[0, -encoding.labels :] if encoding.labels else pooled(encoding, outputs)


def _unit(rows: Array) -> Array:
    return np.asarray(rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-30))
