"""Constrained output: turns a JSON schema or a choice of tools into a grammar, which llguidance follows."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from graphbuilder.core.errors import Error, OptionError
from graphbuilder.core.weights import Floats
from graphbuilder.runtime.engine.sampling_params import SamplingParams
from graphbuilder.runtime.text.formats import HARMONY, ToolFormat
from graphbuilder.runtime.text.prompts import Prompt
from graphbuilder.runtime.text.tokenizer import Tokenizer

MAX_SCHEMA_BYTES, MAX_SCHEMA_DEPTH = 1 << 17, 64
# More would fill llguidance's parser in the middle of an answer, while other requests wait.
MAX_OPTIONAL_PROPERTIES = 400
# JSON as `json.dumps` writes it. Given free whitespace, a model can write it for ever.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_ANY_OBJECT, _NO_ARGUMENTS = {"type": "object"}, {"additionalProperties": False}
# llguidance knows a special token by this first byte, which no UTF-8 has.
_SPECIAL = b"\xff"
_KEPT_GRAMMARS = 32


class _CallStart:
    """Watches an answer for the start of its tool calls."""

    def __init__(self, form: ToolFormat, vocabulary: "_Vocabulary") -> None:
        self._form, self._vocabulary, self._tail = form, vocabulary, ""

    def push(self, token: int) -> list[int]:
        """Once calls have started, their tokens so far as the grammar spells them. Until then, none."""
        tokenizer = self._vocabulary.tokenizer
        text = tokenizer.special_text(token) or tokenizer.token_bytes(token).decode(errors="replace")
        self._tail = self._tail[-max(map(len, self._form.starts)) :] + text
        for start in self._form.starts:
            _, found, rest = self._tail.partition(start)
            if found:
                own = tokenizer.added_tokens.get(self._form.start)
                first = self._vocabulary(self._form.start.encode()) if own is None else [own]
                return first + self._vocabulary(rest.encode())
        return []


class Constraint:
    """One sequence's place in its grammar. With a `trigger`, that holds only once calls have started."""

    def __init__(self, matcher: LLMatcher, vocab_size: int, trigger: _CallStart | None) -> None:
        self._matcher, self._vocab_size, self._trigger = matcher, vocab_size, trigger
        self._allowed = None if trigger is not None else self._next_tokens()

    @property
    def is_complete(self) -> bool:
        """True if the grammar allows no further token."""
        return self._allowed is not None and not self._allowed.any()

    def masked(self, logits: Floats, stop_tokens: list[int]) -> Floats:
        """The logits, with -inf for each token that the grammar rules out."""
        if self._allowed is None:
            return logits
        masked = np.where(self._allowed, logits, np.float32(-np.inf))
        stops = [token for token in stop_tokens if 0 <= token < self._vocab_size]
        masked[stops] = logits[stops] if self._matcher.is_accepting() else -np.inf
        return masked

    def advance(self, token: int) -> None:
        if tokens := self._trigger.push(token) if self._trigger and self._allowed is None else [token]:
            self._matcher.consume_tokens(tokens)
            self._allowed = self._next_tokens()

    def _next_tokens(self) -> NDArray[np.bool]:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if self._matcher.is_error():
            raise Error(f"the answer cannot follow its schema: {_first_line(self._matcher.get_error())}")
        return np.unpackbits(bits, count=self._vocab_size, bitorder="little").view(bool)


class GrammarCompiler:
    """Makes constraints for one model, and keeps its latest grammars compiled."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._tokenizer, self._vocab_size = tokenizer, vocab_size
        self._vocabulary = _Vocabulary.of(tokenizer, vocab_size)
        self._trie = LLTokenizer(TokenizerWrapper(self._vocabulary))
        self._compiled = lru_cache(_KEPT_GRAMMARS)(self._compile)

    def constraint(self, params: SamplingParams, prompt: Prompt) -> Constraint:
        """The constraint for options that have `is_constrained`."""
        form, options = self._tokenizer.output_format, []
        is_required = params.tool_choice not in (None, "auto", "none")
        has_channels = form.tools is HARMONY and not prompt.continues
        if params.output_schema is not None and not is_required:
            channel = "<|channel|>final<|message|>" * has_channels
            options.append(f"{self._literal(channel)} {_json(params.output_schema, 'response_format')}")
        is_lazy = not (options or is_required)
        if params.functions:
            options.append(self._calls(params, is_lazy))
        # A constrained answer does not reason first.
        closing = (
            f"{form.reasoning[1]}\n\n" if form.reasoning and prompt.opens_reasoning(self._tokenizer) else ""
        )
        grammar = f"start: {self._literal('' if is_lazy else closing)} ({' | '.join(options)})"
        trigger = self._trigger(form.tools) if is_lazy else None
        return Constraint(self._compiled(grammar).deep_copy(), self._vocab_size, trigger)

    def _calls(self, params: SamplingParams, is_lazy: bool) -> str:
        if (form := self._tokenizer.output_format.tools) is None:
            raise OptionError(
                "tool_choice and strict tools need a format of tool calls, and none is known for this model"
            )
        each = []
        for name, function in params.functions.items():
            if not re.fullmatch(r"[\w.-]{1,128}", name):
                raise OptionError(
                    f"a tool's name has only letters, digits, '_', '.' and '-', unlike {name!r:.60}"
                )
            schema = (
                function.get("parameters", _NO_ARGUMENTS) if function.get("strict") or not is_lazy else None
            )
            arguments = _json(
                {**_ANY_OBJECT, **(schema if isinstance(schema, Mapping) else {})},
                f"the parameters of {name}",
            )
            each.append(f"{self._literal(form.before % name)} {arguments} {self._literal(form.after)}")
        call = f"({' | '.join(each)})"
        is_single = params.parallel_tool_calls in (False, 0) or isinstance(params.tool_choice, Mapping)
        more = "" if is_single or form.separator is None else f"({self._literal(form.separator)} {call})*"
        return f"{self._literal(form.opening)} {call} {more} {self._literal(form.closing)}"

    def _trigger(self, form: ToolFormat | None) -> _CallStart:
        if form is None or form.may_be_bare or form is HARMONY:
            raise OptionError("with this model, a strict tool needs tool_choice 'required' or its own name")
        return _CallStart(form, self._vocabulary)

    def _literal(self, text: str) -> str:
        """Lark for a text, in which special tokens are themselves."""
        special = {piece: token for piece, token in self._tokenizer.special_tokens.items() if piece in text}
        parts = re.split(f"({'|'.join(map(re.escape, special))})", text) if special else [text]
        return " ".join(
            f"<[{special[part]}]>" if part in special else json.dumps(part) for part in parts if part
        )

    def _compile(self, grammar: str) -> LLMatcher:
        if len(grammar) > 2 * MAX_SCHEMA_BYTES:
            raise OptionError(f"the schemas together are past the limit of {MAX_SCHEMA_BYTES} bytes")
        matcher = LLMatcher(self._trie, grammar, log_level=0)
        matcher.compute_bitmask()
        if problem := matcher.get_error() or "; ".join(matcher.get_grammar_warnings()):
            raise OptionError(f"the schema cannot be followed: {_first_line(problem)}")
        return matcher


@dataclass(frozen=True)
class _Vocabulary:
    """A tokenizer as llguidance takes it. Its end of text is a token of its own, past the model's."""

    tokens: list[bytes]
    eos_token_id: int
    tokenizer: Tokenizer
    single_bytes: dict[bytes, int]
    bos_token_id: None = None

    @staticmethod
    def of(tokenizer: Tokenizer, size: int) -> "_Vocabulary":
        tokens = [
            tokenizer.token_bytes(token) or b"%s<[%d]>" % (_SPECIAL, token) for token in range(size + 1)
        ]
        # A token that is that byte alone would be taken for a special one.
        single = {piece: token for token, piece in enumerate(tokens) if len(piece) == 1 and piece != _SPECIAL}
        return _Vocabulary([*tokens[:size], _SPECIAL + b"<end>"], size, tokenizer, single)

    def __call__(self, text: bytes) -> list[int]:
        """The tokens of text in the middle of an answer, where no space is put before it."""
        ids = self.tokenizer.encode_within("\x02" + text.decode())
        for first in range(len(ids)):
            if b"".join(self.tokens[min(token, self.eos_token_id)] for token in ids[first:]) == text:
                return ids[first:]
        return [
            self.single_bytes[byte]
            for at in range(len(text))
            if (byte := text[at : at + 1]) in self.single_bytes
        ]


def _json(schema: Mapping[str, Any], name: str) -> str:
    """Lark for the JSON that a schema allows."""
    level: list[Any] = [schema]
    for _ in range(MAX_SCHEMA_DEPTH):
        if any(_optional_properties(each) > MAX_OPTIONAL_PROPERTIES for each in level):
            raise OptionError(f"{name} has an object of over {MAX_OPTIONAL_PROPERTIES} optional properties")
        nested = (each.values() if isinstance(each, dict) else each for each in level)
        level = [value for values in nested for value in values if isinstance(value, dict | list)]
    if level:
        raise OptionError(f"{name} is nested past the limit of {MAX_SCHEMA_DEPTH} levels")
    try:
        text = json.dumps({**schema, "x-guidance": _LAYOUT}, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise OptionError(f"{name} must be plain data, as in JSON: {error}") from None
    if len(text) > MAX_SCHEMA_BYTES:
        raise OptionError(f"{name} is past the limit of {MAX_SCHEMA_BYTES} bytes")
    return f"%json {text}"


def _optional_properties(part: object) -> int:
    match part:
        case {"properties": dict(properties), "required": list(required)}:
            return len(properties) - len(required)
        case {"properties": dict(properties)}:
            return len(properties)
    return 0


def _first_line(problem: str) -> str:
    """llguidance's message, without its place in a grammar that the user never saw."""
    if problem.startswith("NoExtension"):
        return "it allows no answer that this vocabulary can write"
    return re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", problem.partition("\n")[0])[:300]
