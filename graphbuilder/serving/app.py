"""The HTTP routes."""

import json
import time
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from fastapi import APIRouter, Depends, FastAPI, Request
from fastapi.responses import PlainTextResponse, Response, StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from graphbuilder.runtime.inputs.arrays import token_rows
from graphbuilder.runtime.tasks.embed import EmbeddingTask
from graphbuilder.runtime.tasks.generate import GenerationTask
from graphbuilder.runtime.tasks.images import ImageTask
from graphbuilder.runtime.tasks.transcribe import transcript
from graphbuilder.serving import intake, protocol, replies, requests
from graphbuilder.serving.intake import RefusalError, read_body
from graphbuilder.serving.metrics import Metrics
from graphbuilder.serving.open_request import OpenRequest
from graphbuilder.serving.protocol import Json
from graphbuilder.serving.requests import EmbeddingRequest, QueueFullError, RequestQueue
from graphbuilder.serving.responses import ResponsesBody, ResponsesReply
from graphbuilder.serving.transcriptions import read_transcription
from graphbuilder.text.tokenizer import Tokenizer, tokenizer_from
from graphbuilder.util.errors import Error, InputError, OptionError

# The most tokens of an answer whose request sets no limit. The second is the protocol's own.
_CHAT_TOKENS, _COMPLETION_TOKENS = 1024, 16
Served = GenerationTask | EmbeddingTask | ImageTask


@dataclass
class Routes:
    """The routes of a model called `name`, whose longest sequence may have `cache_tokens`."""

    task: Served
    name: str
    queue: RequestQueue
    metrics: Metrics
    cache_tokens: int

    def app(self, key: str | None) -> FastAPI:
        async def authorize(request: Request) -> None:
            intake.check_key(request, key)

        app, guarded = FastAPI(openapi_url=None), APIRouter(dependencies=[Depends(authorize)])
        app.get("/health")(self.health)
        guarded.get("/metrics")(self.prometheus)
        guarded.get("/v1/models")(self.models)
        guarded.get("/v1/models/{wanted:path}")(self.one_model)
        guarded.post("/v1/chat/completions")(self.chat)
        guarded.post("/v1/completions")(self.completions)
        guarded.post("/v1/responses")(self.responses)
        guarded.post("/v1/embeddings")(self.embeddings)
        guarded.post("/v1/rerank")(self.rerank)
        guarded.post("/v1/audio/transcriptions")(self.transcriptions)
        guarded.post("/v1/audio/translations")(self.translations)
        guarded.post("/tokenize")(self.tokenize)
        guarded.post("/detokenize")(self.detokenize)
        app.include_router(guarded)
        for kind in (RefusalError, Error, HTTPException, ClientDisconnect, Exception):
            app.add_exception_handler(kind, _error_response)
        return app

    async def health(self) -> Response:
        return _json({"status": "ok", "requests": self.queue.open_requests})

    async def prometheus(self) -> Response:
        self.metrics.open_requests.set(self.queue.open_requests)
        return Response(generate_latest(self.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def models(self) -> Response:
        return _json({"object": "list", "data": [self._card]})

    async def one_model(self, wanted: str) -> Response:
        if wanted != self.name:
            raise RefusalError(404, f"the only model here is {self.name!r}", code="model_not_found")
        return _json(self._card)

    async def chat(self, http: Request) -> Response:
        return await self._generate(http, protocol.ChatBody, replies.ChatReply, _CHAT_TOKENS)

    async def completions(self, http: Request) -> Response:
        return await self._generate(
            http, protocol.CompletionBody, replies.CompletionReply, _COMPLETION_TOKENS
        )

    async def responses(self, http: Request) -> Response:
        return await self._generate(http, ResponsesBody, ResponsesReply, _CHAT_TOKENS)

    async def embeddings(self, http: Request) -> Response:
        body = await read_body(http, protocol.EmbeddingBody, has_images=isinstance(self.task, ImageTask))
        if isinstance(self.task, ImageTask):
            request = await run_in_threadpool(intake.picture_request, self.task, body)
            vectors = np.array(await self._open(http, request).results())
        else:
            request = await run_in_threadpool(intake.embedding_request, task := self._embedding_task(), body)
            vectors = task.shortened(np.array(await self._open(http, request).results()), body.dimensions)
        as_base64 = body.encoding_format == "base64"
        return _json(replies.embeddings(self.name, vectors, request.tokens, as_base64=as_base64))

    async def rerank(self, http: Request) -> Response:
        body, task = await read_body(http, protocol.RerankBody), self._embedding_task()
        request = EmbeddingRequest(
            await run_in_threadpool(task.pairs, body.query, body.texts(), body.token_inputs)
        )
        scores = [float(logits[0, 0]) for logits in await self._open(http, request).results()]
        texts = body.texts() if body.return_documents else None
        return _json(replies.ranking(self.name, scores, request.tokens, body.top_n, texts))

    async def transcriptions(self, http: Request) -> Response:
        return await self._transcribe(http, "transcribe")

    async def translations(self, http: Request) -> Response:
        return await self._transcribe(http, "translate")

    async def tokenize(self, http: Request) -> Response:
        body = await read_body(http, protocol.TokenizeBody)
        tokens = await run_in_threadpool(lambda: intake.tokenized(self._tokenizer, body))
        max_length = self.task.executor.signature.max_length
        return _json({"tokens": tokens, "count": len(tokens), "max_model_len": max_length})

    async def detokenize(self, http: Request) -> Response:
        body = await read_body(http, protocol.DetokenizeBody)
        (tokens,) = token_rows([body.tokens], self.task.executor.signature.input_vocabulary)
        return _json({"prompt": await run_in_threadpool(lambda: self._tokenizer.decode_whole(tokens))})

    async def _generate(
        self,
        http: Request,
        takes: type[protocol.GenerationBody],
        gives: type[replies.Reply],
        usual_tokens: int,
    ) -> Response:
        body = await read_body(http, takes, has_images=self.task.executor.signature.images is not None)
        # Another task's build is refused here.
        task = self.task if isinstance(self.task, GenerationTask) else GenerationTask(self.task.executor)
        check = partial(intake.generation_request, usual_tokens=usual_tokens, cache_tokens=self.cache_tokens)
        request = await run_in_threadpool(check, task, body, intake.client_salt(http, body.cache_salt))
        reply, opened = gives(self.name, task.tokenizer, body, request), self._open(http, request)
        if body.stream:
            headers = {"Cache-Control": "no-cache"}
            return StreamingResponse(opened.stream(reply), media_type="text/event-stream", headers=headers)
        return _json(await run_in_threadpool(reply.whole, await opened.results()))

    async def _transcribe(self, http: Request, task: str) -> Response:
        manifest = self.task.executor.manifest
        request, fields = await read_transcription(http, manifest, task)
        text = transcript(manifest, self._tokenizer, await self._open(http, request).results())
        return _json({"text": text}) if fields.response_format == "json" else PlainTextResponse(f"{text}\n")

    def _embedding_task(self) -> EmbeddingTask:
        return self.task if isinstance(self.task, EmbeddingTask) else EmbeddingTask(self.task.executor)

    def _open(self, http: Request, request: requests.Request) -> OpenRequest:
        return OpenRequest(self.queue, self.metrics, http, request)

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return (
            self.task.tokenizer
            if isinstance(self.task, GenerationTask)
            else tokenizer_from(self.task.executor.side_files)
        )

    @cached_property
    def _card(self) -> Json:
        return {"id": self.name, "object": "model", "created": int(time.time()), "owned_by": "graphbuilder"}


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
