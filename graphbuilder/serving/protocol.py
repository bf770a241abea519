"""The request bodies of the OpenAI protocol.

A parameter that we lack may have only the value that changes nothing.
"""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from graphbuilder.runtime.engine.sampling_params import MAX_LOGPROBS, GenerationOptions

MAX_INPUTS = 2048
_Count = Annotated[int, Field(ge=1)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_TopCount = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
_Some = Field(min_length=1, max_length=MAX_INPUTS)


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class _StreamOptions(Strict):
    include_usage: bool | None = None


class _Body(Strict):
    """The server has one model, so any name means that one."""

    model: str | None = None
    user: str | None = None


class GenerationBody(_Body):
    max_tokens: _Count | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    repetition_penalty: float | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    n: Literal[1] | None = None
    logit_bias: Annotated[dict[str, float], Field(max_length=0)] | None = None

    def options(self) -> GenerationOptions:
        return GenerationOptions(
            max_new_tokens=self.max_tokens,
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            # The protocol's seeds may be negative.
            seed=None if self.seed is None else self.seed % (1 << 64),
            stop=self.stop,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            repetition_penalty=self.repetition_penalty,
        )


class CompletionBody(GenerationBody):
    prompt: str | Annotated[list[int], Field(min_length=1)] | Annotated[list[str] | list[list[int]], _Some]
    logprobs: _TopCount | None = None
    echo: Literal[False] | None = None
    best_of: Literal[1] | None = None
    suffix: None = None

    def prompts(self) -> list[Any]:
        is_one = isinstance(self.prompt, str) or isinstance(self.prompt[0], int)
        return [self.prompt] if is_one else list(self.prompt)

    def options(self) -> GenerationOptions:
        return super().options() | {"logprobs": self.logprobs}


class _Text(Strict):
    type: Literal["text"]
    text: str


class _Message(Strict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_Text]
    name: str | None = None
    tool_call_id: str | None = None
    # Clients send our own answers back with these.
    refusal: None = None
    audio: None = None
    function_call: None = None
    tool_calls: Annotated[list[Any], Field(max_length=0)] | None = None
    annotations: Annotated[list[Any], Field(max_length=0)] | None = None

    def for_template(self) -> dict[str, str]:
        content = (
            self.content if isinstance(self.content, str) else "\n".join(part.text for part in self.content)
        )
        others = self.model_dump(include={"name", "tool_call_id"}, exclude_none=True)
        return {"role": "system" if self.role == "developer" else self.role, "content": content, **others}


class _TextFormat(Strict):
    type: Literal["text"]


class ChatBody(GenerationBody):
    messages: Annotated[list[_Message], Field(min_length=1)]
    max_completion_tokens: _Count | None = None
    logprobs: bool | None = None
    top_logprobs: _TopCount | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    response_format: _TextFormat | None = None
    tools: Annotated[list[Any], Field(max_length=0)] | None = None
    tool_choice: Literal["none"] | None = None
    store: Literal[False] | None = None

    def options(self) -> GenerationOptions:
        own = GenerationOptions(
            max_new_tokens=self.max_completion_tokens or self.max_tokens,
            logprobs=self.top_logprobs or (0 if self.logprobs else None),
            template_options=self.chat_template_kwargs,
        )
        return super().options() | own


class EmbeddingBody(_Body):
    input: str | Annotated[list[str], _Some]
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: None = None
