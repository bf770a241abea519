"""What a sentence-transformers checkpoint says about pooling, normalisation and the length of texts."""

from pathlib import Path
from typing import Any, get_args

from graphbuilder.checkpoint.config import Config
from graphbuilder.checkpoint.documents import read_document, read_list
from graphbuilder.core.errors import SourceError
from graphbuilder.core.model_specs import Encoding
from graphbuilder.core.specs import MAX_LENGTH, Pooling

# In the order in which their results are joined.
_POOLING_FLAGS: dict[str, Pooling] = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}


def with_text_settings(encoding: Encoding, folder: Path) -> Encoding:
    """Without its files, that is the mean of the tokens, as sentence-transformers has it too."""
    text, model = (
        _config(folder / "sentence_bert_config.json"),
        _config(folder / "config_sentence_transformers.json"),
    )
    stated = _config(folder / "tokenizer_config.json").number("model_max_length", MAX_LENGTH)
    settings: dict[str, Any] = {
        "text_length": text.integer("max_seq_length", int(min(stated, MAX_LENGTH))),
        "lower_case": text.flag("do_lower_case", False),
    }
    if name := model.typed("default_prompt_name", str, ""):
        settings["prompt"] = Config(model.typed("prompts", dict)).typed(name, str)
    for module in map(
        Config, read_list(folder / "modules.json") if (folder / "modules.json").exists() else []
    ):
        kind, path = module.typed("type", str).rpartition(".")[2], module.typed("path", str, "")
        if kind == "Pooling" and Path(path).name == path != "..":
            pooling = Config(read_document(folder / path / "config.json"))
            if settings.get("prompt") and not pooling.flag("include_prompt", True):
                raise SourceError("include_prompt = false is not supported beside a default prompt")
            settings["pooling"] = _modes(pooling)
        elif kind == "Normalize":
            settings["normalize"] = True
        elif (kind, path) != ("Transformer", ""):
            raise SourceError(
                f"the sentence-transformers module {kind!r:.60} in {path!r:.60} is not supported"
            )
    return encoding.replace(**settings)


def _modes(pooling: Config) -> list[Any]:
    named = pooling.values.get("pooling_mode")
    flagged = [mode for flag, mode in _POOLING_FLAGS.items() if pooling.flag(f"pooling_mode_{flag}", False)]
    if not (modes := flagged if named is None else named if isinstance(named, list) else [named]):
        raise SourceError(f"its pooling must be at least one of {', '.join(get_args(Pooling))}")
    return modes


def _config(path: Path) -> Config:
    return Config(read_document(path) if path.exists() else {})
