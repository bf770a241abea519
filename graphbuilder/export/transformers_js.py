"""The layout and the side files with which transformers.js opens a build."""

import json

from graphbuilder.core.errors import OptionError
from graphbuilder.core.options import Options
from graphbuilder.core.signature import Signature
from graphbuilder.export.genai import cache_layout
from graphbuilder.folder.manifest import RankEntry
from graphbuilder.models import Definition
from graphbuilder.runtime.text.tokenizer_files import TokenizerSettings, tokenizer_document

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
    """Of the graph, and of its weights."""
    graph = f"onnx/model{_DTYPES[options.dtype, options.quantize][1]}.onnx"
    return graph, f"{graph}_data"


def side_files(
    model: Definition, signature: Signature, options: Options, rank: RankEntry
) -> dict[str, bytes]:
    stops, text_files = (
        {"eos_token_id": list(model.stop_tokens)} if model.stop_tokens else {},
        model.text_files,
    )
    # The config only tells it how to drive the graph, and every decoder's graph is driven as Llama's is.
    kind = {"model_type": model.name} if signature.encoding else {"model_type": "llama", **cache_layout(rank)}
    config = {
        **kind,
        "vocab_size": signature.input_vocabulary,
        "max_position_embeddings": signature.max_length,
        **stops,
        "transformers.js_config": {
            "dtype": _DTYPES[options.dtype, options.quantize][0],
            "use_external_data_format": True,
        },
    }
    penalties = model.penalties.model_dump(exclude_defaults=True)
    documents = {"config.json": config, "generation_config.json": stops | penalties}
    if text_files:
        settings = TokenizerSettings(text_files)
        if (tokenizer := tokenizer_document(text_files, settings)) is None:
            raise OptionError(
                "transformers.js needs a tokenizer.json, and this checkpoint has none; "
                "transformers' AutoTokenizer writes one with save_pretrained"
            )
        # It reads only these two files. It also pads a batch of prompts, so it needs a token to pad with.
        padding = {"pad_token": settings.named["eos_token"]} if "eos_token" in settings.named else {}
        tokenizer_config = {
            **settings.config,
            **padding,
            **settings.named,
            "chat_template": settings.template,
        }
        documents |= {"tokenizer.json": tokenizer, "tokenizer_config.json": tokenizer_config}
    return {name: json.dumps(document, ensure_ascii=False).encode() for name, document in documents.items()}
