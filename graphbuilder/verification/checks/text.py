"""The side files that turn text into tokens, against the source's."""

from collections.abc import Callable

from graphbuilder.core.errors import InputError
from graphbuilder.core.sample import sample_text
from graphbuilder.runtime.text.tokenizer import Tokenizer, tokenizer_from
from graphbuilder.verification.checks.unit import Finding, check
from graphbuilder.verification.examination import Examination
from graphbuilder.verification.subject import CannotRunError

_ODD_TEXT = " Café  naïve\n\n\t12345 IT'S 重力 🌍 <b> "
_TURNS = [("system", "Be brief."), ("user", "Hello"), ("assistant", "Hi there."), ("user", "And then?")]
_CONVERSATIONS = [
    [{"role": role, "content": text} for role, text in turns] for turns in (_TURNS[1:2], _TURNS[1:], _TURNS)
]


def _has_tokenizer(exam: Examination) -> bool:
    """A lone graph need not have one, but our builds must."""
    return bool(exam.facts.text_files) and (not exam.traits.is_foreign or bool(exam.subject.text_files()))


@check("tokenizer", applies=_has_tokenizer)
def tokenizer(exam: Examination) -> Finding:
    return exam.on_first_process(lambda: _compare_tokenizers(exam))


def _compare_tokenizers(exam: Examination) -> Finding:
    if exam.subject.text_files() == exam.facts.text_files:
        return Finding(0, 0, "its files and chat template are the source's, byte for byte")
    try:
        theirs = tokenizer_from(exam.facts.text_files)
    except InputError:
        raise CannotRunError("the source's tokenizer cannot be read") from None
    try:
        ours = tokenizer_from(exam.subject.text_files())
    except InputError as error:
        return Finding(1, 0, str(error))
    ids = range(exam.signature.input_vocabulary or 0)
    # All the vocabulary's words as one text take in every merge.
    words = " ".join(word for token in ids if (word := theirs.decode([token]).strip()).isalpha())
    # Other tools save the tokenizer through transformers, which has its own rules for spaces and digits.
    texts = [sample_text(), f"a {words}"] + ([] if exam.traits.is_foreign else [_ODD_TEXT])
    trials: dict[str, Callable[[Tokenizer], object]] = {
        "encodes text to other ids than": lambda each: [
            each.encode_prompt(text, chat=False) for text in texts
        ],
        "decodes ids to other text than": lambda each: [each.decode([token]) for token in ids],
        "has another chat template than": lambda each: [_attempt(each, turns) for turns in _CONVERSATIONS],
    }
    if differences := [what for what, trial in trials.items() if trial(ours) != trial(theirs)]:
        return Finding(len(differences), 0, f"it {differences[0]} the source's")
    alike = ours.encode_prompt(_ODD_TEXT, chat=False) == theirs.encode_prompt(_ODD_TEXT, chat=False)
    caveat = "" if alike else ", but for odd runs of spaces, digits or accents"
    return Finding(0, 0, f"it encodes, decodes and formats conversations as the source's does{caveat}")


def _attempt(tokenizer: Tokenizer, conversation: list[dict[str, str]]) -> list[int] | None:
    """Some templates refuse a system turn."""
    try:
        return tokenizer.encode_chat(conversation)
    except InputError:
        return None


@check(
    "stop tokens",
    applies=lambda exam: exam.facts.has_weights and exam.signature.vocab_size and exam.subject.stop_tokens(),
)
def stop_tokens(exam: Examination) -> Finding:
    expected = set(exam.facts.stop_tokens)
    for file, stated in exam.subject.stop_tokens().items():
        # Other tools read only one of the source's configs, and make up a token if that names none.
        lenient = exam.traits.is_foreign and (not expected or (stated and set(stated) <= expected))
        lenient = lenient or (exam.traits.has_only_configs_stops and set(stated) <= expected)
        if set(stated) != expected and not lenient:
            return Finding(1, 0, f"{file} stops at {list(stated)}, and the source at {sorted(expected)}")
    return Finding(0, 0, "they are the source's")
