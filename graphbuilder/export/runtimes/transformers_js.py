"""The layout and the side files with which transformers.js opens a build."""

import json

from graphbuilder.core.options import Options
from graphbuilder.core.signature import Signature, Task
from graphbuilder.export.runtimes.genai import cache_layout
from graphbuilder.folder.manifest import GraphEntry, RankEntry
from graphbuilder.models import Definition
from graphbuilder.specs.models import FFT_SAMPLES, FRAME_SAMPLES, SAMPLE_RATE, Speech
from graphbuilder.text.tokenizer_files import Document, TokenizerSettings, tokenizer_document
from graphbuilder.util.errors import OptionError

# Its name for each precision, and the suffix that it then expects on the graph's file.
_DTYPES = {
    ("fp32", None): ("fp32", ""),
    ("fp16", None): ("fp16", "_fp16"),
    ("fp32", "int8"): ("q8", "_quantized"),
    ("fp16", "int8"): ("q8", "_quantized"),
    ("fp32", "int4"): ("q4", "_q4"),
    ("fp16", "int4"): ("q4f16", "_q4f16"),
}


def file_names(options: Options, stem: str = "model") -> tuple[str, str]:
    """The names of the graph's file and of its weights' file."""
    graph = f"onnx/{stem}{_DTYPES[options.dtype, options.quantize][1]}.onnx"
    return graph, f"{graph}_data"


def side_files(model: Definition, options: Options, graph: GraphEntry) -> dict[str, bytes]:
    """The configs and the tokenizer, by file name."""
    signature, rank = graph.signature, graph.ranks[0]
    stops = {"eos_token_id": list(model.stop_tokens)} if model.stop_tokens else {}
    tokens = {key: value for key, value in model.runtime_config.items() if key.endswith("_token_id")} | stops
    if images := signature.images:
        kind = {
            "model_type": "idefics3" if images.style == "tiles" else "llava",
            "text_config": _decoder_type(rank),
            "image_token_id": images.token,
        }
    elif model.wires:
        kind, tokens = _encoder_decoder_type(model, rank), tokens | _steering(signature)
    else:
        # It knows a decoder without its head by its `model_type` too, and would give it a cache.
        kind = (
            {"model_type": "bert" if "decoder" in model.specs else model.name}
            if signature.task == Task.EMBED
            else _decoder_type(rank)
        )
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
        **model.processor_files,
        **({"preprocessor_config.json": _preprocessor(signature.speech)} if signature.speech else {}),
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


def _encoder_decoder_type(model: Definition, rank: RankEntry) -> Document:
    """The sizes by which it names the caches. Whisper and T5 each have their own keys."""
    layout = cache_layout(rank, "transformers.js")
    layers, heads = layout["num_hidden_layers"], layout["num_attention_heads"]
    if model.signature.speech:
        sizes = {"decoder_layers": layers, "decoder_attention_heads": heads, "encoder_attention_heads": heads}
        sizes["max_source_positions"] = model.signature.speech.frames // 2
    else:
        sizes = {"num_decoder_layers": layers, "num_heads": heads, "d_kv": layout["head_size"]}
    return {
        "model_type": model.name,
        "is_encoder_decoder": True,
        "d_model": model.signature.context_size,
        **sizes,
    }


def _steering(signature: Signature) -> Document:
    settings: Document = {"decoder_start_token_id": signature.start_token}
    if speech := signature.speech:
        settings |= {
            "max_length": signature.max_length,
            "is_multilingual": bool(speech.languages),
            "lang_to_id": {f"<|{name}|>": token for name, token in speech.languages.items()},
            "task_to_id": speech.tasks,
            "language": speech.language,
            "no_timestamps_token_id": speech.no_timestamps,
            "suppress_tokens": speech.suppressed,
            "begin_suppress_tokens": speech.suppressed_first,
        }
    return settings


def _preprocessor(speech: Speech) -> Document:
    return {
        "feature_extractor_type": "WhisperFeatureExtractor",
        "processor_class": "WhisperProcessor",
        "feature_size": speech.mel_bins,
        "sampling_rate": SAMPLE_RATE,
        "hop_length": FRAME_SAMPLES,
        "n_fft": FFT_SAMPLES,
        "nb_max_frames": speech.frames,
        "n_samples": speech.frames * FRAME_SAMPLES,
        "chunk_length": speech.frames * FRAME_SAMPLES / SAMPLE_RATE,
    }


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
