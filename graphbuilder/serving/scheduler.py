"""Runs every request in one batch. Each rank has a scheduler, and the same orders keep them in step."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from graphbuilder.core.errors import Error, InputError, RankError
from graphbuilder.folder.manifest import Manifest
from graphbuilder.runtime.answer import Answer
from graphbuilder.runtime.generation import advance
from graphbuilder.runtime.model import Model
from graphbuilder.runtime.token_rows import TokenRows
from graphbuilder.serving.jobs import Embedding, Limits, Orders, Update

# The most tokens of a prompt that are fed while others wait for their next token, and when none does.
_SHARED_CHUNK, _LONE_CHUNK = 64, 256
# How many finished rows are kept, for later prompts that start as they did.
_KEPT_ROWS = 16
# Fewer tokens than this are computed again sooner than they are copied.
_LEAST_REUSE = 8


def cache_tokens(manifest: Manifest, limits: Limits) -> int:
    """How many tokens fit in the cache memory, on all ranks together."""
    each = (
        sum(cache.bytes_per_token for rank in manifest.ranks for cache in rank.caches)
        // manifest.options.ring
    )
    return limits.cache_bytes // max(each, 1)


@dataclass(eq=False)
class _Request:
    """Its tokens are in `row` of `state`: one of its own while it reads its prompt, and then the batch's."""

    number: int
    answer: Answer
    state: TokenRows
    row: int = 0
    reported: int = 0

    @property
    def fed(self) -> int:
        return len(self.state.tokens[self.row]) if self.state.tokens else 0

    @property
    def most_tokens(self) -> int:
        return len(self.answer.prompt) + self.answer.limit


class Scheduler:
    """Each step reads a chunk of one prompt, and adds a token to every answer that has begun."""

    def __init__(self, model: Model, limits: Limits, deliver: Callable[[int, Update], None]) -> None:
        self._model, self._engine, self._deliver = model, model._engine, deliver
        self._most_rows, self._most_tokens = limits.batch, cache_tokens(self._engine.manifest, limits)
        self._waiting: deque[_Request] = deque()
        self._reading: list[_Request] = []
        self._writing: list[_Request] = []
        self._kept: list[TokenRows] = []
        self._steps = 0

    @property
    def is_idle(self) -> bool:
        return not (self._waiting or self._reading or self._writing)

    def step(self, orders: Orders) -> None:
        for request in [*self._waiting, *self._reading, *self._writing]:
            if request.number in orders.cancelled:
                self._retire(request)
        for number, job in orders.new.items():
            if isinstance(job, Embedding):
                self._embed(number, job)
            else:
                decoder = job.prompt.decoder(self._model.tokenizer)
                answer = Answer(self._engine.manifest, job.prompt.tokens, job.options, decoder)
                self._waiting.append(_Request(number, answer, TokenRows(self._engine)))
        while self._waiting and self._has_room_for(self._waiting[0]):
            self._reading.append(self._waiting.popleft())
        self._forget()
        self._steps += 1
        if self._reading:
            # In turn, so that a long prompt neither holds up short ones nor waits for ever.
            nearest = min(self._reading, key=lambda request: len(request.answer.prompt) - request.fed)
            request = nearest if self._steps % 2 else self._reading[0]
            with self._failing([request]):
                self._read(request)
        if self._writing:
            with self._failing(self._writing):
                self._write()

    def _embed(self, number: int, job: Embedding) -> None:
        try:
            self._deliver(number, Update(result=self._model._retriever.embed(job.texts)))
        except RankError:
            raise
        except Error as error:
            self._deliver(number, Update(result=error))

    def _has_room_for(self, request: _Request) -> bool:
        running = [*self._reading, *self._writing, request]
        return len(running) <= self._most_rows and _reserved(running) <= self._most_tokens

    def _read(self, request: _Request) -> None:
        self._reuse_prefix(request)
        chunk = _SHARED_CHUNK if self._writing else _LONE_CHUNK
        unfed = request.answer.prompt[request.fed :]
        if len(unfed) > chunk:
            request.state.last_logits([unfed[:chunk]])
            return
        self._reading.remove(request)
        self._writing.append(request)
        self._advance(request.state, [request], [unfed])

    def _reuse_prefix(self, request: _Request) -> None:
        """From a finished row, or one that is running."""
        places = [(state, 0) for state in self._kept]
        places += [(other.state, other.row) for other in (*self._reading, *self._writing) if other.fed]
        lengths = [state.reusable(row, request.answer.prompt) for state, row in places]
        if (best := max(lengths, default=0)) >= request.fed + _LEAST_REUSE:
            state, row = places[lengths.index(best)]
            request.state = state.prefix(row, best)
            if state in self._kept:
                self._kept.remove(state)
                self._kept.append(state)

    def _write(self) -> None:
        requests = list(self._writing)
        batch = requests[0].state
        if len(batch.tokens) != len(requests) or any(request.state is not batch for request in requests):
            batch = batch.of_rows([(request.state, request.row) for request in requests])
            for row, request in enumerate(requests):
                request.state, request.row = batch, row
        self._advance(batch, requests, [request.answer.tokens[-1:] for request in requests])

    def _advance(self, state: TokenRows, requests: Sequence[_Request], unfed: Sequence[list[int]]) -> None:
        failed = advance(state, [request.answer for request in requests], unfed)
        for request in requests:
            answer = request.answer
            if answer in failed:
                self._fail(request, state.batch_of(len(requests)).not_finite())
                continue
            logprobs, request.reported = answer.logprobs[request.reported :], len(answer.logprobs)
            result = answer.completion() if answer.finish_reason else None
            self._deliver(request.number, Update(answer.new_text(), logprobs, result))
            if result:
                self._retire(request)

    def _retire(self, request: _Request) -> None:
        self._remove(request)
        if request.fed >= _LEAST_REUSE:
            tokens = request.state.tokens[request.row]
            # An earlier turn of the same conversation has nothing more to offer.
            self._kept = [state for state in self._kept if state.tokens[0] != tokens[: len(state.tokens[0])]]
            # Keeping a row is only a saving, so a lack of memory for it is no failure.
            with suppress(InputError):
                self._kept.append(request.state.prefix(request.row, request.fed))
            self._forget()

    def _forget(self) -> None:
        """The kept rows that were used longest ago make room."""
        room = self._most_tokens - _reserved([*self._reading, *self._writing])
        while len(self._kept) > _KEPT_ROWS or sum(len(state.tokens[0]) for state in self._kept) > max(
            room, 0
        ):
            del self._kept[0]

    def _remove(self, request: _Request) -> None:
        for group in (self._waiting, self._reading, self._writing):
            if request in group:
                group.remove(request)

    def _fail(self, request: _Request, error: Error) -> None:
        self._remove(request)
        self._deliver(request.number, Update(result=error))

    @contextmanager
    def _failing(self, requests: Sequence[_Request]) -> Iterator[None]:
        """An error inside ends these requests, and the others go on."""
        try:
            yield
        except RankError:
            raise
        except (Error, MemoryError) as error:
            for request in list(requests):
                self._fail(request, Error(str(error) or "the server ran out of memory"))


def _reserved(requests: Sequence[_Request]) -> int:
    """The rows of a batch all have room for the longest."""
    return len(requests) * max((request.most_tokens for request in requests), default=0)
