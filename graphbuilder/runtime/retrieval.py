"""Embeds and reranks texts with an encoder, as sentence-transformers does."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
import safetensors.numpy

from graphbuilder.core.errors import DamageError, InputError
from graphbuilder.core.model_specs import DenseActivation
from graphbuilder.core.source import DENSE_WEIGHTS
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
_ACTIVATIONS: dict[DenseActivation, Callable[[Floats], Floats]] = {
    "identity": lambda x: x,
    "tanh": np.tanh,
    "relu": lambda x: np.maximum(x, 0),
}


class Retriever:
    def __init__(self, engine: Engine, side_files: Mapping[str, bytes]) -> None:
        signature = engine.manifest.signature
        if signature.encoding is None:
            raise InputError("only an encoder, such as BERT, can embed and rerank texts")
        self._rows, self._encoding, self._width = (
            EncoderRows(engine),
            signature.encoding,
            signature.width or 0,
        )
        self._tokenizer = PairTokenizer(side_files, self._encoding, signature.max_length)
        try:
            self._dense = safetensors.numpy.load(side_files[DENSE_WEIGHTS]) if self._encoding.dense else {}
        except (KeyError, safetensors.SafetensorError):
            raise DamageError(f"the build's {DENSE_WEIGHTS} is missing or truncated") from None

    def embed(self, texts: Sequence[str]) -> tuple[Floats, int]:
        """The embeddings, and how many tokens were read."""
        encoding = self._encoding
        encoded = [self._tokenizer.encode(text) for text in _checked(texts)]
        vectors = np.zeros((len(encoded), self._width * len(encoding.pooling)), np.float32)
        for index, states, _ in self._rows.each([ids for ids, _ in encoded], [types for _, types in encoded]):
            vectors[index] = np.concatenate([_POOLINGS[mode](states) for mode in encoding.pooling])
        for index, dense in enumerate(encoding.dense):
            product = vectors @ self._dense[f"{index}.weight"].T + self._dense.get(f"{index}.bias", 0)
            vectors = _ACTIVATIONS[dense.activation](product)
        if encoding.normalize:
            vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
        return vectors[:, : encoding.truncate_dim].copy(), sum(len(ids) for ids, _ in encoded)

    def rerank(self, query: str, texts: Sequence[str]) -> Floats:
        if (labels := self._encoding.labels) != 1:
            raise InputError(
                f"reranking needs a cross-encoder with one label, and this model has {labels or 'none'}"
            )
        (query,) = _checked([query])
        encoded = [self._tokenizer.encode(query, text) for text in _checked(texts)]
        scores = np.zeros(len(encoded), np.float32)
        for index, _, logits in self._rows.each([ids for ids, _ in encoded], [types for _, types in encoded]):
            scores[index] = logits[0]
        return scores


def _checked(texts: Sequence[str]) -> list[str]:
    listed = (
        list(texts) if isinstance(texts, Iterable) and not isinstance(texts, str | bytes | Mapping) else None
    )
    if listed is None or not all(isinstance(text, str) for text in listed):
        raise InputError('a query is a string, and texts are a list of them, such as ["a text", "another"]')
    return listed
