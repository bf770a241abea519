"""From a sequence's tokens to its text and its message. Special tokens are dropped last."""

from collections.abc import Sequence

from graphbuilder.text.call_syntax import Functions
from graphbuilder.text.formats import HARMONY, OutputFormat
from graphbuilder.text.parser import Marks, Message, OutputParser, markers
from graphbuilder.text.prompts import Prompt
from graphbuilder.text.stops import StopStrings
from graphbuilder.text.tokenizer import Tokenizer


class OutputProcessor:
    """Detokenizes, ends at a stop string, and parses the answer to a chat turn that offered `tools`."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Prompt,
        stops: Sequence[str],
        tools: Functions,
        *,
        one_call: bool,
    ) -> None:
        self._one_call = one_call
        form = OutputFormat() if prompt.continues else tokenizer.output_format
        wanted = "\n".join((*stops, *markers(form)))
        special = {
            text: token for text, token in tokenizer.special_tokens.items() if wanted and text in wanted
        }
        self._marks = Marks(special)
        self._mark_of = {special[text]: mark for text, mark in self._marks.of_token.items()}
        self._detokenizer = prompt.detokenizer(tokenizer)
        self._stops = StopStrings([*{*stops, *map(self._marks.marked, stops)}])
        self._parser = OutputParser(form, self._marks, tools, in_reasoning=prompt.opens_reasoning(tokenizer))
        # Without its special tokens, harmony's raw text is a jumble of channels.
        self._text_is_content = form.tools is HARMONY
        self.text, self.message = "", Message()

    @property
    def is_stopped(self) -> bool:
        """True once a stop string has come, or the one call that is allowed."""
        return self._stops.found or (self._one_call and bool(self.message.tool_calls))

    def push(self, token: int | None, *, final: bool, is_cut: bool = False) -> tuple[str, Message]:
        """The raw text and the message that a token settles.

        With `final`, nothing is held back. `is_cut` then says that the model had not finished.
        """
        text = "" if token is None else self._mark_of.get(token) or self._detokenizer.push(token)
        text = self._stops.push(text + (self._detokenizer.flush() if final else ""))
        text += self._stops.flush() if final else ""
        delta = self._parser.push(text, final=final or self._stops.found, is_cut=is_cut or self._stops.found)
        delta.tool_calls = delta.tool_calls[: 1 if self._one_call else None]
        text = delta.content if self._text_is_content else self._marks.dropped(text)
        self.text += text
        self.message.extend(delta)
        return text, delta
