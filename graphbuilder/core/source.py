"""What a build is made from."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from graphbuilder.core.records import Record
from graphbuilder.core.specs import AttentionSpec, BlockSpec, DecoderSpec
from graphbuilder.core.weights import Weights

# The files of a tokenizer and its chat template, which a build keeps.
TEXT_FILES = (
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
)


class Origin(Record):
    """Where a source came from, in enough detail to open it again.

    `location` is a Hugging Face id, an absolute path, a preset's name or a function's name. An attention
    layer has either `weights` (with `prefix`) or the `seed` of its random ones. `revision` is the commit
    of whichever of `location` and `weights` is on the hub.
    """

    kind: Literal["hub", "folder", "spec", "preset", "python"]
    location: str
    revision: str | None = None
    weights: str | None = None
    prefix: str | None = None
    seed: int | None = None


@dataclass(frozen=True)
class Source:
    """A model's description and its weights under neutral names.

    An attention layer's are `{q,k,v,o}_proj.{weight,bias}` and `{q,k}_norm.weight`; `DecoderSpec` lists a
    decoder's. `text_files` are the tokenizer's and chat template's files, by the name to store them under.
    """

    spec: DecoderSpec | AttentionSpec | BlockSpec
    weights: Weights
    origin: Origin
    text_files: Mapping[str, Path] = field(default_factory=dict)
    stop_tokens: tuple[int, ...] = ()
