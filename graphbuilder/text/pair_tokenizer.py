"""An encoder's tokenizer, which frames and cuts texts as sentence-transformers does."""

from collections.abc import Sequence
from os.path import commonprefix
from typing import Any

from graphbuilder.specs.models import Encoding
from graphbuilder.text import vocabularies
from graphbuilder.text.tokenizer import (
    MOST_CHARACTERS_A_TOKEN,
    PART_CHARACTERS,
    check_unicode,
    tokenizer_from,
)
from graphbuilder.text.tokenizer_files import (
    Document,
    Files,
    TokenizerSettings,
    framing,
    reading,
    tokenizer_document,
    unusable,
)
from graphbuilder.util.errors import InputError

# A long text is first cut to so many characters a token.
_CHARACTERS_A_TOKEN = 8
# transformers gives no token types from these classes, unless `model_input_names` asks for them.
_WITHOUT_TYPES = ("PreTrainedTokenizer", "TokenizersBackend", "DistilBert", "MPNet", "Roberta", "XLMRoberta")


class PairTokenizer:
    """An encoder's tokenizer: a text, or a pair of them, to ids and token types.

    The encoding's prompt goes before the first text, and the longer text is cut first to fit.
    """

    def __init__(self, files: Files, encoding: Encoding, max_length: int) -> None:
        settings, self._encoding = TokenizerSettings(files), encoding
        if (document := tokenizer_document(files, settings)) is None:
            raise unusable("its checkpoint had no tokenizer.json or vocab.txt")
        self._chat = None if encoding.template_options is None else tokenizer_from(files)
        usual = [] if settings.tokenizer_class.startswith(_WITHOUT_TYPES) else ["token_type_ids"]
        self._has_types = encoding.token_types > 1 and "token_type_ids" in (
            settings.config.get("model_input_names") or usual
        )
        self._length = min(encoding.text_length or max_length, max_length)
        self._keeps_end = settings.config.get("truncation_side") == "left"
        direction = "Left" if self._keeps_end else "Right"
        truncation = {
            "max_length": self._length,
            "strategy": "LongestFirst",
            "stride": 0,
            "direction": direction,
        }
        with reading("tokenizer.json"):
            if settings.config.keys() & {"add_bos_token", "add_eos_token"}:
                document = _with_stated_ends(document, settings)
            document = _lower_cased(document) if encoding.lower_case else document
            self._pipeline = vocabularies.compiled(document | {"truncation": truncation})

    def encode(self, first: str, *second: str) -> tuple[list[int], list[int]]:
        for text in (first, *second):
            check_unicode(text)
        if self._chat:
            ids = self._in_template(*map(self._enough_of, (first, *second)))
            return ids, [0] * len(ids)
        encoded = self._encode(*map(self._enough_of, (self._encoding.prompt + first, *second)))
        ids = list(encoded.ids)
        return ids, list(encoded.type_ids) if self._has_types else [0] * len(ids)

    def with_spans(self, text: str) -> tuple[list[int], dict[int, tuple[int, int]]]:
        """A whole text's ids, and by their places, where the text's own tokens start and end in it."""
        check_unicode(text)
        encoded = self._pipeline.encode_batch([self._enough_of(text)])[0]
        if encoded.overflowing:
            raise InputError(f"a text has more than the model's {self._length} tokens; cut it into parts")
        places = (place for place, is_added in enumerate(encoded.special_tokens_mask) if not is_added)
        return list(encoded.ids), {place: encoded.offsets[place] for place in places}

    def check_ids(self, ids: list[int]) -> None:
        """Refuses token ids that this tokenizer cannot have made."""
        frame, limit = list(self._encode("").ids), self._encoding.vocab_size
        half = len(frame) // 2
        is_framed = ids[: len(frame) - half] + ids[len(ids) - half :] == frame
        if not (ids and is_framed and all(0 <= token < limit for token in ids)):
            raise InputError(
                "the token ids are not this model's, with its special tokens, as /tokenize gives them. "
                "Send text instead: in LangChain's OpenAIEmbeddings, set check_embedding_ctx_length=False"
            )
        if len(ids) > self._length:
            raise InputError(f"{len(ids)} token ids are more than the model's {self._length}")

    def _in_template(self, *texts: str) -> list[int]:
        """A text as a user's turn, or a query and a document as theirs. A cut keeps the template's end."""

        def rendered(contents: Sequence[str]) -> list[int]:
            assert self._chat is not None and self._encoding.template_options is not None
            roles = ("query", "document") if len(contents) > 1 else ("user",)
            system = [("system", self._encoding.prompt)] if self._encoding.prompt else []
            turns = [*system, *zip(roles, contents, strict=True)]
            messages = [{"role": role, "content": content} for role, content in turns]
            return self._chat.encode_chat(
                messages, {"add_generation_prompt": False} | self._encoding.template_options
            )

        if len(ids := rendered(texts)) <= self._length:
            return ids
        end = len(commonprefix([rendered([filler] * len(texts))[::-1] for filler in "a1"]))  # noqa: RUF071
        return (
            ids[: self._length - end] + ids[len(ids) - end :] if end < self._length else ids[-self._length :]
        )

    def _encode(self, *texts: str) -> Any:
        # This is the one call that takes a pair both before and after tokenizers 1.0.
        return self._pipeline.encode_batch([texts if len(texts) > 1 else texts[0]])[0]

    def _enough_of(self, text: str) -> str:
        """A part of a long text that gives the same tokens: a tokenizer takes 160 bytes a character."""
        size, earlier = max(_CHARACTERS_A_TOKEN * self._length, PART_CHARACTERS // 4), None
        while size < len(text):
            if size > (most := max(MOST_CHARACTERS_A_TOKEN * self._length, 4 * PART_CHARACTERS)):
                raise InputError(f"a text has fewer than {self._length} tokens in {most:,} characters")
            ids = list(self._encode(part := text[-size:] if self._keeps_end else text[:size]).ids)
            if len(ids) == self._length and ids == earlier:
                return part
            size, earlier = 2 * size, ids
        return text


def _lower_cased(document: Document) -> Document:
    """The tokenizer, with lower case as its first step. Special tokens are matched before that."""
    steps = [{"type": "Lowercase"}, *filter(None, [document.get("normalizer")])]
    return document | {"normalizer": {"type": "Sequence", "normalizers": steps}}


def _with_stated_ends(document: Document, settings: TokenizerSettings) -> Document:
    """A decoder's tokenizer, with the BOS and EOS that only tokenizer_config.json may ask for."""
    config, pipeline = settings.config, vocabularies.compiled(document)
    frame = list(pipeline.encode("").ids)
    bos, eos = (
        (name, pipeline.token_to_id(name))
        for name in (settings.named.get(f"{end}_token", "") for end in ("bos", "eos"))
    )
    if "cls_token" in settings.named or not {*frame} <= {bos[1], eos[1]}:
        return document
    has_bos = frame[:1] == [bos[1]] and (bos != eos or len(frame) > 1 or not config.get("add_eos_token"))
    has_eos = frame[has_bos:] == [eos[1]]
    wants_bos = bos[1] is not None and config.get("add_bos_token", has_bos)
    wants_eos = eos[1] is not None and (has_eos or config.get("add_eos_token"))
    if len(frame) == bool(wants_bos) + bool(wants_eos):
        return document
    return document | {"post_processor": framing([bos] if wants_bos else [], [eos] if wants_eos else [])}
