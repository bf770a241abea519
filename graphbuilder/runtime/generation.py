"""The decode loop."""

from collections.abc import Iterator, Sequence

import numpy as np

from graphbuilder.core.errors import NumericError, OptionError
from graphbuilder.core.signature import Role
from graphbuilder.core.weights import Floats
from graphbuilder.runtime.answer import Answer
from graphbuilder.runtime.text.lookup import Guesser
from graphbuilder.runtime.token_rows import TokenRows

# In place of a token, where the logits are not finite.
_NO_TOKEN = -1


def generate(state: TokenRows, answers: Sequence[Answer], *, lookup: bool = False) -> Iterator[None]:
    """Writes the answers, and pauses after each step.

    The state may hold the start of their prompts already.
    """
    if lookup and len(answers) > 1:
        raise OptionError("--lookup takes one prompt at a time")
    state.batch_of(len(answers)).expect(answers[0].limit)
    unfed = [answer.prompt[len(cached) :] for answer, cached in zip(answers, state.tokens, strict=True)]
    return _decode_with_guesses(state, answers[0], unfed[0]) if lookup else _decode(state, answers, unfed)


def advance(state: TokenRows, answers: Sequence[Answer], unfed: Sequence[list[int]]) -> list[Answer]:
    """Feeds each row, and adds a token to its answer unless that has ended.

    Returns those whose logits failed.
    """
    if Role.NEXT_TOKEN in state.engine.manifest.outputs and not any(
        answer.needs_logits for answer in answers
    ):
        return _add(state, answers, state.likeliest_tokens(unfed).tolist(), None)
    # Picking finds a NaN without another pass over the logits.
    return _pick_and_add(state, answers, state.last_logits(unfed, check_finite=False))


def _decode(state: TokenRows, answers: Sequence[Answer], unfed: list[list[int]]) -> Iterator[None]:
    while any(answer.finish_reason is None for answer in answers):
        _check(state, advance(state, answers, unfed))
        unfed = [[] if answer.finish_reason else answer.tokens[-1:] for answer in answers]
        yield


def _decode_with_guesses(state: TokenRows, answer: Answer, unfed: list[int]) -> Iterator[None]:
    """Guesses are fed along with the last token, and kept only while the model picks the same ones.

    Every token is picked from the model's own logits, so sampling keeps its distribution.
    """
    guesser = Guesser(answer.prompt)
    while answer.finish_reason is None:
        done = len(answer.tokens)
        if guesses := guesser.guess(answer.limit - done - 1) if done else []:
            for accepted, logits in enumerate(state.all_logits([unfed + guesses])[0]):
                _check(state, _pick_and_add(state, [answer], logits[None]))
                if answer.finish_reason or answer.tokens[-1:] != guesses[accepted : accepted + 1]:
                    break
            state.rewind([state.lengths[0] - len(guesses) + accepted])
            guesser.learn(len(guesses), accepted)
        else:
            _check(state, advance(state, [answer], [unfed]))
        for token in answer.tokens[done:]:
            guesser.add(token)
        unfed = answer.tokens[-1:]
        yield


def _pick_and_add(state: TokenRows, answers: Sequence[Answer], logits: Floats) -> list[Answer]:
    picked, logits = [], logits if state.engine.check_finite else np.nan_to_num(logits)
    for answer, row in zip(answers, logits, strict=True):
        try:
            picked.append(0 if answer.finish_reason else answer.pick(row))
        except NumericError:
            picked.append(_NO_TOKEN)
    return _add(state, answers, picked, logits)


def _add(
    state: TokenRows, answers: Sequence[Answer], picked: list[int], logits: Floats | None
) -> list[Answer]:
    if state.engine.world.processes > 1:
        picked = state.engine.world.from_first_rank(np.array(picked, np.int64)).tolist()
    for row, (answer, token) in enumerate(zip(answers, picked, strict=True)):
        if token != _NO_TOKEN and answer.finish_reason is None:
            answer.add(token, None if logits is None else logits[row])
    return [answer for answer, token in zip(answers, picked, strict=True) if token == _NO_TOKEN]


def _check(state: TokenRows, failed: Sequence[Answer]) -> None:
    if failed and state.batch:
        raise state.batch.not_finite()
