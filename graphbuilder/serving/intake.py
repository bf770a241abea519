"""Checks a request, so that the scheduler is given only jobs that can run."""

import os
import secrets
from collections.abc import Sequence
from typing import Any, TypeVar

from pydantic import ValidationError
from starlette.requests import Request

from graphbuilder.core.errors import InputError
from graphbuilder.runtime.answer import Answer, Generation
from graphbuilder.runtime.inputs import token_rows
from graphbuilder.runtime.model import Model
from graphbuilder.runtime.prompts import Prompt, encode_prompt, is_conversation
from graphbuilder.serving.jobs import Writing
from graphbuilder.serving.protocol import Strict

MAX_BODY_BYTES = 1 << 23
# Tokenizing holds up the other requests, so text that is far too long is refused by its characters.
_MOST_CHARACTERS_A_TOKEN = 64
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


async def read_body(request: Request, kind: type[Body]) -> Body:
    too_large = RefusalError(413, f"the body is past the limit of {MAX_BODY_BYTES >> 20} MiB")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    # A web page can post other types to a local server without asking it first.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise RefusalError(400, "the body must be JSON, with the header Content-Type: application/json")
    content = bytearray()
    async for part in request.stream():
        content += part
        if len(content) > MAX_BODY_BYTES:
            raise too_large
    try:
        return kind.model_validate_json(content)
    except ValidationError as error:
        problem = error.errors(include_input=False)[0]
        place = f"{'.'.join(map(str, problem['loc'])):.100}"
        lacking = (
            problem["type"] in ("extra_forbidden", "none_required")
            or problem.get("ctx", {}).get("max_length") == 0
        )
        message = f"{place} is not supported" if lacking else f"{place or 'the body'}: {problem['msg']:.200}"
        raise RefusalError(400, message, param=place.partition(".")[0] or None) from None


def writing_job(
    model: Model,
    given: str | Sequence[Any],
    options: Generation,
    *,
    usual_tokens: int,
    cache_tokens: int,
) -> Writing:
    """`given` is text, token ids or messages.

    Without a limit of its own, the answer gets `usual_tokens`, or as many as fit.
    """
    manifest = model._engine.manifest
    model._require_language_model()
    most = min(manifest.signature.max_length + 1, cache_tokens)
    if len(str(given)) > _MOST_CHARACTERS_A_TOKEN * most:
        raise RefusalError(
            400, f"the prompt is far longer than {most} tokens", code="context_length_exceeded"
        )
    if isinstance(given, str) or is_conversation(given):
        prompt = encode_prompt(model.tokenizer, given, is_conversation(given), options)
    else:
        prompt = Prompt(list(map(int, given)), continues=True)
    if not token_rows([prompt.tokens], manifest.signature.vocab_size or 0)[0]:
        raise InputError("the prompt has no tokens")
    limit = options.get("max_new_tokens") or max(min(usual_tokens, most - len(prompt.tokens)), 1)
    if len(prompt.tokens) + limit > most:
        bound = "the server's --cache-memory" if most == cache_tokens else "the model"
        message = (
            f"{len(prompt.tokens)} tokens of prompt and {limit} of answer are more than the {most} of {bound}"
        )
        raise RefusalError(400, message, code="context_length_exceeded")
    job = Writing(prompt, options | {"max_new_tokens": limit})
    Answer(manifest, prompt.tokens, job.options, None)
    return job
