"""Puts a conversation into a model's chat template."""

import atexit
import json
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from graphbuilder.text.formats import ToolCall, ToolFormat
from graphbuilder.util.errors import InputError

Messages = Sequence[Mapping[str, Any]]
MAX_SECONDS, MAX_MEMORY, MAX_CHARACTERS = 5, 1 << 30, 1 << 26


def render_chat(
    template: str,
    messages: Messages,
    options: Mapping[str, Any],
    named_tokens: Mapping[str, str],
    escape: Callable[[Any], Any],
    calls: ToolFormat | None,
) -> str:
    """The conversation, up to where the assistant's next answer starts.

    The template's variables are `named_tokens`, such as `bos_token`, and `options`, such as `tools`. The
    messages and options go through `escape`. With `calls`, earlier tool calls are written into their
    messages' content in that format.
    """
    usual = {"add_generation_prompt": True, "tools": None, "documents": None}
    try:
        turns = [_for_template(escape(_with_parsed_calls(each)), calls) for each in _checked(messages)]
        question = json.dumps([template, {**usual, **named_tokens, **escape(options), "messages": turns}])
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"messages and template options must be plain data, as in JSON: {error}") from None
    answer = _renderer(os.getpid()).ask(question)
    if not answer.get("text", "").strip():
        raise InputError(
            f"the chat template failed: {answer.get('error', 'it wrote nothing')}; "
            "switch it off to send the prompt as it is"
        )
    return answer["text"]


def is_image(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") in ("image", "image_url")


def images_in(messages: Messages) -> list[Mapping[str, Any]]:
    """The parts of the messages that are images."""
    contents = (message.get("content") for message in messages if isinstance(message, Mapping))
    return [part for content in contents if isinstance(content, list) for part in content if is_image(part)]


def _checked(messages: Messages) -> list[dict[str, Any]]:
    for message in messages:
        has_role = isinstance(message, Mapping) and isinstance(message.get("role"), str)
        if not (has_role and (isinstance(message.get("content"), str | list) or message.get("tool_calls"))):
            raise InputError(f'a message has a "role" and a "content", and {message!r:.80} does not')
    if not messages:
        raise InputError("the conversation has no messages")
    for part in (part for m in messages if isinstance(m.get("content"), list) for part in m["content"]):
        if part != {"type": "image"} and not (
            isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)
        ):
            raise InputError(f'a part of a message must be {{"type": "text", "text": ...}}, not {part!r:.80}')
    # Templates ask whether a key such as `tool_calls` is there, and not whether it has a value.
    return [{key: value for key, value in message.items() if value is not None} for message in messages]


def _with_parsed_calls(message: dict[str, Any]) -> dict[str, Any]:
    """The message, with any calls' arguments as templates take them: parsed, and not as JSON text."""
    calls = list(map(_parsed, message.get("tool_calls") or ()))
    return (
        message | {"tool_calls": calls} if calls else {k: v for k, v in message.items() if k != "tool_calls"}
    )


def _for_template(message: dict[str, Any], form: ToolFormat | None) -> dict[str, Any]:
    """The message, with whatever else a template needs beside its tool calls."""
    if not (calls := message.get("tool_calls")):
        return message
    message = {"content": ""} | message
    if reasoning := message.get("reasoning_content"):
        # gpt-oss has its own word for it, and takes either it or content beside a call.
        message |= {} if message["content"] else {"thinking": reasoning}
    if form and isinstance(message["content"], str):
        functions = [call.get("function", call) for call in calls]
        message["content"] += form.write([ToolCall(each["name"], each["arguments"]) for each in functions])
    return message


def _parsed(call: Any) -> dict[str, Any]:
    match call:
        case {"function": function}:
            return {**call, "function": _parsed(function)}
        case {"name": str(), "arguments": str(arguments)}:
            with suppress(ValueError):
                return {**call, "arguments": json.loads(arguments or "{}")}
            raise InputError(f"a tool call's arguments must be JSON, not {arguments!r:.80}")
        case {"name": str()}:
            return {"arguments": {}, **call}
    raise InputError(f'a tool call has a "name" and "arguments", and {call!r:.80} does not')


class _Renderer:
    def __init__(self) -> None:
        self._worker: subprocess.Popen[str] | None = None
        self._lock = threading.Lock()
        atexit.register(self._stop)

    def ask(self, question: str) -> dict[str, str]:
        with self._lock:
            if self._worker is None or self._worker.poll() is not None:
                self._stop()
                self._worker = _start_worker()
            worker, line = self._worker, ""
            assert worker.stdin and worker.stdout
            try:
                with suppress(BrokenPipeError):
                    print(question, file=worker.stdin, flush=True)
                    line = worker.stdout.readline()
            finally:
                # After an interruption, its late answer must not be taken for the next question's.
                if not line:
                    self._stop()
        return dict(json.loads(line)) if line else {"error": f"it did not finish within {MAX_SECONDS} s"}

    def _stop(self) -> None:
        if worker := self._worker:
            self._worker = None
            with suppress(OSError), worker:
                worker.kill()


@cache
def _renderer(process: int) -> _Renderer:
    """A forked child gets one of its own."""
    return _Renderer()


def _start_worker() -> "subprocess.Popen[str]":
    limits = map(str, (MAX_SECONDS, MAX_MEMORY, MAX_CHARACTERS))
    return subprocess.Popen(
        [sys.executable, "-P", Path(__file__).with_name("template_worker.py"), *limits],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
        # Ctrl-C at the terminal is for us to handle.
        start_new_session=True,
    )
