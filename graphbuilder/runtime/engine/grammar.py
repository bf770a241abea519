"""Constrained output: turns a JSON schema or a choice of tools into a grammar, which llguidance follows."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from graphbuilder.core.weights import Floats
from graphbuilder.runtime.engine.call_grammars import CALL_GRAMMARS, InexpressibleError
from graphbuilder.runtime.engine.lark import MAX_SCHEMA_BYTES, Lark, either, json_by
from graphbuilder.runtime.engine.sampling_params import SamplingParams
from graphbuilder.text.formats import HARMONY, ToolFormat
from graphbuilder.text.prompts import Prompt
from graphbuilder.text.schemas import Schema
from graphbuilder.text.tokenizer import Tokenizer
from graphbuilder.util.errors import Error, OptionError

_HARMONY_THOUGHT = "<|channel|>analysis<|message|>", "<|end|><|start|>assistant"
_ANY_OBJECT, _NO_ARGUMENTS = {"type": "object"}, {"additionalProperties": False}
# llguidance knows a special token by this first byte, which no UTF-8 has.
_SPECIAL = b"\xff"
_KEPT_GRAMMARS = 32


@dataclass
class _FreeText:
    """The part of an answer before its grammar holds.

    It lasts until one of `ends`. Each has the text that the grammar then takes as written. If there is an
    `opening` token, it comes only in an answer that starts with that.
    """

    vocabulary: "_Vocabulary"
    ends: Mapping[str, str]
    may_stop: bool
    opening: int | None = None
    _tail: str = ""

    def push(self, token: int) -> list[int] | None:
        """Once the free text has ended, the tokens that the grammar starts with. Until then, None."""
        tokenizer = self.vocabulary.tokenizer
        text = tokenizer.special_text(token) or tokenizer.token_bytes(token).decode(errors="replace")
        self._tail = self._tail[-max(map(len, self.ends)) :] + text
        for end, written in self.ends.items():
            _, found, rest = self._tail.partition(end)
            if found:
                own = tokenizer.added_tokens.get(written)
                first = self.vocabulary(written.encode()) if own is None else [own]
                return first + self.vocabulary(rest.encode())
        return None


class Constraint:
    """One sequence's place in its grammar, which holds after any `free` text."""

    def __init__(self, matcher: LLMatcher, vocab_size: int, free: _FreeText | None) -> None:
        self._matcher, self._vocab_size, self._free = matcher, vocab_size, free
        # None stands for every token.
        self._allowed = None if free and free.opening is None else self._next_tokens()
        if free and self._allowed is not None:
            self._allowed[free.opening] = True

    @property
    def is_complete(self) -> bool:
        """True if the grammar allows no further token."""
        return self._allowed is not None and not self._allowed.any()

    def masked(self, logits: Floats, stop_tokens: list[int]) -> Floats:
        """The logits, with -inf for each token that the grammar rules out."""
        if self._allowed is None and self._free and self._free.may_stop:
            return logits
        masked = np.where(True if self._allowed is None else self._allowed, logits, np.float32(-np.inf))
        stops = [token for token in stop_tokens if 0 <= token < self._vocab_size]
        masked[stops] = logits[stops] if self._matcher.is_accepting() else -np.inf
        return masked

    def advance(self, token: int) -> None:
        if self._free and token == self._free.opening:
            self._allowed = None
        tokens = self._free.push(token) if self._free and self._allowed is None else [token]
        if tokens is not None:
            self._matcher.consume_tokens(tokens)
            self._free, self._allowed = None, self._next_tokens()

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
        lark, free = Lark(self._tokenizer.special_tokens), None
        if params.tool_choice not in (None, "auto", "none"):
            free = self._reasoning(prompt)
            start = f"{self._thought(lark, prompt, free)} {self._calls(lark, params, all_strict=True)}"
        elif params.output_schema is not None:
            start = self._answer(lark, params, params.output_schema, prompt)
        else:
            start, form = self._calls(lark, params, all_strict=False), self._tool_format()
            if form.may_be_bare or form is HARMONY:
                raise OptionError(
                    "with this model, a strict tool needs tool_choice 'required' or its own name"
                )
            free = _FreeText(self._vocabulary, dict.fromkeys(form.starts, form.start), may_stop=True)
        return Constraint(self._compiled(lark.grammar(start)).deep_copy(), self._vocab_size, free)

    def _answer(self, lark: Lark, params: SamplingParams, schema: Mapping[str, Any], prompt: Prompt) -> str:
        """An answer in JSON, or else calls. It has no reasoning before it."""
        form = self._tokenizer.output_format
        channel = "<|channel|>final<|message|>" if form.tools is HARMONY and not prompt.continues else ""
        options = [f"{lark.literal(channel)} {json_by(schema, 'response_format')}"]
        options += [self._calls(lark, params, all_strict=True)] if params.functions else []
        closing = (
            f"{form.reasoning[1]}\n\n" if form.reasoning and prompt.opens_reasoning(self._tokenizer) else ""
        )
        return f"{lark.literal(closing)} {either(*options)}"

    def _reasoning(self, prompt: Prompt) -> _FreeText | None:
        """The reasoning in tags that may come before a required call, which may also end it."""
        tokenizer, form = self._tokenizer, self._tool_format()
        if (
            not (tags := tokenizer.output_format.reasoning)
            or prompt.continues
            or prompt.closes_reasoning(tokenizer)
        ):
            return None
        free = _FreeText(self._vocabulary, {tags[1]: ""}, may_stop=False)
        if not form.may_be_bare:
            free.ends = {**free.ends, **dict.fromkeys(form.starts, form.start)}
        if prompt.opens_reasoning(tokenizer):
            return free
        free.opening = tokenizer.added_tokens.get(tags[0])
        return None if free.opening is None else free

    def _thought(self, lark: Lark, prompt: Prompt, free: _FreeText | None) -> str:
        """What the grammar itself allows before a required call."""
        tokenizer = self._tokenizer
        tags = _HARMONY_THOUGHT if self._tool_format() is HARMONY else tokenizer.output_format.reasoning
        # An opening of several tokens must be written whole, and only a special token can end any text.
        ends_specially = tags and tags[1].startswith(tuple(tokenizer.special_tokens))
        if tags and ends_specially and not (free or prompt.continues or prompt.closes_reasoning(tokenizer)):
            opening, closing = map(lark.literal, tags)
            return f"({opening} /(?s:.*)/ {closing})?"
        return r"/\n{1,2}/?" if free else ""

    def _calls(self, lark: Lark, params: SamplingParams, *, all_strict: bool) -> str:
        form, each = self._tool_format(), []
        for name, function in params.functions.items():
            if not re.fullmatch(r"[\w.-]{1,128}", name):
                raise OptionError(
                    f"a tool's name has only letters, digits, '_', '.' and '-', unlike {name!r:.60}"
                )
            schema = (
                function.get("parameters", _NO_ARGUMENTS) if all_strict or function.get("strict") else None
            )
            each.append(
                self._call(lark, name, {**_ANY_OBJECT, **(schema if isinstance(schema, Mapping) else {})})
            )
        call = lark.rule(either(*each))
        is_single = params.parallel_tool_calls in (False, 0) or isinstance(params.tool_choice, Mapping)
        more = "" if is_single or form.separator is None else f"({lark.literal(form.separator)} {call})*"
        return f"{lark.literal(form.opening)} {call} {more} {lark.literal(form.closing)}"

    def _call(self, lark: Lark, name: str, schema: Mapping[str, Any]) -> str:
        form, arguments = self._tool_format(), json_by(schema, f"the parameters of {name}")
        if own_syntax := CALL_GRAMMARS.get(form.syntax):
            # llguidance says what is wrong with a schema, if anything is.
            self._compiled(f"start: {arguments}")
            with suppress(InexpressibleError), lark.all_or_nothing():
                return own_syntax(lark, name, Schema(schema, schema))
        return f"{lark.literal(form.before % name)} {arguments} {lark.literal(form.after)}"

    def _tool_format(self) -> ToolFormat:
        if (form := self._tokenizer.output_format.tools) is None:
            raise OptionError(
                "tool_choice and strict tools need a format of tool calls, and none is known for this model"
            )
        return form

    def _compile(self, grammar: str) -> LLMatcher:
        if len(grammar) > 8 * MAX_SCHEMA_BYTES:
            raise OptionError(
                f"the schemas together make a grammar past the limit of {8 * MAX_SCHEMA_BYTES} bytes"
            )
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


def _first_line(problem: str) -> str:
    """llguidance's message, without its place in a grammar that the user never saw."""
    if problem.startswith("NoExtension"):
        return "it allows no answer that this vocabulary can write"
    return re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", problem.partition("\n")[0])[:300]
