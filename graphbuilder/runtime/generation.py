"""The decode loop."""

from collections.abc import Collection, Iterator

import numpy as np

from graphbuilder.core.errors import InputError, NumericError, OptionError
from graphbuilder.core.signature import Role
from graphbuilder.core.weights import Floats
from graphbuilder.runtime import inputs
from graphbuilder.runtime.engine import Engine
from graphbuilder.runtime.text.lookup import Guesser
from graphbuilder.runtime.text.sampling import Sampler
from graphbuilder.runtime.token_rows import TokenRows

DEFAULT_NEW_TOKENS = 256


def generate(
    engine: Engine,
    prompts: inputs.TokenIds,
    sampler: Sampler,
    limit: int | None,
    stop: Collection[int],
    *,
    lookup: bool = False,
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
    state.batch_of(len(rows)).expect(limit)
    if lookup and len(rows) > 1:
        raise OptionError("--lookup takes one prompt at a time")
    return (
        _decode_with_guesses(state, rows[0], sampler, limit, stop)
        if lookup
        else _decode(state, rows, sampler, limit, stop)
    )


def _decode(
    state: TokenRows, rows: list[list[int]], sampler: Sampler, limit: int, stop: Collection[int]
) -> Iterator[dict[int, int]]:
    active_rows = list(range(len(rows)))
    for _ in range(limit):
        chosen = _next_tokens(state, rows, sampler)
        active_rows = [row for row in active_rows if chosen[row] not in stop]
        if not active_rows:
            return
        tokens = {row: chosen[row] for row in active_rows}
        rows = [[tokens[row]] if row in tokens else [] for row in range(len(rows))]
        yield tokens


def _decode_with_guesses(
    state: TokenRows, prompt: list[int], sampler: Sampler, limit: int, stop: Collection[int]
) -> Iterator[dict[int, int]]:
    """Guesses are fed along with the last token, and kept only while the model picks the same ones.

    Every token is picked from the model's own logits, so sampling keeps its distribution.
    """
    guesser, unfed = Guesser(prompt), prompt
    while limit > 0:
        guesses = guesser.guess(limit - 1) if state.lengths else []
        if guesses:
            picked: list[int] = []
            for logits, guess in zip(state.all_logits([unfed + guesses])[0], [*guesses, None], strict=True):
                picked += _pick(state, sampler, logits[None])
                if picked[-1] != guess:
                    break
            state.rewind([state.lengths[0] - len(guesses) + len(picked) - 1])
            guesser.learn(len(guesses), len(picked) - 1)
        else:
            picked = _next_tokens(state, [unfed], sampler)
        for token in picked:
            if token in stop:
                return
            guesser.add(token)
            yield {0: token}
        limit, unfed = limit - len(picked), picked[-1:]


def _next_tokens(state: TokenRows, rows: list[list[int]], sampler: Sampler) -> list[int]:
    if sampler.greedy and Role.NEXT_TOKEN in state.engine.manifest.outputs:
        return list(state.engine.world.from_first_rank(state.likeliest_tokens(rows)).tolist())
    # Picking finds a NaN without another pass over the logits.
    return _pick(state, sampler, state.last_logits(rows, check_finite=False))


def _pick(state: TokenRows, sampler: Sampler, logits: Floats) -> list[int]:
    try:
        picked = sampler.pick(logits if state.engine.check_finite else np.nan_to_num(logits))
    except NumericError:
        raise state.batch_of(len(logits)).not_finite() from None
    return list(state.engine.world.from_first_rank(picked).tolist())
