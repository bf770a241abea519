"""The options of generation."""

from collections.abc import Collection, Mapping, Sequence
from typing import Annotated, Any, Literal, TypedDict, TypeVar

import numpy as np
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from graphbuilder.util.errors import OptionError

MAX_LOGPROBS, MAX_STOPS, MAX_STOP_LENGTH = 20, 64, 1024


class GenerationOptions(TypedDict, total=False):
    """The keywords of `generate`, for type checkers. None stands for an option's default.

    Decoding is greedy unless `temperature`, `top_k`, `min_p` or a `top_p` under 1 is given. `stop_tokens`
    and the penalties replace the checkpoint's. `logprobs` asks for each token's log-probability, and those
    of so many of the likeliest, and `prompt_logprobs` for the prompt's. `response_format` and `tool_choice`
    are as in OpenAI's protocol. `token_inputs` has the values of a build's token inputs, by name. The last
    four are for the chat template.
    """

    max_new_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    seed: int | None
    stop_tokens: Collection[int] | None
    stop: str | Sequence[str] | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    no_repeat_ngram_size: int | None
    encoder_no_repeat_ngram_size: int | None
    suppress_tokens: Collection[int] | None
    begin_suppress_tokens: Collection[int] | None
    bad_words_ids: Collection[Sequence[int]] | None
    min_length: int | None
    min_new_tokens: int | None
    min_p: float | None
    logit_bias: Mapping[int, float] | None
    ignore_eos: bool | None
    logprobs: int | None
    prompt_logprobs: int | None
    lookup: bool
    response_format: Mapping[str, Any] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    token_inputs: Mapping[str, Any] | None
    system: str | None
    tools: Sequence[Mapping[str, Any]] | None
    enable_thinking: bool | None
    template_options: Mapping[str, Any] | None


def _plain(value: object) -> object:
    """The value, with NumPy's numbers as Python's, and any collection but text or a mapping as a list."""
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    is_list = isinstance(value, Collection) and not isinstance(value, str | bytes | Mapping)
    return list(map(_plain, value)) if isinstance(value, Collection) and is_list else value


def _schema_of(response_format: Mapping[str, Any]) -> dict[str, Any] | None:
    match response_format:
        case {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return schema
    raise ValueError


def _check_format(response_format: Mapping[str, Any]) -> Mapping[str, Any]:
    _schema_of(response_format)
    return response_format


def _function_of(tool: object) -> Mapping[str, Any]:
    """A tool's description, which the protocol's routes nest or do not."""
    function = tool.get("function", tool) if isinstance(tool, Mapping) else None
    return function if isinstance(function, Mapping) else {}


def _with_allowed_tools(options: Mapping[str, Any]) -> Mapping[str, Any]:
    """The options, with a `tool_choice` of the type "allowed_tools" said by leaving the other tools out."""
    match options.get("tool_choice"):
        case {"allowed_tools": {"mode": mode, "tools": [*allowed]}} | {"mode": mode, "tools": [*allowed]}:
            offered = {str(_function_of(tool).get("name")): tool for tool in options.get("tools") or ()}
            names = [str(_function_of(tool).get("name")) for tool in allowed]
            if unknown := set(names) - offered.keys():
                raise OptionError(f"tool_choice allows {min(unknown)!r:.60}, which is not among the tools")
            return {**options, "tool_choice": mode, "tools": [offered[name] for name in names] or None}
    return options


T = TypeVar("T")
_Option = Annotated[T | None, BeforeValidator(_plain)]
_Flag = bool | Literal[0, 1]
_Bias = Annotated[float, BeforeValidator(_plain), Field(ge=-100, le=100)]
_TOP_COUNT = Field(None, ge=0, le=MAX_LOGPROBS, description=f"a whole number from 0 to {MAX_LOGPROBS}")
_StopString = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]


class SamplingParams(BaseModel):
    """GenerationOptions, checked. A field's description completes the sentence "it must be ..."."""

    model_config = ConfigDict(frozen=True, extra="forbid", strict=True, allow_inf_nan=False, defer_build=True)

    max_new_tokens: _Option[int] = Field(None, ge=0, description="a whole number from 0 up")
    temperature: _Option[float] = Field(None, ge=0, description="a finite number from 0 up")
    top_k: _Option[int] = Field(None, ge=1, description="a whole number from 1 up")
    top_p: _Option[float] = Field(None, gt=0, le=1, description="above 0 and at most 1")
    seed: _Option[int] = Field(None, ge=0, description="a whole number from 0 up")
    stop_tokens: _Option[list[int]] = Field(None, description="a list of token ids")
    stop: _Option[_StopString | Annotated[list[_StopString], Field(max_length=MAX_STOPS)]] = Field(
        None, description=f"up to {MAX_STOPS} strings of 1 to {MAX_STOP_LENGTH} characters"
    )
    repetition_penalty: _Option[float] = Field(None, gt=0, description="a finite number above 0")
    presence_penalty: _Option[float] = Field(None, description="a finite number")
    frequency_penalty: _Option[float] = Field(None, description="a finite number")
    no_repeat_ngram_size: _Option[int] = Field(None, ge=0, description="a whole number from 0 up")
    encoder_no_repeat_ngram_size: _Option[int] = Field(None, ge=0, description="a whole number from 0 up")
    suppress_tokens: _Option[list[int]] = Field(None, description="a list of token ids")
    begin_suppress_tokens: _Option[list[int]] = Field(None, description="a list of token ids")
    bad_words_ids: _Option[list[Annotated[list[int], Field(min_length=1)]]] = Field(
        None, description="lists of token ids"
    )
    min_length: _Option[int] = Field(None, ge=0, description="a whole number from 0 up")
    min_new_tokens: _Option[int] = Field(None, ge=0, description="a whole number from 0 up")
    min_p: _Option[float] = Field(None, ge=0, le=1, description="from 0 to 1")
    logit_bias: Mapping[Annotated[int, BeforeValidator(_plain), Field(ge=0)], _Bias] | None = Field(
        None, description="a mapping from token ids to numbers from -100 to 100"
    )
    ignore_eos: _Option[_Flag] = Field(None, description="True or False")
    logprobs: _Option[int] = _TOP_COUNT
    prompt_logprobs: _Option[int] = _TOP_COUNT
    response_format: Annotated[Mapping[str, Any], AfterValidator(_check_format)] | None = Field(
        None, description="of the type 'text', 'json_object', or 'json_schema' with a json_schema.schema"
    )
    tool_choice: Literal["auto", "none", "required"] | Mapping[str, Any] | None = Field(
        None, description="'auto', 'none', 'required' or one of the tools' functions"
    )
    parallel_tool_calls: _Option[_Flag] = Field(None, description="True or False")
    lookup: _Option[_Flag] = Field(None, description="True or False")
    token_inputs: Mapping[str, Any] | None = Field(None, description="a mapping from names to values")
    system: _Option[str] = Field(None, description="text")
    tools: _Option[list[Any]] = Field(None, description="a list of tools")
    enable_thinking: _Option[_Flag] = Field(None, description="True or False")
    template_options: Mapping[str, Any] | None = Field(
        None, description="a mapping from the template's variables to their values"
    )

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "SamplingParams":
        """The checked options, or an OptionError that names the first wrong one."""
        try:
            return cls(**_with_allowed_tools(options))
        except ValidationError as error:
            name = str(error.errors()[0]["loc"][0])
        if field := cls.model_fields.get(name):
            raise OptionError(f"{name} must be {field.description}, not {options[name]!r:.60}")
        raise OptionError(f"generation has no option '{name}'")

    def given(self, *names: str) -> dict[str, Any]:
        """The named options that are not None."""
        return {name: value for name in names if (value := getattr(self, name)) is not None}

    @property
    def for_template(self) -> dict[str, Any]:
        """The options that were given for the chat template."""
        tools = () if self.tool_choice == "none" else ("tools",)
        return self.given("system", *tools, "enable_thinking", "template_options")

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []

    @property
    def output_schema(self) -> dict[str, Any] | None:
        """The JSON schema of the answer, if it has one."""
        return _schema_of(self.response_format) if self.response_format else None

    @property
    def functions(self) -> dict[str, Mapping[str, Any]]:
        """The functions that the answer may call, by name."""
        offered = [] if self.tool_choice == "none" else self.tools or []
        functions = {str(each.get("name")): each for each in map(_function_of, offered) if each}
        match self.tool_choice:
            case {"function": {"name": str(name)}} | {"name": str(name)} if name in functions:
                return {name: functions[name]}
            case None | "auto" | "none":
                return functions
            case "required" if functions:
                return functions
        raise OptionError(
            f"tool_choice {self.tool_choice!r:.80} needs a function that is not among the tools"
        )

    @property
    def is_constrained(self) -> bool:
        """True if a grammar must guide the answer."""
        is_strict = any(function.get("strict") for function in self.functions.values())
        return is_strict or self.output_schema is not None or self.tool_choice not in (None, "auto", "none")
