"""What a checkpoint's configs say about generating text, and about special tokens and labels."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from graphbuilder.checkpoint.config import Config
from graphbuilder.checkpoint.documents import read_document, within
from graphbuilder.checkpoint.wrappers import text_config
from graphbuilder.core.source import Penalties

GENERATION_CONFIG = "generation_config.json"
# The keys that would change transformers' text, each with the value at which it does not.
_NOT_APPLIED: dict[str, Any] = {
    **dict.fromkeys(("do_sample", "min_length", "min_new_tokens", "min_p", "penalty_alpha"), 0),
    **dict.fromkeys(("num_beams", "temperature", "top_p", "typical_p", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("top_k", "bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty")),
    **dict.fromkeys(("stop_strings", "max_new_tokens")),
}
# What other runtimes read of a config, besides the sizes and the stop tokens.
_RUNTIME_KEYS = ("bos_token_id", "pad_token_id", "id2label", "label2id", "problem_type")


def read_runtime_config(folders: Sequence[Path]) -> dict[str, Any]:
    """The keys that an export must keep. A later folder's, and a generation config's, overrule the others."""
    kept: dict[str, Any] = {}
    for path in (folder / name for folder in folders for name in ("config.json", GENERATION_CONFIG)):
        config = Config(text_config(read_document(path)) if path.is_file() else {})
        kept |= {key: config.values[key] for key in filter(config.has, _RUNTIME_KEYS)}
    return kept


def read_stop_tokens(folders: Sequence[Path]) -> tuple[int, ...]:
    """Those of every config: chat models often name their end of turn in only one."""
    tokens: list[Any] = []
    for path in (folder / name for folder in folders for name in ("config.json", GENERATION_CONFIG)):
        named = text_config(read_document(path)).get("eos_token_id") if path.is_file() else None
        tokens += [] if named is None else named if isinstance(named, list) else [named]
    return tuple(dict.fromkeys(Config({"eos_token_id": t}).integer("eos_token_id", least=-1) for t in tokens))


def read_penalties(folders: Sequence[Path], notes: list[str]) -> Penalties:
    """From the last folder that has any settings."""
    paths = [folder / GENERATION_CONFIG for folder in folders if (folder / GENERATION_CONFIG).is_file()]
    if not paths:
        return Penalties()
    stated = {key: value for key, value in read_document(paths[-1]).items() if value is not None}
    if others := [key for key, idle in _NOT_APPLIED.items() if stated.get(key, idle) not in (idle, [])]:
        notes.append(
            f"{GENERATION_CONFIG}'s {', '.join(others)}: not applied; decoding is greedy unless you ask"
        )
    with within(paths[-1]):
        return Penalties(**{key: stated[key] for key in Penalties.model_fields if key in stated})
