"""`/v1/responses`, without state: its body as a conversation, and its reply as items and events."""

import json
import uuid
from collections.abc import Sequence
from copy import deepcopy
from itertools import count
from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, Tag

from graphbuilder.runtime.engine.sampling_params import GenerationOptions
from graphbuilder.runtime.engine.sequence import Completion, Output
from graphbuilder.runtime.inputs.images import bytes_of_url
from graphbuilder.serving.protocol import (
    MAX_TOOLS,
    Count,
    Function,
    GenerationBody,
    Json,
    Lacking,
    Lenient,
    Strict,
    content_of,
)
from graphbuilder.serving.replies import Reply
from graphbuilder.text.formats import ToolCall
from graphbuilder.text.parser import Message


class _Part(Lenient):
    type: Literal["input_text", "output_text", "reasoning_text"]
    text: str


def _joined(content: str | list[_Part]) -> str:
    return content if isinstance(content, str) else "\n".join(part.text for part in content)


class _ImagePart(Lenient):
    type: Literal["input_image"]
    image_url: str


class _MessageItem(Lenient):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[Annotated[_Part | _ImagePart, Field(discriminator="type")]]

    def as_message(self) -> Json:
        parts = (
            [_Part(type="input_text", text=self.content)] if isinstance(self.content, str) else self.content
        )
        content = content_of([x.text if isinstance(x, _Part) else bytes_of_url(x.image_url) for x in parts])
        return {"role": "system" if self.role == "developer" else self.role, "content": content}


class _CallItem(Lenient):
    call_id: str
    name: str
    arguments: str

    def as_message(self) -> Json:
        call = {
            "id": self.call_id,
            "type": "function",
            "function": {"name": self.name, "arguments": self.arguments},
        }
        return {"role": "assistant", "content": "", "tool_calls": [call]}


class _ResultItem(Lenient):
    call_id: str
    output: str | list[_Part]

    def as_message(self) -> Json:
        return {"role": "tool", "tool_call_id": self.call_id, "content": _joined(self.output)}


class _ReasoningItem(Lenient):
    content: list[_Part] = []

    def as_message(self) -> Json:
        return {"role": "assistant", "content": "", "reasoning_content": _joined(self.content)}


_Item = Annotated[
    Annotated[_MessageItem, Tag("message")]
    | Annotated[_CallItem, Tag("function_call")]
    | Annotated[_ResultItem, Tag("function_call_output")]
    | Annotated[_ReasoningItem, Tag("reasoning")],
    Discriminator(lambda item: str(item.get("type") or "message") if isinstance(item, dict) else "message"),
]


class _FunctionTool(Function):
    type: Literal["function"]
    # The model calls every tool itself, sees all of them from the start, and is not shown what they give.
    allowed_callers: list[Literal["direct"]] = []
    defer_loading: Lacking = None
    is_async: Annotated[Lacking, Field(alias="async", exclude=True)] = None
    output_schema: Json | None = None


class _TextOptions(Strict):
    format: Json = {"type": "text"}
    verbosity: Literal["medium"] = "medium"


class _ReasoningOptions(Strict):
    effort: str | None = None
    # The reasoning comes whole, so there is nothing to summarise.
    summary: str | None = None
    generate_summary: str | None = None
    # The chat template decides which earlier reasoning the model sees.
    context: Literal["auto"] = "auto"
    mode: Literal["standard"] = "standard"


class ResponsesBody(GenerationBody):
    input: str | Annotated[list[_Item], Field(min_length=1)]
    instructions: str | None = None
    max_output_tokens: Count | None = None
    tools: Annotated[list[_FunctionTool], Field(max_length=MAX_TOOLS)] = []
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    text: _TextOptions = _TextOptions()
    reasoning: _ReasoningOptions = _ReasoningOptions()
    chat_template_kwargs: Json | None = None
    include: list[Literal["reasoning.encrypted_content"]] = []
    truncation: Literal["disabled"] = "disabled"
    background: Lacking = None
    top_logprobs: Lacking = None
    context_management: Lacking = None
    # It counts only the calls of built-in tools, and there are none.
    max_tool_calls: Count | None = None

    @property
    def effort(self) -> str | None:
        return self.reasoning.effort

    def prompts(self) -> list[Any]:
        items = [_MessageItem(role="user", content=self.input)] if isinstance(self.input, str) else self.input
        messages: list[Json] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for message in (item.as_message() for item in items):
            # One answer's reasoning, text and calls are several items, and one message.
            last = messages[-1] if messages else {}
            if message["role"] == last.get("role") == "assistant" and not (
                last["content"] and message["content"]
            ):
                last |= {
                    key: last.get(key, part[:0]) + part for key, part in message.items() if key != "role"
                }
            else:
                messages.append(message)
        return [messages]

    def options(self) -> GenerationOptions:
        form = self.text.format
        return super().options() | GenerationOptions(
            max_new_tokens=self.max_output_tokens,
            response_format={"type": form.get("type"), "json_schema": form},
            template_options=self.chat_template_kwargs or None,
            tools=[tool.for_template() for tool in self.tools] or None,
            tool_choice=self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
        )


# For each kind of item that holds text: its further fields, and its one part before any text has come.
_TEXT_ITEMS: dict[str, tuple[Json, Json]] = {
    "message": ({"role": "assistant"}, {"type": "output_text", "text": "", "annotations": []}),
    "reasoning": ({"summary": []}, {"type": "reasoning_text", "text": ""}),
}


class ResponsesReply(Reply):
    """Builds the output's items as the answer comes, with the events that announce them."""

    prefix = "resp_"

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._items: list[Json] = []
        self._numbers = count()

    def whole(self, results: Sequence[Completion]) -> Json:
        (result,) = results
        self._add(Message(result.content, result.reasoning_content, result.tool_calls))
        self.closing(results)
        return self._response(result)

    def opening(self) -> list[str]:
        return [self._event(kind, response=self._response(None)) for kind in ("created", "in_progress")]

    def events(self, output: Output) -> list[str]:
        return self._add(output.delta)

    def closing(self, results: Sequence[Completion]) -> list[str]:
        (result,) = results
        status = _status(result)
        events = [] if self._items else self._add_text("message", "")
        return [*events, *self._close_text(status), self._event(status, response=self._response(result))]

    def failure(self, message: str) -> list[str]:
        failed = {"status": "failed", "error": {"code": "server_error", "message": message}}
        return [self._event("failed", response=self._response(None) | failed)]

    def _add(self, delta: Message) -> list[str]:
        texts = (("reasoning", delta.reasoning), ("message", delta.content))
        events = [event for kind, text in texts if text for event in self._add_text(kind, text)]
        return events + [event for call in delta.tool_calls for event in self._add_call(call)]

    def _add_text(self, kind: str, text: str) -> list[str]:
        events = []
        if not (self._is_open and self._items[-1]["type"] == kind):
            fields, part = deepcopy(_TEXT_ITEMS[kind])
            events = self._open(kind, content=[], **fields)
            self._items[-1]["content"].append(part)
            events.append(self._item_event("content_part.added", content_index=0, part=part))
        self._items[-1]["content"][0]["text"] += text
        return [*events, self._text_event("delta", delta=text)]

    def _add_call(self, call: ToolCall) -> list[str]:
        arguments = call.as_json()["function"]["arguments"]
        events = self._open("function_call", call_id=call.id, name=call.name, arguments="")
        self._items[-1]["arguments"] = arguments
        events.append(self._item_event("function_call_arguments.delta", delta=arguments))
        events.append(self._item_event("function_call_arguments.done", name=call.name, arguments=arguments))
        return [*events, self._finish("completed")]

    @property
    def _is_open(self) -> bool:
        return bool(self._items) and self._items[-1]["status"] == "in_progress"

    def _open(self, kind: str, **fields: Any) -> list[str]:
        events = self._close_text("completed")
        self._items.append(
            {"id": f"item_{uuid.uuid4().hex}", "type": kind, "status": "in_progress", **fields}
        )
        return [
            *events,
            self._event("output_item.added", output_index=len(self._items) - 1, item=self._items[-1]),
        ]

    def _close_text(self, status: str) -> list[str]:
        if not self._is_open:
            return []
        (part,) = self._items[-1]["content"]
        done = self._text_event("done", text=part["text"])
        return [done, self._item_event("content_part.done", content_index=0, part=part), self._finish(status)]

    def _finish(self, status: str) -> str:
        self._items[-1]["status"] = status
        return self._event("output_item.done", output_index=len(self._items) - 1, item=self._items[-1])

    def _text_event(self, stage: str, **fields: Any) -> str:
        kind = self._items[-1]["content"][0]["type"]
        logprobs: Json = {"logprobs": []} if kind == "output_text" else {}
        return self._item_event(f"{kind}.{stage}", content_index=0, **logprobs, **fields)

    def _item_event(self, kind: str, **fields: Any) -> str:
        return self._event(kind, item_id=self._items[-1]["id"], output_index=len(self._items) - 1, **fields)

    def _event(self, kind: str, **fields: Any) -> str:
        content = {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}
        return f"event: response.{kind}\ndata: {json.dumps(content)}\n\n"

    def _response(self, result: Completion | None) -> Json:
        echoed = {
            "instructions",
            "max_output_tokens",
            "metadata",
            "parallel_tool_calls",
            "temperature",
            "text",
        }
        return self.body.model_dump(include={*echoed, "tool_choice", "tools", "top_p"}) | {
            "id": self.id,
            "object": "response",
            "created_at": self.created,
            "model": self.model,
            "store": False,
            "output": self._items,
            "status": _status(result) if result else "in_progress",
            "incomplete_details": {"reason": "max_output_tokens"}
            if result and _status(result) == "incomplete"
            else None,
            "usage": result and _usage(result),
        }


def _status(result: Completion) -> str:
    return "completed" if result.finish_reason == "stop" else "incomplete"


def _usage(result: Completion) -> Json:
    return {
        "input_tokens": result.prompt_tokens,
        "input_tokens_details": {"cached_tokens": result.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": len(result.tokens),
        "output_tokens_details": {"reasoning_tokens": result.reasoning_tokens},
        "total_tokens": result.prompt_tokens + len(result.tokens),
    }
