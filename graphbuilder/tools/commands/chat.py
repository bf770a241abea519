"""`graphbuilder chat`: a conversation in the terminal."""

import sys
from contextlib import suppress

from graphbuilder.runtime.chat import Chat
from graphbuilder.tools.output.terminal import print_generated
from graphbuilder.util.errors import InputError
from graphbuilder.util.printable import printable


def chat_loop(chat: Chat) -> None:
    """Answers each line as a turn, until the input ends. From a pipe, only the answers are printed."""
    at_terminal = sys.stdin.isatty()
    if at_terminal:
        with suppress(ImportError):
            import readline  # noqa: F401 - it gives input() its line editing
        print("/reset starts again, Ctrl-C drops an answer, and Ctrl-D ends.", file=sys.stderr)
    while True:
        try:
            line = input("> " if at_terminal else "").strip()
        except EOFError:
            return
        if line == "/reset":
            chat.messages.clear()
        elif line:
            _answer(chat, line, keeps_going=at_terminal)


def _answer(chat: Chat, line: str, *, keeps_going: bool) -> None:
    try:
        for piece in chat.stream(line):
            print_generated(piece)
        print(flush=True)
    except (InputError, KeyboardInterrupt) as error:
        if not keeps_going:
            raise
        print(f"\n{printable(str(error)) or 'That turn was dropped.'}", file=sys.stderr)
    else:
        if chat.last and chat.last.finish_reason == "length":
            print("note: the answer was cut short; see --max-new-tokens", file=sys.stderr)
