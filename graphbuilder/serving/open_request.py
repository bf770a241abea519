"""A request from the moment that it is queued, on the HTTP side."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

from starlette.requests import ClientDisconnect
from starlette.requests import Request as HTTPRequest

from graphbuilder.runtime.engine.sequence import Output
from graphbuilder.serving.metrics import Metrics, RequestTimer
from graphbuilder.serving.replies import Reply
from graphbuilder.serving.requests import Request, RequestQueue
from graphbuilder.util.errors import Error


class OpenRequest:
    """A request in the queue. It is closed when its client leaves, or its reply is complete."""

    def __init__(self, queue: RequestQueue, metrics: Metrics, http: HTTPRequest, request: Request) -> None:
        self._outputs: asyncio.Queue[Output | None] = asyncio.Queue()
        self._queue, self._loop, self._timer = queue, asyncio.get_running_loop(), RequestTimer(metrics)
        self._results: list[Any] = [None] * len(request)
        self._id = queue.submit(request, self._receive)
        # The loop holds its tasks only weakly.
        self._watcher = asyncio.create_task(self._watch(http))

    async def results(self) -> list[Any]:
        """Each sequence's result, in order."""
        async for _ in self._each_output():
            pass
        return self._results

    async def stream(self, reply: Reply) -> AsyncIterator[str]:
        """The reply's server-sent events."""
        yield "".join(reply.opening())
        try:
            async for output in self._each_output():
                if events := reply.events(output):
                    yield "".join(events)
            yield "".join(reply.closing(self._results))
        except ClientDisconnect:
            return
        except Error as error:
            yield "".join(reply.failure(str(error)))

    async def _each_output(self) -> AsyncIterator[Output]:
        unfinished = len(self._results)
        try:
            while unfinished:
                if (output := await self._outputs.get()) is None:
                    raise ClientDisconnect
                if isinstance(output.result, Error):
                    # The request was checked, so the fault is the server's.
                    raise Error(str(output.result))
                if output.result is not None:
                    self._results[output.index], unfinished = output.result, unfinished - 1
                self._timer.observe(output, is_last=not unfinished)
                yield output
        finally:
            self._queue.finish(self._id)

    def _receive(self, output: Output) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._outputs.put_nowait, output)

    async def _watch(self, http: HTTPRequest) -> None:
        while (await http.receive())["type"] != "http.disconnect":
            pass
        self._queue.finish(self._id)
        self._outputs.put_nowait(None)
