"""Embeds and reranks texts with an encoder, as sentence-transformers does."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from graphbuilder.core.errors import InputError
from graphbuilder.core.specs import Pooling
from graphbuilder.core.weights import Floats
from graphbuilder.runtime.encoder_rows import EncoderRows
from graphbuilder.runtime.engine import Engine
from graphbuilder.runtime.text.tokenizer import PairTokenizer

# Each takes one text's hidden states [tokens, hidden].
_POOLINGS: dict[Pooling, Callable[[Floats], Floats]] = {
    "cls": lambda states: states[0],
    "max": lambda states: states.max(axis=0),
    "mean": lambda states: states.mean(axis=0),
    "mean_sqrt_len_tokens": lambda states: states.sum(axis=0) / len(states) ** 0.5,
    "weightedmean": lambda states: np.average(states, axis=0, weights=np.arange(1, len(states) + 1)),
    "lasttoken": lambda states: states[-1],
}


class Retriever:
    def __init__(self, engine: Engine, text_files: Mapping[str, bytes]) -> None:
        signature = engine.manifest.signature
        if signature.encoding is None:
            raise InputError("only an encoder, such as BERT, can embed and rerank texts")
        self._rows, self._encoding, self._width = (
            EncoderRows(engine),
            signature.encoding,
            signature.width or 0,
        )
        length = min(self._encoding.text_length or signature.max_length, signature.max_length)
        self._tokenizer = PairTokenizer(text_files, length)

    def embed(self, texts: Sequence[str]) -> tuple[Floats, int]:
        """Also how many tokens were read."""
        encoding = self._encoding
        encoded = [self._encode(encoding.prompt + text) for text in _checked(texts)]
        vectors = np.zeros((len(encoded), self._width * len(encoding.pooling)), np.float32)
        for index, states, _ in self._rows.each([ids for ids, _ in encoded], [types for _, types in encoded]):
            vectors[index] = np.concatenate([_POOLINGS[mode](states) for mode in encoding.pooling])
        if encoding.normalize:
            vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
        return vectors, sum(len(ids) for ids, _ in encoded)

    def rerank(self, query: str, texts: Sequence[str]) -> Floats:
        if (labels := self._encoding.labels) != 1:
            raise InputError(
                f"reranking needs a cross-encoder with one label, and this model has {labels or 'none'}"
            )
        (query,) = _checked([query])
        encoded = [self._encode(query, text) for text in _checked(texts)]
        scores = np.zeros(len(encoded), np.float32)
        for index, _, logits in self._rows.each([ids for ids, _ in encoded], [types for _, types in encoded]):
            scores[index] = logits[0]
        return scores

    def _encode(self, *texts: str) -> tuple[list[int], list[int]]:
        encoding = self._encoding
        ids, types = self._tokenizer.encode(
            *(t.strip().lower() if encoding.lower_case else t.strip() for t in texts)
        )
        return ids, types if encoding.token_types > 1 else [0] * len(ids)


def _checked(texts: Sequence[str]) -> list[str]:
    listed = (
        list(texts) if isinstance(texts, Iterable) and not isinstance(texts, str | bytes | Mapping) else None
    )
    if listed is None or not all(isinstance(text, str) for text in listed):
        raise InputError('a query is a string, and texts are a list of them, such as ["a text", "another"]')
    return listed
