"""`State.feed` of an encoder: token ids in, and hidden states out. It keeps nothing between feeds."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from graphbuilder.core.signature import Role
from graphbuilder.core.weights import Floats
from graphbuilder.runtime.cache.batch import BatchCache
from graphbuilder.runtime.engine.runner import Chunk
from graphbuilder.runtime.feeders.base import Feeder
from graphbuilder.runtime.inputs.arrays import TokenIds, token_rows
from graphbuilder.util.errors import InputError


class EncoderFeeder(Feeder):
    def feed(
        self,
        cache: BatchCache,
        input_ids: TokenIds,
        *,
        token_type_ids: TokenIds | None = None,
        **token_inputs: ArrayLike,
    ) -> Floats:
        return self.encode(cache, input_ids, token_type_ids, token_inputs)[0]

    def encode(
        self,
        cache: BatchCache,
        input_ids: TokenIds,
        token_types: TokenIds | None,
        token_inputs: Mapping[str, ArrayLike] | None = None,
    ) -> tuple[Floats, Floats]:
        """The hidden states [batch, longest row, hidden], and the logits [batch, longest row, labels or 0].

        A text's logits stand at each of its tokens.
        """
        encoding = self.signature.encoding
        assert encoding is not None
        rows = token_rows(input_ids, encoding.vocab_size)
        counts = list(map(len, rows))
        types = [[0] * count for count in counts]
        if token_types is not None:
            types = token_rows(token_types, encoding.token_types)
        if 0 in counts or list(map(len, types)) != counts:
            raise InputError("every row needs some tokens, and as many token types if it has any")
        self.admit(cache, counts, token_inputs or {})
        width = max(counts)
        given: dict[str, list[list[int]]] = {
            role: [row + [0] * (width - len(row)) for row in values]
            for role, values in ((Role.TOKEN_IDS, rows), (Role.TOKEN_TYPES, types))
        }
        step = self.runner.run(cache, Chunk(range(len(rows)), counts, width), given)
        real = np.arange(width) < np.array(counts)[:, None]
        states = np.where(real[..., None], step.output(Role.HIDDEN_STATES), np.float32(0))
        self.runner.check_finite(states)
        if not encoding.labels:
            return states, states[..., :0]
        logits = step.output(Role.LOGITS).reshape(len(rows), -1, encoding.labels)
        return states, np.where(real[..., None], logits, np.float32(0))
