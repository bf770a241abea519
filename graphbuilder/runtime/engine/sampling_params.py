"""The options of generation."""

from collections.abc import Collection, Mapping, Sequence
from typing import Annotated, Any, Literal, TypedDict, TypeVar

import numpy as np
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from graphbuilder.core.errors import OptionError

MAX_LOGPROBS, MAX_STOPS, MAX_STOP_LENGTH = 20, 64, 1024


class GenerationOptions(TypedDict, total=False):
    """The keywords of `generate`, for type checkers. None stands for an option's default.

    Decoding is greedy unless `temperature`, `top_k` or `top_p` is given. `stop_tokens` and the penalties
    replace the checkpoint's. `logprobs` asks for each token's log-probability, and those of so many of the
    likeliest. The last four are for the chat template.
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
    logprobs: int | None
    lookup: bool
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


T = TypeVar("T")
_Option = Annotated[T | None, BeforeValidator(_plain)]
_Flag = bool | Literal[0, 1]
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
    logprobs: _Option[int] = Field(
        None, ge=0, le=MAX_LOGPROBS, description=f"a whole number from 0 to {MAX_LOGPROBS}"
    )
    lookup: _Option[_Flag] = Field(None, description="True or False")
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
            return cls(**options)
        except ValidationError as error:
            name = str(error.errors()[0]["loc"][0])
        if field := cls.model_fields.get(name):
            raise OptionError(f"{name} must be {field.description}, not {options[name]!r:.60}")
        raise OptionError(f"generation has no option '{name}'")

    def given(self, *names: str) -> dict[str, Any]:
        """Those of the named options that are not None."""
        return {name: value for name in names if (value := getattr(self, name)) is not None}

    @property
    def for_template(self) -> dict[str, Any]:
        """The options that were given for the chat template."""
        return self.given("system", "tools", "enable_thinking", "template_options")
