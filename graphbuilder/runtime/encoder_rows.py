"""Feeds token ids to an encoder, which keeps nothing from one step to the next."""

from collections.abc import Iterator, Sequence

import numpy as np

from graphbuilder.core.errors import InputError
from graphbuilder.core.signature import Role
from graphbuilder.core.weights import Floats
from graphbuilder.runtime import inputs
from graphbuilder.runtime.engine import Engine
from graphbuilder.runtime.execution.devices import HOST
from graphbuilder.runtime.rows import Rows

# The padded tokens of one step, on a CPU and on a GPU.
_STEP_TOKENS = {True: 1 << 10, False: 1 << 14}
# A row joins longer ones only if it has at least this share of their length.
_LEAST_FILL = 0.85


class EncoderRows(Rows):
    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        assert engine.manifest.signature.encoding is not None
        self.encoding = engine.manifest.signature.encoding

    def feed(self, input_ids: inputs.TokenIds, *, token_type_ids: inputs.TokenIds | None = None) -> Floats:
        return self.run(input_ids, token_type_ids)[0]

    def run(self, input_ids: inputs.TokenIds, token_types: inputs.TokenIds | None) -> tuple[Floats, Floats]:
        """The hidden states [batch, longest row, hidden], and the logits [batch, labels or 0]."""
        rows = inputs.token_rows(input_ids, self.encoding.vocab_size)
        counts = list(map(len, rows))
        types = [[0] * count for count in counts]
        if token_types is not None:
            types = inputs.token_rows(token_types, self.encoding.token_types)
        if 0 in counts or list(map(len, types)) != counts:
            raise InputError("every row needs some tokens, and as many token types if it has any")
        batch, width = self.batch_of(len(rows)), max(counts)
        batch.check_room(counts)
        given = {
            role: [row + [0] * (width - len(row)) for row in values]
            for role, values in ((Role.TOKEN_IDS, rows), (Role.TOKEN_TYPES, types))
        }
        step = batch.step(given, counts, width)
        real = np.arange(width) < np.array(counts)[:, None]
        states = np.where(real[..., None], step.output(Role.HIDDEN_STATES), np.float32(0))
        batch.check_finite(states)
        return states, step.output(Role.LOGITS).copy() if self.encoding.labels else states[:, 0, :0]

    def each(
        self, rows: Sequence[list[int]], token_types: Sequence[list[int]]
    ) -> Iterator[tuple[int, Floats, Floats]]:
        """Each row's index, hidden states and logits. Rows of like length run together, to spare padding."""
        most = _STEP_TOKENS[self.engine.programs[0].device == HOST]
        groups: list[list[int]] = []
        for index in sorted(range(len(rows)), key=lambda index: -len(rows[index])):
            width = len(rows[groups[-1][0]]) if groups else 0
            if groups and len(rows[index]) >= _LEAST_FILL * width and (len(groups[-1]) + 1) * width <= most:
                groups[-1].append(index)
            else:
                groups.append([index])
        for group in groups:
            states, logits = self.run([rows[i] for i in group], [token_types[i] for i in group])
            for place, index in enumerate(group):
                yield index, states[place, : len(rows[index])], logits[place]
