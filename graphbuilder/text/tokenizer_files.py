"""Reads a checkpoint's tokenizer files into plain data."""

import base64
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from pydantic import BaseModel, TypeAdapter

from graphbuilder.core.source import T5_PIECES, TOOL_TEMPLATE, XLM_ROBERTA_PIECES
from graphbuilder.util.errors import PROGRAMMING_ERRORS, InputError

Files = Mapping[str, bytes]
Document = dict[str, Any]
_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_END_OF_TEXT = "<|endoftext|>"
_BERT_MARKS = ("pad", "unk", "cls", "sep", "mask")
_ROBERTA_MARKS = ("<s>", "<pad>", "</s>", "<unk>", "<mask>")
# For a stage of tokenizer.json and its type: tokenizer_config.json's keys, and the stage's names for them.
_OPTIONS = {
    ("normalizer", "BertNormalizer"): {
        "do_lower_case": "lowercase",
        "strip_accents": "strip_accents",
        "tokenize_chinese_chars": "handle_chinese_chars",
    },
    ("pre_tokenizer", "ByteLevel"): {"add_prefix_space": "add_prefix_space"},
}


class AddedToken(BaseModel):
    """A token that is matched whole, before the text is cut into pieces."""

    content: str
    special: bool = False
    lstrip: bool = False
    rstrip: bool = False
    single_word: bool = False
    normalized: bool = False


class _NamedTemplate(BaseModel):
    name: str
    template: str


class _Config(BaseModel):
    """The keys of tokenizer_config.json whose structure matters."""

    added_tokens_decoder: dict[int, AddedToken] = {}
    extra_special_tokens: list[str | AddedToken] | dict[str, str | AddedToken] | None = None
    additional_special_tokens: list[str | AddedToken] | None = None
    chat_template: str | list[_NamedTemplate] | dict[str, str] | None = None


class _ListedToken(AddedToken):
    id: int


class _Pipeline(BaseModel):
    """The keys of tokenizer.json whose structure matters."""

    model: dict[str, Any]
    added_tokens: list[_ListedToken] = []


class TokenizerSettings:
    """What the small files beside the vocabulary say, ranked as transformers ranks them."""

    def __init__(self, files: Files) -> None:
        config, older = _json(files, "tokenizer_config.json"), _json(files, "special_tokens_map.json")
        ends = [each.get("eos_token") for each in (config, older)]
        # Where the two files disagree, either ends a turn.
        self.eos_tokens = [str(end.get("content") if isinstance(end, dict) else end) for end in ends if end]
        self.config = config = older | config if "added_tokens_decoder" in config else config | older
        self.tokenizer_class = str(config.get("tokenizer_class"))
        with reading("the tokenizer's settings"):
            checked = _Config.model_validate(config | _json(files, "chat_template.json"))
            listed = TypeAdapter(dict[str, int]).validate_python(_json(files, "added_tokens.json"))
            # bos_token, eos_token and the like, by those names.
            self.named = {
                key: token if isinstance(token, str) else AddedToken.model_validate(token).content
                for key, token in config.items()
                if key.endswith("_token") and isinstance(token, str | dict)
            }
            template = (
                _text(files["chat_template.jinja"])
                if "chat_template.jinja" in files
                else checked.chat_template
            )
        extra = checked.extra_special_tokens or checked.additional_special_tokens or []
        extra = list(extra.values()) if isinstance(extra, dict) else extra
        self.special = {*self.named.values(), *(t if isinstance(t, str) else t.content for t in extra)}
        self.added = {index: AddedToken(content=text) for text, index in listed.items()}
        self.added |= checked.added_tokens_decoder
        for token in self.added.values():
            token.special |= token.content in self.special
        if isinstance(template, list):
            template = {entry.name: entry.template for entry in template}
        self.tool_template = template.get("tool_use") if isinstance(template, dict) else None
        if TOOL_TEMPLATE in files:
            with reading(TOOL_TEMPLATE):
                self.tool_template = _text(files[TOOL_TEMPLATE])
        self.template = template.get("default") if isinstance(template, dict) else template


def tokenizer_document(files: Files, settings: TokenizerSettings) -> Document | None:
    """A tokenizer.json with the settings applied. None if the files hold another kind of tokenizer, or none.

    It is edited as data because the tokenizers library's own editing calls changed in its version 1.0.
    """
    if "tokenizer.json" in files:
        document = _with_stated_options(_json(files, "tokenizer.json"), settings)
    elif "tokenizer.model" not in files and {"vocab.json", "merges.txt"} <= files.keys():
        with reading("vocab.json with merges.txt"):
            document = _byte_level_bpe(files, settings)
    elif "vocab.txt" in files:
        with reading("vocab.txt"):
            document = _word_piece(files, settings)
    elif name := next((name for name in (T5_PIECES, XLM_ROBERTA_PIECES) if name in files), None):
        with reading(f"{name} as a SentencePiece model"):
            document = _unigram(files[name], settings, is_t5=name == T5_PIECES)
    else:
        return None
    with reading("tokenizer.json"):
        pipeline = _Pipeline.model_validate(document)
    tokens = {token.id: token for token in pipeline.added_tokens}
    vocabulary = pipeline.model.get("vocab", {})
    if isinstance(vocabulary, list):
        vocabulary = {piece: index for index, (piece, _) in enumerate(vocabulary)}
    known = {vocabulary[text]: AddedToken(content=text) for text in settings.special if text in vocabulary}
    document = _with_renamed_tokens(document, tokens, settings)
    for index, token in (known | settings.added).items():
        tokens.setdefault(index, _ListedToken(id=index, **dict(token)))
    for token in tokens.values():
        token.special |= token.content in settings.special
    added = [tokens[index].model_dump() for index in sorted(tokens)]
    return document | {"added_tokens": added, "truncation": None, "padding": None}


def respelled(document: Document, spellings: Mapping[str, str]) -> Document:
    """A tokenizer that encodes as this one does, but in which some tokens have other spellings."""

    def spelled(text: str) -> str:
        return spellings.get(text, text)

    model = dict(document["model"])
    if isinstance(pieces := model["vocab"], dict):
        model["vocab"] = {spelled(piece): token for piece, token in pieces.items()}
    else:
        model["vocab"] = [(spelled(piece), score) for piece, score in pieces]
    if model.get("unk_token"):
        model["unk_token"] = spelled(model["unk_token"])
    if "merges" in model:
        pairs = (pair.split(" ") if isinstance(pair, str) else pair for pair in model["merges"])
        model["merges"] = [pair for pair in pairs if spellings.keys().isdisjoint([*pair, "".join(pair)])]
    added = [token | {"content": spelled(token["content"])} for token in document["added_tokens"]]
    return document | {"model": model, "added_tokens": added, "post_processor": None}


def framing(before: Sequence[tuple[str, int]], after: Sequence[tuple[str, int]]) -> Document:
    """A post-processor that puts these tokens, each a spelling and an id, around every text."""

    def framed(text: str, kind: int) -> list[Document]:
        first, last = (
            [{"SpecialToken": {"id": name, "type_id": kind}} for name, _ in end] for end in (before, after)
        )
        return [*first, {"Sequence": {"id": text, "type_id": kind}}, *last]

    return {
        "type": "TemplateProcessing",
        "single": framed("A", 0),
        "pair": framed("A", 0) + framed("B", 1),
        "special_tokens": {
            name: {"id": name, "ids": [token], "tokens": [name]} for name, token in (*before, *after)
        },
    }


def _with_stated_options(document: Document, settings: TokenizerSettings) -> Document:
    """transformers' own tokenizer classes let their config overrule these options of tokenizer.json."""
    if settings.tokenizer_class in ("PreTrainedTokenizerFast", "TokenizersBackend"):
        return document
    for (stage, kind), options in _OPTIONS.items():
        if isinstance(step := document.get(stage), dict) and step.get("type") == kind:
            step |= {
                name: settings.config[key]
                for key, name in options.items()
                if isinstance(settings.config.get(key), bool)
            }
    return document


def _with_renamed_tokens(
    document: Document, tokens: dict[int, _ListedToken], settings: TokenizerSettings
) -> Document:
    """Fine-tunes rename a spare token in only one of the two files.

    The name that is put to use is the one meant.
    """

    def is_used(name: str) -> bool:
        return name in settings.named.values() or name in (settings.template or "")

    for index, stated in settings.added.items():
        if (
            index not in tokens
            or (old := tokens[index].content) == stated.content
            or not is_used(stated.content)
        ):
            continue
        if is_used(old) or any(token.content == stated.content for token in tokens.values()):
            raise unusable(
                f"token {index} is {old!r:.40} in tokenizer.json and {stated.content!r:.40} in its config"
            )
        tokens[index] = _ListedToken(id=index, **dict(stated))
        if isinstance(pieces := document["model"].get("vocab"), dict) and old in pieces:
            pieces[stated.content] = pieces.pop(old)
    return document


def _byte_level_bpe(files: Files, settings: TokenizerSettings) -> Document:
    """A tokenizer.json for the vocab.json and merges.txt of GPT-2, RoBERTa or Qwen2."""
    vocabulary = _json(files, "vocab.json")
    merges = re.findall(r"^(?!#version)([^ \n]+) ([^ \n]+)$", _text(files["merges.txt"]), re.MULTILINE)
    spaced = bool(settings.config.get("add_prefix_space"))
    byte_level = {"type": "ByteLevel", "add_prefix_space": spaced, "trim_offsets": True, "use_regex": True}
    document: Document = {
        "version": "1.0",
        "model": {"type": "BPE", "vocab": vocabulary, "merges": merges},
        "normalizer": None,
        "pre_tokenizer": byte_level,
        "post_processor": None,
        "decoder": byte_level,
    }
    if settings.tokenizer_class.startswith("Qwen2"):
        words = {"type": "Split", "pattern": {"Regex": _QWEN_WORDS}, "behavior": "Isolated", "invert": False}
        document["normalizer"] = {"type": "NFC"}
        document["pre_tokenizer"] = {
            "type": "Sequence",
            "pretokenizers": [words, byte_level | {"use_regex": False}],
        }
    if _END_OF_TEXT in vocabulary:
        document["added_tokens"] = [
            {"id": vocabulary[_END_OF_TEXT], "content": _END_OF_TEXT, "special": True}
        ]
    # roberta-base itself names no tokenizer class.
    if settings.tokenizer_class.startswith(("Roberta", "None")) and vocabulary.keys() >= {*_ROBERTA_MARKS}:
        document["added_tokens"] = [
            {"id": vocabulary[mark], "content": mark, "special": True} for mark in _ROBERTA_MARKS
        ]
        document["post_processor"] = _roberta_framing(vocabulary["<s>"], vocabulary["</s>"], spaced)
    elif settings.config.get("add_bos_token"):
        bos = settings.named.get("bos_token", _END_OF_TEXT)
        ids = vocabulary | {token.content: index for index, token in settings.added.items()}
        document["post_processor"] = framing([(bos, ids[bos])], [])
    return document


def _roberta_framing(first: int, last: int, spaced: bool) -> Document:
    ends = {"cls": ["<s>", first], "sep": ["</s>", last]}
    return {"type": "RobertaProcessing", "trim_offsets": True, "add_prefix_space": spaced, **ends}


def _unigram(content: bytes, settings: TokenizerSettings, *, is_t5: bool) -> Document:
    """A tokenizer.json for the SentencePiece model of T5 or of XLM-RoBERTa, whose code adds tokens to it."""
    model = import_module("sentencepiece.sentencepiece_model_pb2").ModelProto.FromString(content)
    own = [(each.piece, each.score) for each in model.pieces]
    if is_t5:
        extra = [f"<extra_id_{index}>" for index in reversed(range(settings.config.get("extra_ids", 100)))]
        marks, pieces = ["<pad>", "</s>", "<unk>", *extra], own + [(mark, 0.0) for mark in extra]
    else:
        marks = list(_ROBERTA_MARKS)
        pieces = [*((mark, 0.0) for mark in marks[:-1]), *own[3:], (marks[-1], 0.0)]
    ids = {piece: index for index, (piece, _) in enumerate(pieces)}
    spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}
    rules = base64.b64encode(model.normalizer_spec.precompiled_charsmap).decode()
    return {
        "version": "1.0",
        "added_tokens": [{"id": ids[mark], "content": mark, "special": True} for mark in marks],
        "model": {"type": "Unigram", "vocab": pieces, "unk_id": ids["<unk>"]},
        "normalizer": {"type": "Precompiled", "precompiled_charsmap": rules} if rules else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, spaces]},
        "post_processor": framing([], [("</s>", ids["</s>"])]) if is_t5 else _roberta_framing(0, 2, False),
        "decoder": spaces,
    }


def _word_piece(files: Files, settings: TokenizerSettings) -> Document:
    """Builds a WordPiece tokenizer from vocab.txt."""
    vocabulary = {
        piece: i for i, piece in enumerate(_text(files["vocab.txt"]).removesuffix("\n").split("\n"))
    }
    marks = {name: settings.named.get(f"{name}_token", f"[{name.upper()}]") for name in _BERT_MARKS}
    if missing := {marks[name] for name in ("unk", "cls", "sep")} - vocabulary.keys():
        raise ValueError(f"it lacks {min(missing)}")
    config, pieces = settings.config, {"continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": vocabulary[m], "content": m, "special": True} for m in marks.values() if m in vocabulary
        ],
        "model": {"type": "WordPiece", "vocab": vocabulary, "unk_token": marks["unk"], **pieces},
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": config.get("tokenize_chinese_chars", True),
            "strip_accents": config.get("strip_accents"),
            "lowercase": config.get("do_lower_case", True),
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {
            "type": "BertProcessing",
            **{k: [marks[k], vocabulary[marks[k]]] for k in ("sep", "cls")},
        },
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
    }


def _text(content: bytes) -> str:
    return content.decode("utf-8-sig").replace("\r\n", "\n")


def _json(files: Files, name: str) -> Document:
    with reading(name):
        document = json.loads(_text(files[name])) if name in files else {}
        if not isinstance(document, dict):
            raise ValueError("it must hold an object of keys")
        return document


@contextmanager
def reading(what: str) -> Iterator[None]:
    """Blames the files for what goes wrong inside, unless it is plainly a fault of the code."""
    try:
        yield
    except (InputError, *PROGRAMMING_ERRORS):
        raise
    except Exception as error:  # the tokenizers library raises nothing narrower
        raise unusable(f"cannot read {what} ({' '.join(str(error).split()):.200})") from None


def unusable(reason: str) -> InputError:
    return InputError(f"this build has no usable tokenizer: {reason}. Token ids still work as its input")
