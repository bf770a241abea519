"""The layout and the side files with which transformers.js opens a build."""

import json

from graphbuilder.core.errors import OptionError
from graphbuilder.core.options import Options
from graphbuilder.core.signature import Signature, Task
from graphbuilder.export.genai import cache_layout
from graphbuilder.folder.manifest import RankEntry
from graphbuilder.models import Definition
from graphbuilder.runtime.text.tokenizer_files import Document, TokenizerSettings, tokenizer_document

# Its name for each precision, and the suffix that it then expects on the graph's file.
_DTYPES = {
    ("fp32", None): ("fp32", ""),
    ("fp16", None): ("fp16", "_fp16"),
    ("fp32", "int8"): ("q8", "_quantized"),
    ("fp16", "int8"): ("q8", "_quantized"),
    ("fp32", "int4"): ("q4", "_q4"),
    ("fp16", "int4"): ("q4f16", "_q4f16"),
}


def file_names(options: Options) -> tuple[str, str]:
    """The names of the graph's file and of its weights' file."""
    graph = f"onnx/model{_DTYPES[options.dtype, options.quantize][1]}.onnx"
    return graph, f"{graph}_data"


def side_files(
    model: Definition, signature: Signature, options: Options, rank: RankEntry
) -> dict[str, bytes]:
    """The configs and the tokenizer, by file name."""
    stops = {"eos_token_id": list(model.stop_tokens)} if model.stop_tokens else {}
    tokens = {key: value for key, value in model.runtime_config.items() if key.endswith("_token_id")} | stops
    kind = {"model_type": model.name} if signature.task == Task.EMBED else _decoder_type(rank)
    config = {
        **kind,
        "vocab_size": signature.input_vocabulary,
        "max_position_embeddings": signature.max_length,
        **model.runtime_config,
        **stops,
        "transformers.js_config": {
            "dtype": _DTYPES[options.dtype, options.quantize][0],
            "use_external_data_format": True,
        },
    }
    penalties = model.penalties.model_dump(exclude_defaults=True)
    documents = {
        "config.json": config,
        "generation_config.json": tokens | penalties,
        **tokenizer_files(model),
    }
    return {name: json.dumps(document, ensure_ascii=False).encode() for name, document in documents.items()}


def _decoder_type(rank: RankEntry) -> Document:
    """The config only tells it how to drive the graph: as Llama's, or with any states, as Qwen3-Next's."""
    layout, with_states = (
        cache_layout(rank, "transformers.js"),
        {cache.index for cache in rank.caches if cache.slots},
    )
    if not with_states:
        return {"model_type": "llama", **layout}
    layers = range(layout["num_hidden_layers"])
    types = ["linear_attention" if index in with_states else "full_attention" for index in layers]
    return {"model_type": "qwen3_next", **layout, "layer_types": types}


def tokenizer_files(model: Definition) -> dict[str, Document]:
    """The model's tokenizer as the only two files that transformers.js reads."""
    if not model.text_files:
        return {}
    settings = TokenizerSettings(model.text_files)
    if (tokenizer := tokenizer_document(model.text_files, settings)) is None:
        raise OptionError(
            "transformers.js needs a tokenizer.json, and this checkpoint has none; "
            "transformers' AutoTokenizer writes one with save_pretrained"
        )
    # It pads a batch of prompts, so it needs a token to pad with.
    padding = {"pad_token": settings.named["eos_token"]} if "eos_token" in settings.named else {}
    templates = {"default": settings.template, "tool_use": settings.tool_template}
    named = [{"name": name, "template": template} for name, template in templates.items() if template]
    template = named if settings.tool_template else settings.template
    config = {**settings.config, **padding, **settings.named, "chat_template": template}
    return {"tokenizer.json": tokenizer, "tokenizer_config.json": config}
