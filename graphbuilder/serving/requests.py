"""What passes between the HTTP side and the engine. Requests go to the other ranks too, so they are data."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count

from graphbuilder.runtime.engine.sampling_params import SamplingParams
from graphbuilder.runtime.engine.sequence import Output
from graphbuilder.runtime.tasks.embed import PoolingSequence
from graphbuilder.runtime.tasks.images import PictureSequence
from graphbuilder.runtime.tasks.transcribe import TranscriptionSequence
from graphbuilder.text.prompts import Prompt
from graphbuilder.util.errors import Error


@dataclass(frozen=True)
class GenerationRequest:
    """A prompt and its checked options for each sequence."""

    prompts: list[Prompt]
    params: list[SamplingParams]

    def __len__(self) -> int:
        return len(self.prompts)


@dataclass(frozen=True)
class EmbeddingRequest:
    sequences: list[PoolingSequence] | list[PictureSequence]

    def __len__(self) -> int:
        return len(self.sequences)

    @property
    def tokens(self) -> int:
        return sum(len(sequence.tokens) for sequence in self.sequences)


@dataclass(frozen=True)
class TranscriptionRequest:
    sequences: list[TranscriptionSequence]

    def __len__(self) -> int:
        return len(self.sequences)


Request = GenerationRequest | EmbeddingRequest | TranscriptionRequest


@dataclass
class SchedulerInput:
    """What has happened since the last step, by request id."""

    new: dict[int, Request] = field(default_factory=dict)
    aborted: list[int] = field(default_factory=list)
    closed: bool = False


class QueueFullError(Error):
    """The server has as many open requests as it takes."""


class RequestQueue:
    """Takes up to `most` open requests from any thread, and hands them to the engine's."""

    def __init__(self, most: int) -> None:
        self._most, self._ids = most, count()
        self._input, self._changed = SchedulerInput(), threading.Condition()
        self._listeners: dict[int, Callable[[Output], object]] = {}

    @property
    def open_requests(self) -> int:
        return len(self._listeners)

    def submit(self, request: Request, listener: Callable[[Output], object]) -> int:
        """Opens a request whose outputs go to `listener`, and returns its id."""
        with self._changed:
            if self.open_requests >= self._most:
                raise QueueFullError(
                    f"the server has the {self._most} requests that it takes; try again later"
                )
            request_id = next(self._ids)
            self._input.new[request_id], self._listeners[request_id] = request, listener
            self._changed.notify()
        return request_id

    def finish(self, request_id: int) -> None:
        """Closes a request, and aborts whatever is left of it."""
        with self._changed:
            if self._listeners.pop(request_id, None) and self._input.new.pop(request_id, None) is None:
                self._input.aborted.append(request_id)

    def close(self) -> None:
        with self._changed:
            self._input.closed = True

    def take(self, timeout: float) -> SchedulerInput:
        """The input of the next step. It waits up to `timeout` seconds for a new request."""
        with self._changed:
            self._changed.wait_for(lambda: self._input.new, timeout)
            taken, self._input = self._input, SchedulerInput()
        return taken

    def deliver(self, output: Output) -> None:
        if listener := self._listeners.get(output.request_id):
            listener(output)
