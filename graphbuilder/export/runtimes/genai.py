"""`genai_config.json`, with which onnxruntime-genai loads a growing-cache build."""

import json
from collections.abc import Sequence
from typing import Any

from graphbuilder.core.options import Options
from graphbuilder.core.signature import CacheEntry, Signature
from graphbuilder.folder.manifest import GraphEntry, RankEntry
from graphbuilder.models import Definition
from graphbuilder.specs.models import FFT_SAMPLES, FRAME_SAMPLES, SAMPLE_RATE, EncoderSpec
from graphbuilder.util.errors import OptionError

GENAI_CONFIG = "genai_config.json"


def require_lone_whisper(signature: Signature, options: Options) -> None:
    if not signature.speech:
        raise OptionError("genai runs no encoder-decoder of text; use --runtime transformers.js")
    if options.ranks > 1:
        raise OptionError("genai runs an encoder-decoder on one rank only")


def require_usual_caches(caches: Sequence[CacheEntry], runtime: str | None) -> None:
    """Refuses keys and values of different sizes, and for genai, layers whose caches differ."""
    if any(cache.kind == "index" for cache in caches):
        raise OptionError(
            "this runtime has no cache for the index by which keys are chosen; use --runtime onnxruntime-X.Y"
        )
    shapes = {(cache.heads, cache.head_dim, cache.value_dim) for cache in caches if cache.kind == "self"}
    if {value_dim for *_, value_dim in shapes} != {None} or (len(shapes) > 1 and runtime == "genai"):
        raise OptionError(
            "this runtime needs a KV cache of one shape in every layer, with keys and values of one size; "
            "use --runtime onnxruntime-X.Y"
        )


def cache_layout(rank: RankEntry, runtime: str = "genai") -> dict[str, int]:
    """The cache's sizes, under the keys of genai's and transformers.js's configs."""
    require_usual_caches(rank.caches, runtime)
    first = next(cache for cache in rank.caches if cache.kind == "self")
    heads = len(range(*rank.query_heads)) if rank.query_heads else first.heads
    return {
        "hidden_size": heads * first.head_dim,
        "num_hidden_layers": 1 + max(cache.index for cache in rank.caches if cache.kind != "cross"),
        "num_attention_heads": heads,
        "num_key_value_heads": first.heads,
        "head_size": first.head_dim,
    }


def side_files(model: Definition, options: Options, graph: GraphEntry) -> dict[str, bytes]:
    """The configs, by file name. Each of several ranks gets a folder, to which `pack` adds its graph."""
    signature, ranks = graph.signature, graph.ranks
    if signature.speech:
        return _whisper_files(model, options, ranks[0])
    if len(ranks) == 1:
        return {GENAI_CONFIG: _json(_config(model, signature, options, ranks[0]))}
    files: dict[str, bytes] = {}
    for index, rank in enumerate(ranks):
        config = _config(model, signature, options, rank)
        # Every rank must sample the same tokens.
        config["search"]["random_seed"] = 0
        own = {**model.text_files, GENAI_CONFIG: _json(config)}
        files |= {f"rank{index}/{name}": content for name, content in own.items()}
    return files


def with_library(config: bytes, library: str) -> bytes:
    """A config whose sessions register the library of this name, from the config's folder."""
    document = json.loads(config)
    for part in (document["model"][name] for name in ("encoder", "decoder") if name in document["model"]):
        part.setdefault("session_options", {})["custom_ops_library"] = library
    return _json(document)


def _whisper_files(model: Definition, options: Options, rank: RankEntry) -> dict[str, bytes]:
    """The configs with which genai runs `encoder.onnx` and `decoder.onnx`."""
    speech, encoder = model.signature.speech, model.upstream["encoder"].specs.get("encoder")
    assert speech is not None and isinstance(encoder, EncoderSpec)
    config, parts = _config(model, model.signature, options, rank), ("key", "value")
    config["search"]["past_present_share_buffer"] = False
    decoder = config["model"]["decoder"]
    decoder["filename"] = "decoder.onnx"
    decoder["inputs"] = {f"past_{part}_names": f"past_{part}_self_%d" for part in parts}
    decoder["inputs"] |= {f"cross_past_{part}_names": f"past_{part}_cross_%d" for part in parts}
    decoder["outputs"] = {f"present_{part}_names": f"present_{part}_self_%d" for part in parts}
    outputs = {f"cross_present_{part}_names": f"present_{part}_cross_%d" for part in parts}
    config["model"]["type"] = "whisper"
    config["model"]["encoder"] = {
        "filename": "encoder.onnx",
        "hidden_size": encoder.hidden_size,
        "num_hidden_layers": len(encoder.layers),
        "num_attention_heads": encoder.layers[0].heads,
        "head_size": encoder.layers[0].head_dim,
        "inputs": {"audio_features": "audio_features"},
        "outputs": {"encoder_hidden_states": "hidden_states", **outputs},
        "session_options": decoder["session_options"],
    }
    sizes = {"n_fft": FFT_SAMPLES, "hop_length": FRAME_SAMPLES}
    seconds = speech.frames * FRAME_SAMPLES // SAMPLE_RATE
    steps = {
        "AudioDecoder": {},
        "STFTNorm": {"attrs": {**sizes, "frame_length": FFT_SAMPLES}},
        "LogMelSpectrum": {"attrs": {**sizes, "chunk_size": seconds, "n_mel": speech.mel_bins}},
    }
    sequence = [{"operation": {"name": kind, "type": kind, **more}} for kind, more in steps.items()]
    return {
        GENAI_CONFIG: _json(config),
        "audio_processor_config.json": _json({"feature_extraction": {"sequence": sequence}}),
    }


def _json(document: object) -> bytes:
    return json.dumps(document, indent=1).encode() + b"\n"


def _config(model: Definition, signature: Signature, options: Options, rank: RankEntry) -> dict[str, Any]:
    # genai requires a stop token and a padding token, and takes any token that equals the second for padding.
    stops = list(model.stop_tokens) or [signature.input_vocabulary - 1]
    providers: list[object] = [{"cuda": {}}] if options.target == "cuda" else []
    description: dict[str, Any] = {
        "type": "decoder",
        "vocab_size": signature.input_vocabulary,
        "context_length": signature.max_length,
        "eos_token_id": stops,
        "pad_token_id": stops[0],
        **{key: value for key, value in model.runtime_config.items() if key.endswith("_token_id")},
        "decoder": {
            "filename": rank.graph,
            **cache_layout(rank),
            **_state_names(rank),
            "session_options": {"provider_options": providers},
        },
    }
    if (states := {cache.kind: cache for cache in rank.caches if cache.slots}).keys() == {"conv"}:
        description["type"] = "lfm2"
        description["decoder"] |= _convolution_layers(rank, states["conv"])
    # Only GroupQueryAttention stops reading a full-length buffer where its tokens end.
    share = all(lowering.chosen == "group_query" for lowering in rank.lowerings)
    search = {"max_length": signature.max_length, "past_present_share_buffer": share}
    search |= model.penalties.model_dump(include={"repetition_penalty"}, exclude_defaults=True)
    return {"model": description, "search": search}


def _state_names(rank: RankEntry) -> dict[str, dict[str, str]]:
    kinds = sorted({cache.kind for cache in rank.caches if cache.slots})
    ends = {"inputs": "past", "outputs": "present"} if kinds else {}
    return {
        key: {f"{when}_{kind}_names": f"{when}.%d.{kind}" for kind in kinds} for key, when in ends.items()
    }


def _convolution_layers(rank: RankEntry, conv: CacheEntry) -> dict[str, object]:
    """genai finds a state by itself only beside a recurrent one, and otherwise allocates it from these."""
    kinds = {cache.index: "conv" if cache.slots else "full_attention" for cache in rank.caches}
    types = [kinds[index] for index in sorted(kinds)]
    return {"layer_types": types, "hidden_size": conv.head_dim, "conv_cache_size": conv.slots}
