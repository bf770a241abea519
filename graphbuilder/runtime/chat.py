"""What `model.chat()` returns."""

from collections.abc import Iterator
from typing import Any, Unpack

from graphbuilder.runtime.engine.engine import Engine
from graphbuilder.runtime.engine.sampling_params import GenerationOptions, SamplingParams
from graphbuilder.runtime.engine.scheduler import SchedulerConfig
from graphbuilder.runtime.engine.sequence import Completion, GenerationSequence
from graphbuilder.runtime.tasks.generate import GenerationTask
from graphbuilder.text.tokenizer import checked_prompt
from graphbuilder.util.errors import InputError

Parts = list[dict[str, Any]]


class Chat:
    """A conversation that keeps its cache, so that each turn feeds only what is new.

    `messages` may be edited between turns, and `last` is the latest answer in full. A turn that fails, or
    whose stream is not read to its end, leaves both as they were.
    """

    def __init__(self, task: GenerationTask, options: GenerationOptions) -> None:
        if not task.tokenizer.template:
            raise InputError("this model has no chat template, so it takes only a plain prompt")
        SamplingParams.of(options)
        self.messages: list[dict[str, Any]] = []
        self.last: Completion | None = None
        self._task, self._options = task, options
        self._engine = Engine(task, SchedulerConfig(keeps_caches=True))
        self._turns = 0
        # The latest sequence that ran, which holds the cache.
        self._sequence: GenerationSequence | None = None

    def send(self, text: str | Parts, **options: Unpack[GenerationOptions]) -> str:
        """The answer to a user's turn: a text, or a message's parts, which may be pictures.

        `options` overrule the conversation's for this turn.
        """
        return "".join(self.stream(text, **options))

    def stream(self, text: str | Parts, **options: Unpack[GenerationOptions]) -> Iterator[str]:
        """The answer to a user's turn, piece by piece."""
        has_parts = isinstance(text, list) and all(isinstance(part, dict) and "type" in part for part in text)
        if not (isinstance(text, str) or has_parts):
            raise InputError(f"a turn is text, not {type(text).__name__}; other messages go into `messages`")
        params = SamplingParams.of(self._options | options)
        turn = {"role": "user", "content": checked_prompt(text) if isinstance(text, str) else text}
        prompt = self._task.encode([*self.messages, turn], params)
        self._turns += 1
        (sequence,) = self._task.sequences([prompt], params)
        return self._pieces(turn, sequence, self._turns)

    def _pieces(self, turn: dict[str, Any], sequence: GenerationSequence, number: int) -> Iterator[str]:
        self._check_is_latest(number)
        self._hand_cache_to(sequence)
        for output in self._engine.run([sequence]):
            if output.text:
                yield output.text
            if isinstance(output.result, Completion):
                self.last = output.result
                self.messages += [turn, {"role": "assistant", "content": self.last.text}]
                return
            self._check_is_latest(number)

    def _check_is_latest(self, number: int) -> None:
        if number != self._turns:
            raise InputError("a later turn has begun, so this one cannot go on")

    def _hand_cache_to(self, sequence: GenerationSequence) -> None:
        """Ends the previous turn, and gives the new one what they share of its cache."""
        with self._task.executor.turn:
            self._engine.scheduler.abort(sequence.request_id)
            # In this order, an interruption leaves the cache with a sequence whose tokens it holds.
            if (previous := self._sequence) and previous.cache:
                previous.cache.trim(
                    previous.common_length(sequence, min(previous.computed, sequence.reusable))
                )
                sequence.cache = previous.cache
            self._sequence = sequence
