"""The request bodies of the OpenAI protocol, and of the routes that other servers add to it.

A parameter that we lack may have only a value that changes nothing.
"""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from graphbuilder.runtime.engine.sampling_params import MAX_LOGPROBS, GenerationOptions
from graphbuilder.runtime.inputs.images import bytes_of_url

MAX_INPUTS, MAX_CHOICES, MAX_TOOLS = 2048, 128, 512
Json = dict[str, Any]
Count = Annotated[int, Field(ge=0)]
TopCount = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Some = Field(min_length=1, max_length=MAX_INPUTS)
_Inputs = (
    str
    | Annotated[list[int], Field(min_length=1)]
    | Annotated[list[str], _Some]
    | Annotated[list[list[int]], _Some]
)


class Strict(BaseModel):
    """An object in which null stands for a field's default, and an unknown field is refused."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, fields: Any) -> Any:
        return (
            {key: value for key, value in fields.items() if value is not None}
            if isinstance(fields, dict)
            else fields
        )


class Lenient(Strict):
    """Part of a conversation. Clients send our answers back with further fields, which no model reads."""

    model_config = ConfigDict(extra="ignore")


class Body(Strict):
    """The server has one model, so any name means that one."""

    model: str | None = None
    user: str | None = None


class _ModelBody(Body):
    """What every route that runs the model on text takes."""

    token_inputs: Json | None = None


class _StreamOptions(Strict):
    include_usage: bool = False
    include_obfuscation: bool = False


class GenerationBody(_ModelBody):
    """What every route that generates takes."""

    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: float | None = None
    # vLLM and llama.cpp switch it off with 0 or -1.
    top_k: Annotated[int, Field(ge=-1)] = 0
    min_p: float | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[Annotated[int, Field(strict=False)], float] | None = None
    ignore_eos: bool = False
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    # As in vLLM: only requests with the same salt share cached prefixes.
    cache_salt: str = ""
    # These are labels, or advice on billing, storage and speed.
    metadata: Json | None = None
    prediction: Json | None = None
    prompt_cache_key: str | None = None
    prompt_cache_options: Json | None = None
    prompt_cache_retention: str | None = None
    safety_identifier: str | None = None
    service_tier: str | None = None
    store: bool = False

    @property
    def choices(self) -> int:
        """How many answers each prompt gets."""
        return 1

    @property
    def effort(self) -> str | None:
        """How much the model is asked to reason."""
        return None

    def prompts(self) -> list[Any]:
        """Each prompt, as text, token ids or messages."""
        raise NotImplementedError

    def options(self) -> GenerationOptions:
        return GenerationOptions(
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k if self.top_k > 0 else None,
            min_p=self.min_p,
            # The protocol's seeds may be negative.
            seed=None if self.seed is None else self.seed % (1 << 64),
            stop=self.stop or None,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            repetition_penalty=self.repetition_penalty,
            logit_bias=self.logit_bias,
            ignore_eos=self.ignore_eos,
            token_inputs=self.token_inputs,
        )


class _ChoicesBody(GenerationBody):
    max_tokens: Count | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    response_format: Json | None = None

    @property
    def choices(self) -> int:
        return self.n

    def options(self) -> GenerationOptions:
        return super().options() | {
            "max_new_tokens": self.max_tokens,
            "response_format": self.response_format,
        }


class CompletionBody(_ChoicesBody):
    prompt: _Inputs
    logprobs: TopCount | None = None
    echo: bool = False
    best_of: Literal[1] = 1
    suffix: Literal[""] = ""

    def prompts(self) -> list[Any]:
        return _listed(self.prompt)

    def options(self) -> GenerationOptions:
        return super().options() | {
            "logprobs": self.logprobs,
            "prompt_logprobs": self.logprobs if self.echo else None,
        }


def _lacking(value: object) -> None:
    if value:
        raise ValueError("is not supported")


# Only an empty value is taken.
Lacking = Annotated[Any, AfterValidator(_lacking)]


class _TextPart(Lenient):
    type: Literal["text"]
    text: str


class _ImageUrl(Lenient):
    url: str


class _ImagePart(Lenient):
    type: Literal["image_url"]
    image_url: _ImageUrl | str

    def picture(self) -> bytes:
        return bytes_of_url(self.image_url if isinstance(self.image_url, str) else self.image_url.url)


def content_of(parts: Sequence[str | bytes]) -> str | list[Json]:
    """A message's content, from its texts and its pictures' bytes."""
    if all(isinstance(part, str) for part in parts):
        return "\n".join(map(str, parts))
    return [
        {"type": "text", "text": x} if isinstance(x, str) else {"type": "image", "image": x} for x in parts
    ]


class _Called(Lenient):
    name: str
    arguments: str | Json = "{}"


class _ToolCall(Lenient):
    id: str | None = None
    type: Literal["function"] = "function"
    function: _Called


class _Message(Lenient):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Annotated[_TextPart | _ImagePart, Field(discriminator="type")]] = ""
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None
    audio: Lacking = None
    function_call: Lacking = None

    def for_template(self) -> Json:
        parts = [_TextPart(type="text", text=self.content)] if isinstance(self.content, str) else self.content
        content = content_of([part.text if isinstance(part, _TextPart) else part.picture() for part in parts])
        role = "system" if self.role == "developer" else self.role
        return self.model_dump(exclude_none=True) | {"role": role, "content": content}


class Function(Strict):
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None

    def for_template(self) -> Json:
        return {
            "type": "function",
            "function": self.model_dump(include=set(Function.model_fields), exclude_none=True),
        }


class _Tool(Strict):
    type: Literal["function"]
    function: Function


class ChatBody(_ChoicesBody):
    messages: Annotated[list[_Message], Field(min_length=1)]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: TopCount | None = None
    chat_template_kwargs: Json | None = None
    reasoning_effort: str | None = None
    tools: Annotated[list[_Tool], Field(max_length=MAX_TOOLS)] = []
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool = True
    modalities: list[Literal["text"]] = []
    verbosity: Literal["medium"] = "medium"
    functions: Lacking = None
    function_call: Literal["none", "auto"] = "none"

    @property
    def effort(self) -> str | None:
        return self.reasoning_effort

    def prompts(self) -> list[Any]:
        return [[message.for_template() for message in self.messages]]

    def options(self) -> GenerationOptions:
        limit = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        return super().options() | GenerationOptions(
            max_new_tokens=limit,
            logprobs=self.top_logprobs or (0 if self.logprobs else None),
            template_options=self.chat_template_kwargs or None,
            tools=[tool.function.for_template() for tool in self.tools] or None,
            tool_choice=self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
        )


class EmbeddingBody(_ModelBody):
    input: _Inputs
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None

    def inputs(self) -> list[Any]:
        """Each input, as text or token ids."""
        return _listed(self.input)


class _Document(Lenient):
    text: str


class RerankBody(_ModelBody):
    query: str
    documents: Annotated[list[str | _Document], _Some]
    top_n: Count = 0
    return_documents: bool = False

    def texts(self) -> list[str]:
        return [each if isinstance(each, str) else each.text for each in self.documents]


class TokenizeBody(Body):
    prompt: str | None = None
    add_special_tokens: bool = True
    messages: list[_Message] | None = None
    tools: Annotated[list[_Tool], Field(max_length=MAX_TOOLS)] = []
    chat_template_kwargs: Json | None = None

    @model_validator(mode="after")
    def _check(self) -> "TokenizeBody":
        if (self.prompt is None) == (not self.messages):
            raise ValueError("must have either a prompt or messages")
        return self


class DetokenizeBody(Body):
    tokens: list[int]


def _listed(inputs: Any) -> list[Any]:
    return [inputs] if isinstance(inputs, str) or isinstance(inputs[0], int) else list(inputs)
