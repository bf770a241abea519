"""The decode loop."""

from collections.abc import Collection, Iterator

import numpy as np

from graphbuilder.core.errors import InputError, OptionError
from graphbuilder.core.signature import Role
from graphbuilder.runtime import inputs
from graphbuilder.runtime.engine import Engine
from graphbuilder.runtime.text.sampling import Sampler
from graphbuilder.runtime.token_rows import TokenRows

DEFAULT_NEW_TOKENS = 256


def generate(
    engine: Engine, prompts: inputs.TokenIds, sampler: Sampler, limit: int | None, stop: Collection[int]
) -> Iterator[dict[int, int]]:
    """Each step's new token, by row. A row ends at a stop token, which is not given."""
    state, max_length = TokenRows(engine), engine.manifest.signature.max_length
    rows = inputs.token_rows(prompts, state.vocab_size)
    longest = max(map(len, rows))
    # The last token is never fed back, so it needs no slot.
    room = max_length - longest + 1
    if limit is None:
        limit = max(min(DEFAULT_NEW_TOKENS, room), 1)
    if isinstance(limit, bool) or not isinstance(limit, int | np.integer) or limit < 0:
        raise OptionError(f"max_new_tokens must be a whole number from 0 up, not {limit!r}")
    if limit > room > 0:
        raise InputError(
            f"the cache would be full: it holds {max_length} tokens and the prompt has {longest}, "
            f"so at most {room} new ones fit (see --max-new-tokens and --max-length)"
        )
    return _decode(state, rows, sampler, limit, stop)


def _decode(
    state: TokenRows, rows: list[list[int]], sampler: Sampler, limit: int, stop: Collection[int]
) -> Iterator[dict[int, int]]:
    engine, active_rows = state.engine, list(range(len(rows)))
    graph_picks = sampler.greedy and Role.NEXT_TOKEN in engine.manifest.outputs
    for _ in range(limit):
        if graph_picks:
            picked = state.likeliest_tokens(rows)
        else:
            logits = state.last_logits(rows)
            picked = sampler.pick(logits if engine.check_finite else np.nan_to_num(logits))
        chosen = engine.world.from_first_rank(picked).tolist()
        active_rows = [row for row in active_rows if chosen[row] not in stop]
        if not active_rows:
            return
        tokens = {row: chosen[row] for row in active_rows}
        rows = [[tokens[row]] if row in tokens else [] for row in range(len(rows))]
        yield tokens
