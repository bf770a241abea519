"""Checks a request, so that the engine is given only what it can run."""

import os
import secrets
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, TypeVar

from pydantic import ValidationError
from starlette.requests import Request

from graphbuilder.core.errors import InputError
from graphbuilder.runtime.engine.sampling_params import GenerationOptions, SamplingParams
from graphbuilder.runtime.tasks.generate import GenerationTask
from graphbuilder.runtime.tasks.inputs import token_rows
from graphbuilder.runtime.text.prompts import Prompt, is_conversation
from graphbuilder.runtime.text.tokenizer import MOST_CHARACTERS_A_TOKEN
from graphbuilder.serving.protocol import Strict
from graphbuilder.serving.requests import GenerationRequest

MAX_BODY_BYTES = 1 << 23
# A longer prompt is counted in parts before it is tokenized whole, which takes 160 bytes a character.
_LONG_PROMPT_CHARACTERS = 1 << 16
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


def generation_request(
    task: GenerationTask,
    given: Sequence[str | Sequence[Any]],
    options: GenerationOptions,
    *,
    usual_tokens: int,
    cache_tokens: int,
) -> GenerationRequest:
    """The request for prompts that are each text, token ids or messages.

    Without a limit of its own, an answer gets `usual_tokens`, or as many as fit.
    """
    params, max_length = SamplingParams.of(options), task.executor.signature.max_length
    # The last token is never fed back, so it needs no slot.
    most, bound = (
        cache_tokens + 1,
        "the model" if cache_tokens == max_length else "the server's --cache-memory",
    )
    request = GenerationRequest([_prompt(task, each, params, most) for each in given], [])
    for prompt in request.prompts:
        length = len(prompt.tokens)
        limit = params.max_new_tokens or max(min(usual_tokens, most - length), 1)
        if length + limit > most:
            raise _too_long(
                f"{length} tokens of prompt and {limit} of answer are more than the {most} of {bound}"
            )
        request.params.append(params.model_copy(update={"max_new_tokens": limit}))
    return request


def _prompt(task: GenerationTask, given: str | Sequence[Any], params: SamplingParams, most: int) -> Prompt:
    if isinstance(given, str) or is_conversation(given):
        messages: Sequence[Any] = given
        texts = [given] if isinstance(given, str) else [message["content"] for message in messages]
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
