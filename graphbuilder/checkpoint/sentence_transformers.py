"""What a sentence-transformers checkpoint says about its texts, its pooling and the modules after that."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, get_args

from graphbuilder.checkpoint.config import Config
from graphbuilder.checkpoint.documents import read_document, read_list, within
from graphbuilder.checkpoint.keys import Keys
from graphbuilder.checkpoint.tensors import read_weights
from graphbuilder.core.source import overlaid_text_files
from graphbuilder.core.weights import Weight, Weights
from graphbuilder.specs.layers import MAX_LENGTH, Pooling
from graphbuilder.specs.models import DenseActivation, DenseSpec, Encoding
from graphbuilder.util.errors import SourceError

# In the order in which their results are joined.
_POOLING_FLAGS: dict[str, Pooling] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_ACTIVATIONS: dict[str, DenseActivation] = {
    "torch.nn.modules.activation.Tanh": "tanh",
    "torch.nn.modules.activation.ReLU": "relu",
    "torch.nn.modules.linear.Identity": "identity",
}
# Of config_sentence_transformers.json. `rerank` gives logits, before any `activation_fn`.
MODEL_KEYS = Keys(
    honoured="model_type prompts default_prompt_name truncate_dim",
    harmless="__version__ similarity_fn_name activation_fn keep_in_fp32_modules",
)
MODULE_KEYS = {
    "Transformer": Keys(
        honoured="""
            max_seq_length do_lower_case processing_kwargs transformer_task modality_config module_output_name
        """,
        harmless="unpad_inputs backend",
        refused="""
            query_length document_length query_expansion tokenizer_name_or_path model_args model_kwargs
            tokenizer_args processor_kwargs config_args config_kwargs
        """,
    ),
    "Pooling": Keys(
        honoured=f"pooling_mode include_prompt {' '.join(_POOLING_FLAGS)}",
        harmless="embedding_dimension word_embedding_dimension",
    ),
    "Dense": Keys(
        honoured="in_features out_features bias activation_function module_input_name module_output_name",
        refused="use_residual",
    ),
    "Normalize": Keys(honoured="module_input_name module_output_name"),
    "Dropout": Keys(harmless="dropout"),
}


def read_encoding(
    encoding: Encoding, folders: Sequence[Path], notes: list[str]
) -> tuple[Encoding, list[Path]]:
    """The encoding with the checkpoint's settings, and the folders of its Dense modules.

    The last folder that has sentence-transformers' files counts. Without any, an embedding is the mean of
    the tokens, as in that library.
    """
    folder = next((each for each in reversed(folders) if (each / "modules.json").exists()), folders[0])
    tokenizer = [
        each / "tokenizer_config.json" for each in folders if (each / "tokenizer_config.json").exists()
    ]
    stated = Config(read_document(tokenizer[-1]) if tokenizer else {}).number("model_max_length", MAX_LENGTH)
    encoding = encoding.replace(
        **_text_settings(folder, int(min(stated, MAX_LENGTH)), notes), **_model_settings(folder, notes)
    )
    if encoding.labels == 1 and not (folder / "modules.json").exists() and _frames_pairs(folders):
        encoding = encoding.replace(template_options={})
    dense_folders = []
    for module in map(
        Config, read_list(folder / "modules.json") if (folder / "modules.json").exists() else []
    ):
        kind, path = module.typed("type", str).rpartition(".")[2], module.typed("path", str, "")
        if (kind, path) == ("Transformer", ""):
            continue
        # Nothing that changes an embedding may follow its normalisation.
        is_in_order = not (encoding.normalize and kind in ("Pooling", "Dense"))
        if kind not in MODULE_KEYS.keys() - {"Transformer"} or not (
            is_in_order and Path(path).name == path != ".."
        ):
            raise SourceError(
                f"the sentence-transformers module {kind!r:.60} in {path!r:.60} is not supported"
            )
        config = _read(
            folder / path / "config.json", MODULE_KEYS[kind], notes, required=kind in ("Pooling", "Dense")
        )
        with within(folder / path):
            config.require(module_input_name="sentence_embedding", module_output_name="sentence_embedding")
            if kind == "Pooling":
                encoding = encoding.replace(pooling=_pooling_modes(config, encoding.prompt))
            elif kind == "Normalize":
                encoding = encoding.replace(normalize=True)
            elif kind == "Dense":
                dense = DenseSpec(
                    size=config.integer("out_features"),
                    activation=config.choice("activation_function", _ACTIVATIONS, next(iter(_ACTIVATIONS))),
                    bias=config.flag("bias", True),
                )
                dense_folders.append(folder / path)
                encoding = encoding.replace(dense=(*encoding.dense, dense))
    return encoding, dense_folders


def read_dense_weights(encoding: Encoding, width: int, folders: Sequence[Path]) -> dict[str, Weight]:
    """`N.weight` and `N.bias` of each Dense module, after hidden states of this width."""
    weights, inputs = {}, width * len(encoding.pooling)
    for index, (dense, folder) in enumerate(zip(encoding.dense, folders, strict=True)):
        with within(folder):
            stored = Weights(read_weights(folder))
            weights[f"{index}.weight"] = stored.take("linear.weight", (dense.size, inputs))
            if dense.bias:
                weights[f"{index}.bias"] = stored.take("linear.bias", (dense.size,))
            stored.check_all_taken()
        inputs = dense.size
    return weights


def _frames_pairs(folders: Sequence[Path]) -> bool:
    """True if the checkpoint's chat template has a place for a query and a document, as a reranker's does."""
    files = overlaid_text_files(folders)
    template = (
        files.get("chat_template.jinja")
        or files.get("tokenizer_config.json", b"").partition(b'"chat_template"')[2]
    )
    return all(re.search(rb"""["']%s\\?["']""" % role, template) for role in (b"query", b"document"))


def _text_settings(folder: Path, tokenizer_length: int, notes: list[str]) -> dict[str, Any]:
    # Early releases named the file for the architecture.
    path = min(folder.glob("sentence_*_config.json"), default=folder / "sentence_bert_config.json")
    config = _read(path, MODULE_KEYS["Transformer"], notes)
    with within(path):
        config.require_one_of("transformer_task", ("feature-extraction", "sequence-classification"))
        config.require_one_of("module_output_name", ("token_embeddings", "scores"))
        modalities = Config(config.typed("modality_config", dict, {}))
        text = Config(modalities.typed("text", dict, {}))
        text.require(method="forward")
        text.require_one_of("method_output_name", ("last_hidden_state", "logits"))
        by_modality = Config(config.typed("processing_kwargs", dict, {}))
        processing = Config(by_modality.typed("common", dict, {}) | by_modality.typed("text", dict, {}))
        processing.require_one_of("truncation", (True, "longest_first"))
        if others := processing.values.keys() - {"max_length", "truncation", "padding", "pad_to_multiple_of"}:
            raise SourceError(f"processing_kwargs has {min(others)!r:.40}, which is not supported")
        variables = by_modality.typed("chat_template", dict, {})
        Config(variables).require(restore_suffix=True)
        return {
            "template_options": variables if modalities.has("message") else None,
            "text_length": processing.integer(
                "max_length", config.integer("max_seq_length", tokenizer_length)
            ),
            "lower_case": config.flag("do_lower_case", False),
        }


def _model_settings(folder: Path, notes: list[str]) -> dict[str, Any]:
    config = _read(path := folder / "config_sentence_transformers.json", MODEL_KEYS, notes)
    with within(path):
        config.require_one_of("model_type", ("SentenceTransformer", "CrossEncoder"))
        name = config.typed("default_prompt_name", str, "")
        return {
            "prompt": Config(config.typed("prompts", dict)).typed(name, str) if name else "",
            "truncate_dim": config.integer("truncate_dim") if config.has("truncate_dim") else None,
        }


def _pooling_modes(config: Config, prompt: str) -> list[Any]:
    if prompt and not config.flag("include_prompt", True):
        raise SourceError("include_prompt = false is not supported beside a default prompt")
    named = config.values.get("pooling_mode")
    flagged = [mode for flag, mode in _POOLING_FLAGS.items() if config.flag(flag, False)]
    if not (modes := flagged if named is None else named if isinstance(named, list) else [named]):
        raise SourceError(f"its pooling must be at least one of {', '.join(get_args(Pooling))}")
    return modes


def _read(path: Path, keys: Keys, notes: list[str], *, required: bool = False) -> Config:
    config = Config(read_document(path) if required or path.exists() else {})
    with within(path):
        keys.check(config, f"{path.parent.name}/{path.name}", notes)
    return config
