"""Defines the language model of a GGUF file."""

from collections import Counter
from dataclasses import replace

from gguf.constants import GGMLQuantizationType as Kind

from graphbuilder.checkpoint.documents import within
from graphbuilder.checkpoint.gguf.architectures import config_of
from graphbuilder.checkpoint.gguf.files import GGUF
from graphbuilder.checkpoint.gguf.layouts import tensors_for
from graphbuilder.checkpoint.gguf.sources import open_gguf
from graphbuilder.checkpoint.gguf.tensors import FLOATS
from graphbuilder.checkpoint.gguf.vocabulary import Vocabulary
from graphbuilder.checkpoint.layouts import Renamer
from graphbuilder.checkpoint.opening import Location
from graphbuilder.core.dtypes import BFLOAT16, FLOAT16
from graphbuilder.layers.decoder import MakeAttention
from graphbuilder.models.assembly import define_decoder
from graphbuilder.models.definition import Definition, TaskSettings
from graphbuilder.models.families import FAMILIES
from graphbuilder.models.text import with_text
from graphbuilder.util.errors import OptionError


def define_gguf(
    source: Location, max_length: int | None, attention: MakeAttention, ends: TaskSettings, *, downloads: bool
) -> Definition:
    if ends.task == "embed":
        raise OptionError(
            "a GGUF file is built only to generate; to embed, build from the original checkpoint"
        )
    (file, source), notes = open_gguf(source, downloads=downloads), list[str]()
    with within(source.path):
        config, vocabulary = config_of(file, notes), Vocabulary(file.metadata)
        family = FAMILIES[config.values["model_type"]]
        spec = family.describe(config, Renamer({}))
        spec = spec if max_length is None else spec.with_max_length(max_length)
        weights = {name: tensor.weight() for name, tensor in tensors_for(spec, file, notes).items()}
        tokens = {"bos_token_id": vocabulary.token("bos"), "pad_token_id": vocabulary.token("padding")}
        kinds = {tensor.kind for tensor in file.tensors.values()}
        model = replace(
            define_decoder(spec, weights, source.origin(), attention, ends),
            text_files=vocabulary.files(),
            stop_tokens=vocabulary.stop_tokens(),
            runtime_config={key: token for key, token in tokens.items() if token is not None},
            may_overflow_fp16=getattr(family, "MAY_OVERFLOW_FP16", False),
            saved_as=BFLOAT16 if Kind.BF16 in kinds else FLOAT16 if Kind.F16 in kinds else None,
            is_quantized=not kinds <= {*FLOATS},
            notes=(*notes, *_rounded_again(file)),
        )
    return with_text(model, [])


def _rounded_again(file: GGUF) -> list[str]:
    """A note on the types whose codes no format of ours holds, if there are any."""
    counts = Counter(x.kind.name for x in file.tensors.values() if x.kind not in FLOATS and not x.storage)
    listed = ", ".join(f"{count} in {name}" for name, count in counts.items())
    return [
        f"no format of ours holds the codes of some matrices ({listed}), so they are rounded again"
    ] * bool(counts)
