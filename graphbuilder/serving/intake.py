"""Checks a request, so that the engine is given only what it can run."""

import hashlib
import json
import os
import re
import secrets
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any, TypeVar

import numpy as np
from pydantic import ValidationError
from pydantic_core import from_json
from starlette.requests import Request

from graphbuilder.runtime.engine.sampling_params import SamplingParams
from graphbuilder.runtime.inputs.arrays import token_rows
from graphbuilder.runtime.inputs.image_prompts import for_template
from graphbuilder.runtime.inputs.images import MAX_IMAGES, bytes_of_url
from graphbuilder.runtime.inputs.token_inputs import with_token_inputs
from graphbuilder.runtime.tasks.embed import EmbeddingTask
from graphbuilder.runtime.tasks.generate import NO_TOOL_FORMAT, GenerationTask
from graphbuilder.runtime.tasks.images import ImageTask
from graphbuilder.serving.protocol import MAX_INPUTS, EmbeddingBody, GenerationBody, Strict, TokenizeBody
from graphbuilder.serving.requests import EmbeddingRequest, GenerationRequest
from graphbuilder.serving.validation import explain
from graphbuilder.text.prompts import Prompt, is_conversation
from graphbuilder.text.tokenizer import MOST_CHARACTERS_A_TOKEN, Tokenizer
from graphbuilder.util.errors import InputError

MAX_BODY_BYTES, MAX_BODY_BYTES_WITH_IMAGES = 1 << 23, 1 << 27
# A longer prompt is counted in parts before it is tokenized whole, which takes 160 bytes a character.
_LONG_PROMPT_CHARACTERS = 1 << 16
MAX_TOKENIZED_CHARACTERS = 1 << 20
Body = TypeVar("Body", bound=Strict)


class RefusalError(Exception):
    def __init__(
        self, status: int, message: str, *, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code


def check_key(request: Request, key: str | None) -> None:
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    if key and not (
        scheme.lower() == "bearer" and secrets.compare_digest(given.encode("latin-1"), os.fsencode(key))
    ):
        raise RefusalError(401, "the API key is missing or wrong", code="invalid_api_key")


def client_salt(request: Request, cache_salt: str) -> bytes:
    """What a request's cached prefixes are keyed by, so that no other client's request finds them."""
    token = request.headers.get("authorization", "").partition(" ")[2].strip()
    return hashlib.sha256(json.dumps([token, cache_salt]).encode()).digest()


async def read_body(request: Request, kind: type[Body], *, has_images: bool = False) -> Body:
    most = MAX_BODY_BYTES_WITH_IMAGES if has_images else MAX_BODY_BYTES
    too_large = RefusalError(413, f"the body is past the limit of {most >> 20} MiB")
    if int(request.headers.get("content-length", 0)) > most:
        raise too_large
    # A web page can post other types to a local server without asking it first.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise RefusalError(400, "the body must be JSON, with the header Content-Type: application/json")
    content = bytearray()
    async for part in request.stream():
        content += part
        if len(content) > most:
            raise too_large
    try:
        body = from_json(content, allow_inf_nan=False)
    except ValueError as error:
        raise RefusalError(400, f"the body is not valid JSON: {error}") from None
    try:
        return kind.model_validate(body)
    except ValidationError as error:
        message, field = explain(error, body)
        raise RefusalError(400, message, param=field) from None


def generation_request(
    task: GenerationTask, body: GenerationBody, salt: bytes, *, usual_tokens: int, cache_tokens: int
) -> GenerationRequest:
    """A body's checked request. An answer without a limit gets `usual_tokens`, or as many as fit."""
    options, prompts = body.options(), body.prompts()
    if variables := _effort_variables(task.tokenizer, body.effort):
        options["template_options"] = variables | dict(options.get("template_options") or {})
    params = SamplingParams.of(options)
    if (count := len(prompts) * body.choices) > MAX_INPUTS:
        raise RefusalError(400, f"n makes {count} answers, past the limit of {MAX_INPUTS}", param="n")
    if params.functions and not task.tokenizer.output_format.tools:
        raise RefusalError(400, f"tools are not supported: {NO_TOOL_FORMAT}", param="tools")
    # The last token is never fed back, so it needs no slot.
    most, request = cache_tokens + 1, GenerationRequest([], [])
    bound = (
        "the model" if cache_tokens == task.executor.signature.max_length else "the server's --cache-memory"
    )
    encoded = [replace(_prompt(task, each, params, most), cache_salt=salt) for each in prompts]
    for prompt in with_token_inputs(encoded, task.executor.signature, params.token_inputs):
        # An encoder's prompt takes no room in the cache.
        length, limit = (
            1 if task.executor.signature.is_conditioned else len(prompt.tokens),
            params.max_new_tokens,
        )
        limit = max(min(usual_tokens, most - length), 1) if limit is None else limit
        if length + max(limit, 1) > most:
            raise _too_long(
                f"{length} tokens of prompt and {limit} of answer are more than the {most} of {bound}"
            )
        request.prompts.extend([prompt] * body.choices)
        request.params.extend([params.model_copy(update={"max_new_tokens": limit})] * body.choices)
    # This refuses what only a sequence checks, and compiles any grammar away from the engine's thread.
    by_length = sorted(range(len(request)), key=lambda index: len(request.prompts[index].tokens))
    task.sequence(request.prompts[by_length[-1]], request.params[by_length[-1]])
    return request


def embedding_request(task: EmbeddingTask, body: EmbeddingBody) -> EmbeddingRequest:
    if task.has_classifier:
        raise InputError(
            "this build is a classifier or a reranker, whose embeddings mean nothing; see /v1/rerank"
        )
    task.shortened(np.zeros((0, task.width), np.float32), body.dimensions)
    inputs = body.inputs()
    sequences = task.texts if isinstance(inputs[0], str) else task.token_rows
    return EmbeddingRequest(sequences(inputs, body.token_inputs))


def picture_request(task: ImageTask, body: EmbeddingBody) -> EmbeddingRequest:
    inputs = body.inputs()
    if body.dimensions or body.token_inputs or len(inputs) > MAX_IMAGES or not isinstance(inputs[0], str):
        raise InputError(f"an image encoder takes up to {MAX_IMAGES} data: URLs as its input, and no more")
    return EmbeddingRequest(task.sequences(map(bytes_of_url, inputs)))


def tokenized(tokenizer: Tokenizer, body: TokenizeBody) -> list[int]:
    if len(body.model_dump_json()) > MAX_TOKENIZED_CHARACTERS:
        raise _too_long(f"/tokenize takes up to {MAX_TOKENIZED_CHARACTERS} characters")
    if body.messages:
        tools = {"tools": [tool.function.for_template() for tool in body.tools]} if body.tools else {}
        messages = [message.for_template() for message in body.messages]
        return tokenizer.encode_chat(messages, (body.chat_template_kwargs or {}) | tools)
    return (tokenizer.encode if body.add_special_tokens else tokenizer.encode_within)(body.prompt or "")


def _effort_variables(tokenizer: Tokenizer, effort: str | None) -> dict[str, Any]:
    """The chat template's variables for an effort of reasoning. Every model's usual one is "medium"."""
    if effort in (None, "medium"):
        return {}
    variables: dict[str, Any] = {"reasoning_effort": effort}
    if effort == "none":
        variables |= {"enable_thinking": False, "thinking": False}
    known = {
        name: value
        for name, value in variables.items()
        if re.search(rf"(?<![.\w]){name}\b", tokenizer.templates)
    }
    if not known and (
        effort != "none"
        or (tokenizer.output_format.reasoning and tokenizer.output_format.reasoning[1] in tokenizer.templates)
    ):
        raise RefusalError(
            400, "reasoning_effort is not supported by this model's chat template", param="reasoning_effort"
        )
    return known


def _prompt(task: GenerationTask, given: str | Sequence[Any], params: SamplingParams, most: int) -> Prompt:
    if isinstance(given, str) or is_conversation(given):
        texts = [given] if isinstance(given, str) else [str(for_template(message)) for message in given]
        _check_length(task, "\n".join([*texts, *map(str, params.for_template.values())]), most)
        prompt = task.encode(given, params, chat=is_conversation(given))
    else:
        prompt = Prompt(list(map(int, given)))
    if not token_rows([prompt.tokens], task.executor.signature.input_vocabulary)[0]:
        raise InputError("the prompt has no tokens")
    return prompt


def _check_length(task: GenerationTask, text: str, most: int) -> None:
    """Refuses a text of more than twice `most` tokens, without tokenizing all of it."""
    parts = task.tokenizer.encode_long(text) if len(text) > _LONG_PROMPT_CHARACTERS else ()
    if len(text) > MOST_CHARACTERS_A_TOKEN * most or any(n > 2 * most for n in accumulate(map(len, parts))):
        raise _too_long(f"the prompt is far longer than {most} tokens")


def _too_long(message: str) -> RefusalError:
    return RefusalError(400, message, code="context_length_exceeded")
