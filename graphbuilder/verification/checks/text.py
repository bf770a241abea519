"""The side files that turn text into tokens, against the source's."""

from collections.abc import Callable

from graphbuilder.core.signature import Task
from graphbuilder.text.tokenizer import Tokenizer, tokenizer_from
from graphbuilder.util.errors import InputError
from graphbuilder.util.sample import sample_text
from graphbuilder.verification.checks.definition import Finding, check
from graphbuilder.verification.context import VerifyContext
from graphbuilder.verification.instruments.samples import ODD_TEXT
from graphbuilder.verification.under_test.base import CannotRunError

_TURNS = [("system", "Be brief."), ("user", "Hello"), ("assistant", "Hi there."), ("user", "And then?")]
_CONVERSATIONS = [
    [{"role": role, "content": text} for role, text in turns] for turns in (_TURNS[1:2], _TURNS[1:], _TURNS)
]


def _has_tokenizer(context: VerifyContext) -> bool:
    """True if there is a tokenizer to compare. A lone graph need not have one, but our builds must."""
    return bool(context.source_info.text_files) and (
        not context.traits.has_resaved_text_files or bool(context.model.text_files())
    )


@check("tokenizer", applies=_has_tokenizer)
def tokenizer(context: VerifyContext) -> Finding:
    return context.on_first_process(lambda: _compare_tokenizers(context))


def _compare_tokenizers(context: VerifyContext) -> Finding:
    if context.model.text_files() == context.source_info.text_files:
        return Finding(0, 0, "its files and chat template are the source's, byte for byte")
    try:
        theirs = tokenizer_from(context.source_info.text_files)
    except InputError:
        raise CannotRunError("the source's tokenizer cannot be read") from None
    try:
        ours = tokenizer_from(context.model.text_files())
    except InputError as error:
        return Finding(1, 0, str(error))
    ids = range(context.signature.input_vocabulary)
    # All the vocabulary's words as one text take in every merge.
    words = " ".join(word for token in ids if (word := theirs.decode([token]).strip()).isalpha())
    # Other tools save the tokenizer through transformers, which has its own rules for spaces and digits.
    texts = [sample_text(), f"a {words}"] + ([] if context.traits.has_resaved_text_files else [ODD_TEXT])
    trials: dict[str, Callable[[Tokenizer], object]] = {
        "encodes text to other ids than": lambda each: [
            each.encode_prompt(text, chat=False) for text in texts
        ],
        "decodes ids to other text than": lambda each: [each.decode([token]) for token in ids],
        "has another chat template than": lambda each: [_attempt(each, turns) for turns in _CONVERSATIONS],
    }
    if differences := [what for what, trial in trials.items() if trial(ours) != trial(theirs)]:
        return Finding(len(differences), 0, f"it {differences[0]} the source's")
    alike = ours.encode_prompt(ODD_TEXT, chat=False) == theirs.encode_prompt(ODD_TEXT, chat=False)
    caveat = "" if alike else ", but for odd runs of spaces, digits or accents"
    return Finding(0, 0, f"it encodes, decodes and formats conversations as the source's does{caveat}")


def _attempt(tokenizer: Tokenizer, conversation: list[dict[str, str]]) -> list[int] | None:
    """The conversation's tokens, or None if the template refuses it, as some do a system turn."""
    try:
        return tokenizer.encode_chat(conversation)
    except InputError:
        return None


@check(
    "stop tokens",
    applies=lambda context: (
        context.source_info.has_weights
        and context.signature.task == Task.GENERATE
        and context.model.stop_tokens()
    ),
)
def stop_tokens(context: VerifyContext) -> Finding:
    expected = set(context.source_info.stop_tokens)
    for file, stated in context.model.stop_tokens().items():
        # Other tools read only one of the source's configs, and make up a token if that names none.
        lenient = context.traits.has_resaved_text_files and (
            not expected or (stated and set(stated) <= expected)
        )
        lenient = lenient or (context.traits.has_only_configs_stops and set(stated) <= expected)
        if set(stated) != expected and not lenient:
            return Finding(1, 0, f"{file} stops at {list(stated)}, and the source at {sorted(expected)}")
    return Finding(0, 0, "they are the source's")
