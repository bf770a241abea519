"""The decode loop."""

from collections.abc import Collection, Iterator

import numpy as np
from numpy.typing import NDArray

from graphbuilder.core.errors import InputError, NumericError, OptionError
from graphbuilder.core.specs import DecoderSpec
from graphbuilder.runtime import inputs
from graphbuilder.runtime.engine import Engine
from graphbuilder.runtime.sampling import Sampler
from graphbuilder.runtime.states import decoder_step, not_finite
from graphbuilder.runtime.stepper import Lengths, Stepper

DEFAULT_NEW_TOKENS = 256


def generate(
    engine: Engine,
    spec: DecoderSpec,
    rows: inputs.Rows,
    sampler: Sampler,
    limit: int | None,
    stop: Collection[int],
) -> Iterator[dict[int, int]]:
    """Each step's new token, by row. A row ends at a stop token, which is not given."""
    ids, lengths = inputs.padded(inputs.token_rows(rows, spec.vocab_size))
    # The last token is never fed back, so it needs no slot.
    room = spec.max_length - max(lengths) + 1
    if limit is None:
        limit = max(min(DEFAULT_NEW_TOKENS, room), 1)
    if isinstance(limit, bool) or not isinstance(limit, int | np.integer) or limit < 0:
        raise OptionError(f"max_new_tokens must be a whole number from 0 up, not {limit!r}")
    if limit > room > 0:
        raise InputError(
            f"the cache would be full: it holds {spec.max_length} tokens and the prompt has {max(lengths)}, "
            f"so at most {room} new ones fit (see --max-new-tokens and --max-length)"
        )
    return _decode(Stepper(engine, len(ids)), ids, lengths, sampler, limit, stop)


def _decode(
    stepper: Stepper,
    ids: NDArray[np.int64],
    lengths: Lengths,
    sampler: Sampler,
    limit: int,
    stop: Collection[int],
) -> Iterator[dict[int, int]]:
    going = list(range(len(ids)))
    chosen: list[int] = []
    for _ in range(limit):
        logits = stepper.advance(chosen) if len(going) == len(chosen) else None
        if logits is not None:
            tokens = _pick(stepper.engine, sampler, logits)
        else:
            if chosen:
                ids, lengths = np.array(chosen)[:, None], [int(row in going) for row in range(len(ids))]
            with stepper.feeding(lengths):
                tokens = _next_tokens(stepper, ids, lengths, sampler)
        chosen = stepper.engine.world.from_first_rank(tokens).tolist()
        going = [row for row in going if chosen[row] not in stop]
        if not going:
            return
        yield {row: chosen[row] for row in going}


def _pick(engine: Engine, sampler: Sampler, logits: NDArray[np.float32]) -> NDArray[np.int64]:
    try:
        return sampler.pick(logits if engine.check_finite else np.nan_to_num(logits))
    except NumericError:
        raise not_finite(engine) from None


def _next_tokens(
    stepper: Stepper, ids: NDArray[np.int64], lengths: Lengths, sampler: Sampler
) -> NDArray[np.int64]:
    """Logits are read where they lie, and greedy decoding on a GPU does not fetch them at all."""
    engine = stepper.engine
    tokens, logits = np.zeros(len(ids), np.int64), None
    for columns, counts in stepper.chunks(lengths):
        outputs = decoder_step(stepper, ids[:, columns], counts, False)
        moved = [row for row, count in enumerate(counts) if count]
        if sampler.greedy and "next_token" in outputs:
            tokens[moved] = outputs["next_token"].read()[moved, 0, 0]
            continue
        given = outputs["logits"].read()
        if given.shape[:2] == (len(moved), 1) and columns.stop == ids.shape[1]:
            logits = given[:, 0]
            continue
        if logits is None:
            logits = np.zeros((len(ids), given.shape[2]), np.float32)
        for row in moved:
            logits[row] = given[row, min(counts[row], given.shape[1]) - 1]

    if logits is not None:
        return _pick(engine, sampler, logits)
    if engine.check_finite and tokens.min() < 0:
        raise not_finite(engine)
    return np.maximum(tokens, 0)
