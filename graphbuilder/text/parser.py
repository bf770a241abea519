"""Parts a streamed answer into its reasoning, its content and its tool calls."""

import re
from collections.abc import Collection, Iterable
from copy import copy
from dataclasses import dataclass, field
from enum import Enum, auto

from graphbuilder.text.call_syntax import GEMMA_QUOTE, Functions, xml_calls
from graphbuilder.text.formats import HARMONY, OutputFormat, ToolCall, read_calls

# No decoded text has a surrogate, so each can stand for a special token.
_FIRST_MARK, _MARKS = 0xD800, re.compile("[\ud800-\udfff]")
_HARMONY_ENDS = ("<|end|>", "<|start|>", "<|call|>", "<|return|>")


@dataclass
class Message:
    """An answer's parts, or what a token added to them."""

    content: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)

    def extend(self, other: "Message") -> None:
        self.content += other.content
        self.reasoning += other.reasoning
        self.tool_calls += other.tool_calls


class Marks:
    """A character for each of some special tokens, so that text which only spells one is not taken for it."""

    def __init__(self, special_tokens: Iterable[str]) -> None:
        longest_first = sorted(special_tokens, key=len, reverse=True)[: 0xE000 - _FIRST_MARK]
        self.of_token = {token: chr(_FIRST_MARK + index) for index, token in enumerate(longest_first)}

    def marked(self, text: str) -> str:
        for token, mark in self.of_token.items():
            text = text.replace(token, mark)
        return text

    def spelled(self, text: str) -> str:
        return text.translate({ord(mark): token for token, mark in self.of_token.items()})

    def dropped(self, text: str) -> str:
        return _MARKS.sub("", text) if self.of_token else text


class _State(Enum):
    START = auto()
    CONTENT = auto()
    REASONING = auto()
    CALLS = auto()
    # Harmony's channel and recipient, before each message.
    HEADER = auto()


def markers(form: OutputFormat) -> tuple[str, ...]:
    """All the text that a format's parser looks for."""
    if form.tools is HARMONY:
        return *_HARMONY_ENDS, "<|channel|>", "<|constrain|>", "<|message|>"
    calls = (
        (*form.tools.starts, form.tools.before, form.tools.end, "[CALL_ID]", GEMMA_QUOTE)
        if form.tools
        else ()
    )
    return *(form.reasoning or ()), *calls


class OutputParser:
    """Parses marked text, with the same result however it is cut. Space beside a marker is dropped.

    Calls are looked for only if `tools` names some. One that cannot be read is content.
    """

    def __init__(self, form: OutputFormat, marks: Marks, tools: Functions, *, in_reasoning: bool) -> None:
        self._marks, self._tools, self._has_channels = marks, tools, form.tools is HARMONY
        calls, self._syntax = form.tools if tools else None, form.tools.syntax if form.tools else None
        openers: dict[str, _State] = {}
        exits: dict[_State, dict[str, _State]] = {state: {} for state in _State}
        if self._has_channels:
            exits = {state: dict.fromkeys(_HARMONY_ENDS, _State.HEADER) for state in _State}
            exits[_State.HEADER] = {"<|message|>": _State.CONTENT}
        elif calls:
            exits[_State.CONTENT] = dict.fromkeys(calls.starts, _State.CALLS)
            # A call that was left open ends where the next one starts.
            exits[_State.CALLS] = {calls.end: _State.CONTENT, calls.start: _State.CALLS} if calls.end else {}
            openers |= {"{": _State.CALLS} if calls.may_be_bare else {}
        if form.reasoning:
            openers[form.reasoning[0]] = _State.REASONING
            exits[_State.REASONING] = {form.reasoning[1]: _State.CONTENT}
        self._openers = {marks.marked(marker): state for marker, state in openers.items()}
        self._exits = {state: {marks.marked(m): to for m, to in own.items()} for state, own in exits.items()}
        self._state = (
            _State.HEADER if self._has_channels else _State.REASONING if in_reasoning else _State.START
        )
        self._pending, self._marker, self._recipient = "", "", ""
        self._follows_marker, self._is_cut = in_reasoning, False
        self._call_starts = [] if self._has_channels else list(self._exits[_State.CONTENT])

    def push(self, text: str, *, final: bool = False, is_cut: bool = False) -> Message:
        """What this text settles. With `final`, that is all that was held back, and it may be cut off."""
        self._pending, self._is_cut = self._pending + text, final and is_cut
        delta = Message()
        while self._advance(delta, final):
            pass
        return delta

    def _advance(self, delta: Message, final: bool) -> bool:
        """Reads as far as the next marker, and returns True if there was one."""
        if self._state == _State.START:
            return self._open(final)
        exits, pending = self._exits[self._state], self._pending
        places = sorted(
            (m.start(), marker) for marker in exits for m in re.finditer(re.escape(marker), pending)
        )
        for place, marker in places:
            is_inside_a_call = self._state == exits[marker] == _State.CALLS and self._may_go_on(
                pending[:place]
            )
            if not is_inside_a_call and self._close(pending[:place], delta, is_last=self._has_channels):
                self._pending, self._marker, self._follows_marker = (
                    pending[place + len(marker) :],
                    marker,
                    True,
                )
                self._state = (
                    self._channel(pending[:place]) if self._state == _State.HEADER else exits[marker]
                )
                return True
        if self._state == _State.REASONING and self._call_starts:
            return self._reason_up_to_calls(delta, final)
        if self._state in (_State.CONTENT, _State.REASONING):
            settled = (
                len(pending) if final or not exits else len(pending[: _partial(pending, exits)].rstrip())
            )
            self._emit(pending[:settled], delta)
            self._pending = pending[settled:]
        elif final and self._state == _State.CALLS and self._is_cut and self._may_go_on(pending):
            delta.content += self._marks.dropped(self._marker + pending)
        elif final and self._state == _State.CALLS:
            self._close(pending, delta, is_last=True)
        elif final and not self._marker and self._marks.dropped(pending) == pending:
            # The model has not used its channels.
            delta.content += pending
        return False

    def _reason_up_to_calls(self, delta: Message, final: bool) -> bool:
        """Reads reasoning that has no end yet. It returns True if calls, and nothing else, have ended it.

        A call may also be only thought of, so from its start the text is held back until that is clear.
        """
        pending, starts = self._pending, self._call_starts
        places = [found.start() for found in re.finditer("|".join(map(re.escape, starts)), pending)]
        if not final:
            held = min([*places, _partial(pending, [*starts, *self._exits[_State.REASONING]])])
            settled = len(pending[:held].rstrip())
        elif (first := next((at for at in places if self._is_only_calls(pending[at:])), None)) is not None:
            self._emit(pending[:first].rstrip(), delta)
            self._pending, self._state = pending[first:], _State.CONTENT
            return True
        else:
            settled = len(pending)
        self._emit(pending[:settled], delta)
        self._pending = pending[settled:]
        return False

    def _is_only_calls(self, text: str) -> bool:
        trial = copy(self)
        trial._pending, trial._state = "", _State.CONTENT
        message = trial.push(text, final=True, is_cut=self._is_cut)
        return bool(message.tool_calls) and not message.content.strip()

    def _open(self, final: bool) -> bool:
        """Leaves the start, once it is clear whether the answer begins with a marker."""
        head = self._pending.lstrip()
        if marker := next((marker for marker in self._openers if head.startswith(marker)), ""):
            self._state = self._openers[marker]
            if self._state == _State.REASONING:
                self._pending, self._follows_marker = head[len(marker) :], True
        elif final or not any(marker.startswith(head) for marker in self._openers):
            self._state = _State.CONTENT
        return self._state != _State.START

    def _close(self, body: str, delta: Message, *, is_last: bool) -> bool:
        """Ends the current part with `body`. It is False if a call goes on, with its end inside a string."""
        if self._state in (_State.CONTENT, _State.REASONING):
            self._emit(body.rstrip(), delta)
        elif self._state == _State.CALLS:
            text = f"{self._recipient}[ARGS]" * self._has_channels + self._marks.spelled(body)
            calls = read_calls(text, self._syntax, self._tools)
            if calls and (self._marker or all(call.name in self._tools for call in calls)):
                delta.tool_calls += calls
            elif is_last:
                delta.content += self._marks.dropped(self._marker + body)
            else:
                return False
        return True

    def _may_go_on(self, body: str) -> bool:
        """True if a call that would be read with its tags left open might have had more in it."""
        is_xml = self._syntax is xml_calls and body.lstrip().startswith("<")
        return is_xml and not body.rstrip().endswith("</function>")

    def _channel(self, header: str) -> _State:
        header = self._marks.spelled(header)
        if recipient := re.search(r"to=(?:functions\.)?([\w.-]+)", header):
            self._recipient = recipient[1]
            return _State.CALLS if self._tools else _State.REASONING
        return _State.REASONING if "<|channel|>analysis" in header else _State.CONTENT

    def _emit(self, text: str, delta: Message) -> None:
        text = text.lstrip() if self._follows_marker else text
        self._follows_marker &= not text
        if self._state == _State.REASONING:
            delta.reasoning += self._marks.dropped(text)
        else:
            delta.content += self._marks.dropped(text)


def _partial(text: str, markers: Collection[str]) -> int:
    """Where the end of the text may be the start of a marker."""
    starts = range(max(len(text) - max(map(len, markers)), 0), len(text) + 1)
    return next(at for at in starts if any(marker.startswith(text[at:]) for marker in markers))
