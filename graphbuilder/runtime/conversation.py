"""What `model.chat()` returns."""

from collections.abc import Iterator
from typing import Any, Unpack

from graphbuilder.core.errors import InputError
from graphbuilder.runtime.answer import Answer, Completion, Generation
from graphbuilder.runtime.engine import Engine
from graphbuilder.runtime.generation import generate
from graphbuilder.runtime.prompts import encode_prompt
from graphbuilder.runtime.text.tokenizer import Tokenizer, checked_prompt
from graphbuilder.runtime.token_rows import TokenRows


class Chat:
    """A conversation that keeps its cache, so that each turn feeds only what is new.

    `messages` may be edited between turns, and `last` is the latest answer in full. A turn that fails, or
    whose stream is not read to its end, leaves both as they were.
    """

    def __init__(self, engine: Engine, tokenizer: Tokenizer, options: Generation) -> None:
        if not tokenizer.template:
            raise InputError("this model has no chat template, so it takes only a plain prompt")
        # So that a wrong option is refused now.
        Answer(engine.manifest, [], options, None)
        self.messages: list[dict[str, Any]] = []
        self.last: Completion | None = None
        self._state, self._tokenizer, self._options = TokenRows(engine), tokenizer, options
        self._writing: Answer | None = None

    def send(self, text: str, **options: Unpack[Generation]) -> str:
        """The answer to a user's turn. `options` overrule the conversation's for this turn."""
        return "".join(self.stream(text, **options))

    def stream(self, text: str, **options: Unpack[Generation]) -> Iterator[str]:
        """The same, piece by piece."""
        if not isinstance(text, str):
            raise InputError(f"a turn is text, not {type(text).__name__}; other messages go into `messages`")
        options, state = self._options | options, self._state
        turn = {"role": "user", "content": checked_prompt(text)}
        prompt = encode_prompt(self._tokenizer, [*self.messages, turn], True, options)
        answer = self._writing = Answer(
            state.engine.manifest, prompt.tokens, options, prompt.decoder(self._tokenizer)
        )
        if state.lengths:
            state.rewind([state.reusable(0, prompt.tokens)])
        return self._pieces(turn, answer, generate(state, [answer], lookup=options.get("lookup", False)))

    def _pieces(self, turn: dict[str, Any], answer: Answer, steps: Iterator[None]) -> Iterator[str]:
        while answer.finish_reason is None:
            if self._writing is not answer:
                raise InputError("a later turn has begun, so this one cannot go on")
            next(steps)
            if text := answer.new_text():
                yield text
        self.last = answer.completion()
        self.messages += [turn, {"role": "assistant", "content": self.last.text}]
