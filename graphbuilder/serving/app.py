"""The HTTP routes."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request
from fastapi.responses import Response, StreamingResponse
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from graphbuilder.core.errors import Error, InputError, OptionError
from graphbuilder.runtime.engine.sequence import Completion, Output
from graphbuilder.runtime.tasks.embed import EmbeddingTask
from graphbuilder.runtime.tasks.generate import GenerationTask
from graphbuilder.serving import replies, requests
from graphbuilder.serving.intake import RefusalError, check_key, generation_request, read_body
from graphbuilder.serving.protocol import ChatBody, CompletionBody, EmbeddingBody, GenerationBody
from graphbuilder.serving.replies import ChatReply, CompletionReply, Json
from graphbuilder.serving.requests import EmbeddingRequest, QueueFullError, RequestQueue

# The most tokens of an answer whose request sets no limit. The second is the protocol's own.
_CHAT_TOKENS, _COMPLETION_TOKENS = 1024, 16


def make_app(
    task: GenerationTask | EmbeddingTask, name: str, queue: RequestQueue, key: str | None, cache_tokens: int
) -> FastAPI:
    """The routes of a model called `name`, whose longest sequence may have `cache_tokens`."""

    async def authorize(request: Request) -> None:
        check_key(request, key)

    app, routes = FastAPI(openapi_url=None), APIRouter(prefix="/v1", dependencies=[Depends(authorize)])
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "graphbuilder"}

    async def generate(
        request: Request,
        body: GenerationBody,
        prompts: Sequence[Any],
        usual_tokens: int,
        kind: type[CompletionReply],
    ) -> Response:
        # Another task's build is refused here.
        own = task if isinstance(task, GenerationTask) else GenerationTask(task.executor)
        check = partial(generation_request, usual_tokens=usual_tokens, cache_tokens=cache_tokens)
        checked = await run_in_threadpool(check, own, prompts, body.options())
        return await _answer(body, kind(name, own.tokenizer, checked), _OpenRequest(queue, request, checked))

    @app.get("/health")
    async def health() -> Response:
        return _json({"status": "ok", "requests": queue.open_requests})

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
        body = await read_body(request, ChatBody)
        messages = [message.for_template() for message in body.messages]
        return await generate(request, body, [messages], _CHAT_TOKENS, ChatReply)

    @routes.post("/completions")
    async def completions(request: Request) -> Response:
        body = await read_body(request, CompletionBody)
        return await generate(request, body, body.prompts(), _COMPLETION_TOKENS, CompletionReply)

    @routes.post("/embeddings")
    async def embeddings(request: Request) -> Response:
        body = await read_body(request, EmbeddingBody)
        own = task if isinstance(task, EmbeddingTask) else EmbeddingTask(task.executor)
        sequences = await run_in_threadpool(
            own.texts, [body.input] if isinstance(body.input, str) else body.input
        )
        vectors = await _OpenRequest(queue, request, EmbeddingRequest(sequences)).results()
        tokens = sum(len(sequence.tokens) for sequence in sequences)
        return _json(replies.embeddings(name, vectors, tokens, as_base64=body.encoding_format == "base64"))

    app.include_router(routes)
    for kind in (RefusalError, Error, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _error_response)
    return app


class _OpenRequest:
    """A request in the queue. It is closed when its client leaves, or its reply is complete."""

    def __init__(self, queue: RequestQueue, http: Request, request: requests.Request) -> None:
        self._outputs: asyncio.Queue[Output | None] = asyncio.Queue()
        self._queue, self._loop, self._unfinished = queue, asyncio.get_running_loop(), len(request)
        self._id = queue.submit(request, self._receive)
        # The loop holds its tasks only weakly.
        self._watcher = asyncio.create_task(self._watch(http))

    async def outputs(self) -> AsyncIterator[Output]:
        try:
            while self._unfinished:
                if (output := await self._outputs.get()) is None:
                    raise ClientDisconnect
                if isinstance(output.result, Error):
                    # The request was checked, so the fault is the server's.
                    raise Error(str(output.result))
                self._unfinished -= output.result is not None
                yield output
        finally:
            self._queue.finish(self._id)

    async def results(self) -> list[Any]:
        """Each sequence's result, in order."""
        results = {each.index: each.result async for each in self.outputs() if each.result is not None}
        return [results[index] for index in sorted(results)]

    def _receive(self, output: Output) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._outputs.put_nowait, output)

    async def _watch(self, http: Request) -> None:
        while (await http.receive())["type"] != "http.disconnect":
            pass
        self._queue.finish(self._id)
        self._outputs.put_nowait(None)


async def _answer(body: GenerationBody, reply: CompletionReply, request: _OpenRequest) -> Response:
    if body.stream:
        with_usage = bool(body.stream_options and body.stream_options.include_usage)
        events = (f"data: {data}\n\n" async for data in _stream(reply, request, with_usage))
        return StreamingResponse(
            events, media_type="text/event-stream", headers={"Cache-Control": "no-cache"}
        )
    return _json(reply.whole(await request.results()))


async def _stream(reply: CompletionReply, request: _OpenRequest, with_usage: bool) -> AsyncIterator[str]:
    results = []
    for chunk in reply.opening():
        yield json.dumps(chunk)
    try:
        async for output in request.outputs():
            if output.text or output.logprobs or output.result:
                yield json.dumps(reply.chunk(output))
            results += [output.result] if isinstance(output.result, Completion) else []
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
        case QueueFullError():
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
