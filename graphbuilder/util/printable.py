"""Keeps text from a checkpoint, a model or a file name from acting on the terminal."""


def printable(text: str) -> str:
    """Control codes become escapes such as \\x1b. Line ends and tabs stay."""
    return "".join(c if c in "\n\t" or not _acts_on_terminals(c) else repr(c)[1:-1] for c in text)


def _acts_on_terminals(character: str) -> bool:
    # C0 and C1 controls, the codes that reverse the direction of text, and bytes that were not UTF-8.
    return character < " " or any(
        low <= character <= high for low, high in ("\x7f\x9f", "\u202a\u202e", "\u2066\u2069", "\ud800\udfff")
    )
