"""Embeds and reranks texts with an encoder, as sentence-transformers does."""

from collections import abc
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
import safetensors.numpy

from graphbuilder.core.source import DENSE_WEIGHTS
from graphbuilder.core.weights import Floats
from graphbuilder.runtime.cache.batch import BatchCache
from graphbuilder.runtime.engine.engine import Engine
from graphbuilder.runtime.engine.runner import ModelRunner
from graphbuilder.runtime.engine.sequence import Output, Sequence
from graphbuilder.runtime.execution.executor import Executor
from graphbuilder.runtime.feeders.hidden_states import EncoderFeeder
from graphbuilder.runtime.inputs.token_inputs import TokenInputs, with_token_inputs
from graphbuilder.specs.layers import Pooling
from graphbuilder.specs.models import DenseActivation
from graphbuilder.text.pair_tokenizer import PairTokenizer
from graphbuilder.text.prompts import Prompt
from graphbuilder.util.errors import DamageError, InputError, OptionError

# A sequence shares a pass with longer ones only if it has at least this share of their length.
_LEAST_FILL = 0.85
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


@dataclass(frozen=True)
class Tag:
    """A token's likeliest label, its probability, and the token's place in the text."""

    label: str
    score: float
    start: int
    end: int


class PoolingSequence(Sequence):
    """A text whose result is its embedding, or with `gives_logits`, its tokens' logits [tokens, labels]."""

    def __init__(self, prompt: Prompt, token_types: list[int], index: int, *, gives_logits: bool) -> None:
        super().__init__(prompt, index)
        self.token_types, self.gives_logits = token_types, gives_logits
        if not prompt.tokens:
            raise InputError(f"text {index} is empty: this tokenizer makes no tokens of it")


class EmbeddingTask:
    """Turns texts into sequences, and runs them for an engine."""

    def __init__(self, executor: Executor) -> None:
        signature, files = executor.signature, executor.side_files
        if signature.encoding is None:
            raise InputError("only an encoder, such as BERT, can embed and rerank texts")
        self.executor, self._encoding = executor, signature.encoding
        self.has_classifier = self._encoding.labels is not None
        self._tokenizer = PairTokenizer(files, self._encoding, signature.max_length)
        try:
            self._dense = safetensors.numpy.load(files[DENSE_WEIGHTS]) if self._encoding.dense else {}
        except (KeyError, safetensors.SafetensorError):
            raise DamageError(f"the build's {DENSE_WEIGHTS} is missing or truncated") from None
        self.width = len(self._embedding(np.ones((1, signature.width or 0), np.float32)))

    def texts(self, texts: abc.Sequence[str], token_inputs: TokenInputs = None) -> list[PoolingSequence]:
        """A sequence for each text to embed."""
        encoded = list(map(self._tokenizer.encode, _checked(texts)))
        return self._sequences(encoded, token_inputs, gives_logits=False)

    def token_rows(
        self, rows: abc.Sequence[list[int]], token_inputs: TokenInputs = None
    ) -> list[PoolingSequence]:
        """A sequence for each row of token ids to embed."""
        for row in rows:
            self._tokenizer.check_ids(row)
        return self._sequences([(row, [0] * len(row)) for row in rows], token_inputs, gives_logits=False)

    def shortened(self, embeddings: Floats, dimensions: int | None) -> Floats:
        """The first `dimensions` of each embedding, normalised again if the model normalises."""
        if dimensions is None:
            return embeddings
        if (
            isinstance(dimensions, bool)
            or not isinstance(dimensions, Integral)
            or not 0 < dimensions <= self.width
        ):
            raise OptionError(
                f"dimensions must be a whole number from 1 to {self.width}, not {dimensions!r:.60}"
            )
        kept = embeddings[:, :dimensions]
        norms = np.maximum(np.linalg.norm(kept, axis=1, keepdims=True), np.float32(1e-12))
        shortened: Floats = kept / norms if self._encoding.normalize else kept.copy()
        return shortened

    def pairs(
        self, query: str, texts: abc.Sequence[str], token_inputs: TokenInputs = None
    ) -> list[PoolingSequence]:
        """A sequence for each text to score against the query."""
        if (labels := self._encoding.labels) != 1 or self._encoding.classifier.names:
            raise InputError(
                f"reranking needs a cross-encoder with one label, and this model has {labels or 'none'}"
            )
        (query,) = _checked([query])
        encoded = [self._tokenizer.encode(query, text) for text in _checked(texts)]
        return self._sequences(encoded, token_inputs, gives_logits=True)

    def tags(self, texts: abc.Sequence[str], token_inputs: TokenInputs = None) -> list[list[Tag]]:
        """A tag for each token of each text, other than those that the tokenizer adds."""
        if not (names := self._encoding.classifier.names):
            raise InputError("tagging needs a checkpoint that classifies tokens, as for named entities")
        encoded = [self._tokenizer.with_spans(text) for text in _checked(texts)]
        rows = self._sequences([(ids, [0] * len(ids)) for ids, _ in encoded], token_inputs, gives_logits=True)
        return [
            [_tag(names, logits[place], span) for place, span in spans.items()]
            for logits, (_, spans) in zip(Engine(self).results(rows), encoded, strict=True)
        ]

    def split(
        self, runner: ModelRunner, batch: Mapping[PoolingSequence, int]
    ) -> Iterator[dict[PoolingSequence, int]]:
        """Groups of like length, to spare padding."""
        ranked = sorted(batch, key=lambda sequence: -batch[sequence])
        while ranked:
            width = batch[ranked[0]]
            most = max(self.executor.device.step_tokens // width, 1)
            group = {each: batch[each] for each in ranked[:most] if batch[each] >= _LEAST_FILL * width}
            del ranked[: len(group)]
            yield group

    def run(self, runner: ModelRunner, group: Mapping[PoolingSequence, int]) -> list[Output]:
        ids, types = [each.tokens for each in group], [each.token_types for each in group]
        names = self.executor.signature.token_inputs
        values: dict[str, Any] = {name: [each.token_inputs[name] for each in group] for name in names}
        states, logits = EncoderFeeder(self.executor).encode(BatchCache(self.executor), ids, types, values)
        return [
            each.output(logits[row, :count] if each.gives_logits else self._embedding(states[row, :count]))
            for row, (each, count) in enumerate(group.items())
        ]

    def _sequences(
        self,
        encoded: abc.Sequence[tuple[list[int], list[int]]],
        token_inputs: TokenInputs,
        *,
        gives_logits: bool,
    ) -> list[PoolingSequence]:
        """A sequence for each pair of token ids and token types."""
        prompts = with_token_inputs(
            [Prompt(ids) for ids, _ in encoded], self.executor.signature, token_inputs
        )
        return [
            PoolingSequence(prompt, encoded[index][1], index, gives_logits=gives_logits)
            for index, prompt in enumerate(prompts)
        ]

    def _embedding(self, states: Floats) -> Floats:
        encoding = self._encoding
        vector = np.concatenate([_POOLINGS[mode](states) for mode in encoding.pooling], dtype=np.float32)
        for index, dense in enumerate(encoding.dense):
            product = self._dense[f"{index}.weight"] @ vector + self._dense.get(f"{index}.bias", 0)
            vector = _ACTIVATIONS[dense.activation](product)
        if encoding.normalize:
            vector = vector / max(np.linalg.norm(vector), np.float32(1e-12))
        return vector[: encoding.truncate_dim]


def _tag(names: abc.Sequence[str], logits: Floats, span: tuple[int, int]) -> Tag:
    return Tag(names[int(logits.argmax())], float(1 / np.exp(logits - logits.max()).sum()), *span)


def _checked(texts: abc.Sequence[str]) -> list[str]:
    listed = (
        list(texts) if isinstance(texts, Iterable) and not isinstance(texts, str | bytes | Mapping) else None
    )
    if listed is None or not all(isinstance(text, str) for text in listed):
        raise InputError('a query is a string, and texts are a list of them, such as ["a text", "another"]')
    return listed
