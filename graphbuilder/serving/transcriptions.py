"""Reads a request to /v1/audio/transcriptions, which is a form with a file."""

from importlib.util import find_spec
from typing import Any, Literal

from pydantic import ValidationError
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import UploadFile
from starlette.requests import Request
from starlette.types import Message

from graphbuilder.folder.manifest import Manifest
from graphbuilder.runtime.inputs.audio import samples_of
from graphbuilder.runtime.tasks.transcribe import speech_of, steering_for, transcription
from graphbuilder.serving.intake import RefusalError
from graphbuilder.serving.protocol import Strict
from graphbuilder.serving.requests import TranscriptionRequest
from graphbuilder.serving.validation import explain
from graphbuilder.util.errors import OptionError

MAX_UPLOAD_BYTES = 1 << 28


class TranscriptionFields(Strict):
    """A form's values are all text."""

    model: str = ""
    language: str | None = None
    response_format: Literal["json", "text"] = "json"
    # These may be sent only with the values that change nothing.
    prompt: Literal[""] = ""
    temperature: Literal["0", "0.0"] = "0"
    stream: Literal["false"] = "false"


async def read_transcription(
    http: Request, manifest: Manifest, task: str | None
) -> tuple[TranscriptionRequest, TranscriptionFields]:
    speech_of(manifest)
    if not find_spec("python_multipart"):
        raise OptionError('this route needs more packages, which pip install "graphbuilder[audio]" brings')
    # Unlike JSON, a form can be posted to a local server by any web page, unasked.
    if "origin" in http.headers and "authorization" not in http.headers:
        raise RefusalError(403, "a request from a web page needs an Authorization header")
    async with _limited(http).form(max_files=1) as form:
        values: dict[str, Any] = dict(form)
        if not isinstance(file := values.pop("file", None), UploadFile):
            raise RefusalError(
                400, "the body must be multipart/form-data, with the audio as 'file'", param="file"
            )
        try:
            fields = TranscriptionFields.model_validate(values)
        except ValidationError as error:
            message, field = explain(error, values)
            raise RefusalError(400, message, param=field) from None
        steering = steering_for(manifest, fields.language, task)
        samples = await run_in_threadpool(samples_of, await file.read())
    return TranscriptionRequest(await run_in_threadpool(transcription, manifest, samples, steering)), fields


def _limited(http: Request) -> Request:
    """The request, whose body is refused once it passes the limit."""
    received = 0

    async def receive() -> Message:
        nonlocal received
        message = await http.receive()
        received += len(message.get("body", b""))
        if max(received, int(http.headers.get("content-length", 0))) > MAX_UPLOAD_BYTES:
            raise RefusalError(413, f"the body is past the limit of {MAX_UPLOAD_BYTES >> 20} MiB")
        return message

    return Request(http.scope, receive)
