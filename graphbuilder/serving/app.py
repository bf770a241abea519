"""The HTTP routes."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from functools import partial

from fastapi import APIRouter, Depends, FastAPI, Request
from fastapi.responses import Response, StreamingResponse
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from graphbuilder.core.errors import Error, InputError, OptionError
from graphbuilder.runtime.answer import Completion
from graphbuilder.runtime.model import Model
from graphbuilder.serving import replies
from graphbuilder.serving.intake import RefusalError, check_key, read_body, writing_job
from graphbuilder.serving.jobs import BusyError, Desk, Embedding, Job, Update
from graphbuilder.serving.protocol import ChatRequest, CompletionRequest, EmbeddingRequest, WritingRequest
from graphbuilder.serving.replies import ChatReply, CompletionReply, Json

# The most tokens of an answer whose request sets no limit. The second is the protocol's own.
_CHAT_TOKENS, _COMPLETION_TOKENS = 1024, 16


def make_app(model: Model, name: str, desk: Desk, key: str | None, cache_tokens: int) -> FastAPI:
    async def authorize(request: Request) -> None:
        check_key(request, key)

    app, routes = FastAPI(openapi_url=None), APIRouter(prefix="/v1", dependencies=[Depends(authorize)])
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "graphbuilder"}
    job_for = partial(writing_job, model, cache_tokens=cache_tokens)

    @app.get("/health")
    async def health() -> Response:
        return _json({"status": "ok", "requests": desk.open_jobs})

    @routes.get("/models")
    async def models() -> Response:
        return _json({"object": "list", "data": [card]})

    @routes.get("/models/{wanted:path}")
    async def one_model(wanted: str) -> Response:
        if wanted != name:
            raise RefusalError(404, f"the only model here is {name!r}", code="model_not_found")
        return _json(card)

    @routes.post("/chat/completions")
    async def chat(request: Request) -> Response:
        body = await read_body(request, ChatRequest)
        messages = [message.for_template() for message in body.messages]
        job = await run_in_threadpool(job_for, messages, body.options(), usual_tokens=_CHAT_TOKENS)
        return await _answer(body, ChatReply(name, model.tokenizer, [job]), _Order(desk, request, [job]))

    @routes.post("/completions")
    async def completions(request: Request) -> Response:
        body = await read_body(request, CompletionRequest)
        check = partial(job_for, options=body.options(), usual_tokens=_COMPLETION_TOKENS)
        jobs = await run_in_threadpool(lambda: list(map(check, body.prompts())))
        return await _answer(body, CompletionReply(name, model.tokenizer, jobs), _Order(desk, request, jobs))

    @routes.post("/embeddings")
    async def embeddings(request: Request) -> Response:
        body = await read_body(request, EmbeddingRequest)
        job = Embedding([body.input] if isinstance(body.input, str) else body.input)
        _, update = await anext(_Order(desk, request, [job]).updates())
        assert isinstance(update.result, tuple)
        return _json(replies.embeddings(name, *update.result, as_base64=body.encoding_format == "base64"))

    app.include_router(routes)
    for kind in (RefusalError, Error, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _error_response)
    return app


class _Order:
    """A request's jobs at the desk. They are cancelled when its client leaves, or its reply is complete."""

    def __init__(self, desk: Desk, request: Request, jobs: Sequence[Job]) -> None:
        self._queue: asyncio.Queue[tuple[int, Update] | None] = asyncio.Queue()
        self._desk, self._loop = desk, asyncio.get_running_loop()
        self._numbers = desk.submit([(job, partial(self._receive, index)) for index, job in enumerate(jobs)])
        # The loop holds its tasks only weakly.
        self._watcher = asyncio.create_task(self._watch(request))

    async def updates(self) -> AsyncIterator[tuple[int, Update]]:
        """With the index of each one's job."""
        unfinished = len(self._numbers)
        try:
            while unfinished:
                if (entry := await self._queue.get()) is None:
                    raise ClientDisconnect
                if isinstance(result := entry[1].result, Error):
                    raise result
                unfinished -= result is not None
                yield entry
        finally:
            self._cancel()

    def _receive(self, index: int, update: Update) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._queue.put_nowait, (index, update))

    async def _watch(self, request: Request) -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        self._cancel()
        self._queue.put_nowait(None)

    def _cancel(self) -> None:
        for number in self._numbers:
            self._desk.cancel(number)


async def _answer(body: WritingRequest, reply: CompletionReply, order: _Order) -> Response:
    if body.stream:
        with_usage = bool(body.stream_options and body.stream_options.include_usage)
        events = (f"data: {data}\n\n" async for data in _stream(reply, order, with_usage))
        return StreamingResponse(
            events, media_type="text/event-stream", headers={"Cache-Control": "no-cache"}
        )
    results = {
        index: update.result
        async for index, update in order.updates()
        if isinstance(update.result, Completion)
    }
    return _json(reply.whole([results[index] for index in sorted(results)]))


async def _stream(reply: CompletionReply, order: _Order, with_usage: bool) -> AsyncIterator[str]:
    results = []
    for chunk in reply.opening():
        yield json.dumps(chunk)
    try:
        async for index, update in order.updates():
            if update.text or update.logprobs or update.result:
                yield json.dumps(reply.chunk(index, update))
            results += [update.result] if isinstance(update.result, Completion) else []
    except ClientDisconnect:
        return
    except Error as error:
        yield json.dumps(replies.error(500, str(error)))
        return
    if with_usage:
        yield json.dumps(reply.usage_chunk(results))
    yield "[DONE]"


async def _error_response(request: Request, error: Exception) -> Response:
    match error:
        case RefusalError():
            return _json(
                replies.error(error.status, str(error), param=error.param, code=error.code), error.status
            )
        case HTTPException():
            status, message = error.status_code, error.detail
        case BusyError():
            status, message = 429, str(error)
        case InputError() | OptionError() | ClientDisconnect():
            status, message = 400, str(error)
        case _:
            status, message = (
                500,
                str(error) if isinstance(error, Error) else "the server failed; see its log",
            )
    return _json(replies.error(status, message), status)


def _json(content: Json, status: int = 200) -> Response:
    """In ASCII, so that no text of a client's can fail to encode."""
    return Response(json.dumps(content), status, media_type="application/json")
