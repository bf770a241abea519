"""What a checkpoint's configs say about generating text, and about special tokens and labels."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from graphbuilder.checkpoint.config import Config
from graphbuilder.checkpoint.documents import read_document, within
from graphbuilder.checkpoint.wrappers import text_config
from graphbuilder.core.source import Penalties
from graphbuilder.specs.models import Speech
from graphbuilder.util.errors import SourceError

GENERATION_CONFIG = "generation_config.json"
# The keys that would change transformers' text, each with the value at which it does not.
_NOT_APPLIED: dict[str, Any] = {
    **dict.fromkeys(
        ("do_sample", "min_p", "penalty_alpha", "epsilon_cutoff", "eta_cutoff", "token_healing"), 0
    ),
    **dict.fromkeys(("num_beams", "temperature", "top_p", "typical_p", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("guidance_scale", "num_beam_groups"), 1),
    **dict.fromkeys(("top_k", "top_h", "sequence_bias", "force_words_ids", "constraints", "dola_layers")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty")),
    **dict.fromkeys(("stop_strings", "max_new_tokens", "watermarking_config")),
}
# What other runtimes read of a config, besides the sizes and the stop tokens.
_RUNTIME_KEYS = ("bos_token_id", "pad_token_id", "id2label", "label2id", "problem_type")


def read_runtime_config(folders: Sequence[Path]) -> dict[str, Any]:
    """The keys that an export must keep."""
    settings = _settings(folders)
    return {key: settings.values[key] for key in filter(settings.has, _RUNTIME_KEYS)}


def read_stop_tokens(folders: Sequence[Path]) -> tuple[int, ...]:
    """The stop tokens of every config: chat models often name their end of turn in only one."""
    tokens: list[Any] = []
    for path in (folder / name for folder in folders for name in ("config.json", GENERATION_CONFIG)):
        named = text_config(read_document(path)).get("eos_token_id") if path.is_file() else None
        tokens += [] if named is None else named if isinstance(named, list) else [named]
    return tuple(dict.fromkeys(Config({"eos_token_id": t}).integer("eos_token_id", least=-1) for t in tokens))


def read_penalties(folders: Sequence[Path], notes: list[str], *, is_speech: bool = False) -> Penalties:
    """Reads the last generation config's penalties, or else those of config.json, as transformers does."""
    paths = [
        *(folder / "config.json" for folder in folders[:1]),
        *(folder / GENERATION_CONFIG for folder in folders),
    ]
    if not (paths := list(filter(Path.is_file, paths))):
        return Penalties()
    stated = {key: value for key, value in text_config(read_document(paths[-1])).items() if value is not None}
    if paths[-1].name != GENERATION_CONFIG and not stated.get("do_sample"):
        stated.pop("top_k", None)
    stated = {key: value for key, value in stated.items() if not (is_speech and "suppress_tokens" in key)}
    if others := [key for key, idle in _NOT_APPLIED.items() if stated.get(key, idle) not in (idle, [])]:
        notes.append(
            f"{paths[-1].name}'s {', '.join(others)}: not applied; decoding is greedy unless you ask"
        )
    with within(paths[-1]):
        return Penalties(**{key: stated[key] for key in Penalties.model_fields if key in stated})


def read_start_token(folders: Sequence[Path], vocab_size: int) -> int:
    """The token that an encoder-decoder's answer starts from."""
    settings = _settings(folders)
    key = "decoder_start_token_id" if settings.has("decoder_start_token_id") else "pad_token_id"
    if (token := settings.integer(key, least=0)) >= vocab_size:
        raise SourceError(f"{key} = {token} is outside the vocabulary of {vocab_size}")
    return token


def read_speech(folders: Sequence[Path], mel_bins: int, frames: int, vocab_size: int) -> Speech:
    """Whisper's settings. Older checkpoints state their language and task as `forced_decoder_ids`."""
    settings = _settings(folders)
    languages = {name.strip("<|>"): token for name, token in settings.typed("lang_to_id", dict, {}).items()}
    tasks = settings.typed("task_to_id", dict, {})
    forced = [token for _, token in settings.typed("forced_decoder_ids", list[tuple[int, int | None]], [])]
    if any(forced[:-1]) and not languages:
        raise SourceError(f"its {GENERATION_CONFIG} has no lang_to_id; take that file from its base model")
    # As in transformers, either of the newer keys overrules all of the forced ids, which may be stale.
    chosen = [] if settings.has("language") or settings.has("task") else forced
    language = next((name for name, token in languages.items() if token in chosen), "")
    task = next((name for name, token in tasks.items() if token in chosen), "transcribe")
    speech = Speech(
        mel_bins=mel_bins,
        frames=frames,
        languages=languages,
        tasks=tasks,
        language=settings.typed("language", str, language) or None,
        task=settings.typed("task", str, task),
        no_timestamps=settings.values.get("no_timestamps_token_id", forced[-1] if forced else None),
        suppressed=settings.typed("suppress_tokens", list, []),
        suppressed_first=settings.typed("begin_suppress_tokens", list, []),
    )
    steering = (*speech.languages.values(), *speech.tasks.values(), speech.no_timestamps or 0)
    if not all(
        0 <= token < vocab_size for token in (*steering, *speech.suppressed, *speech.suppressed_first)
    ):
        raise SourceError(f"its {GENERATION_CONFIG} names tokens outside the vocabulary of {vocab_size}")
    return speech


def _settings(folders: Sequence[Path]) -> Config:
    """The keys of all configs. A later folder's, and a generation config's, overrule the others."""
    paths = (folder / name for folder in folders for name in ("config.json", GENERATION_CONFIG))
    documents = [text_config(read_document(path)) for path in paths if path.is_file()]
    return Config({key: value for each in documents for key, value in each.items() if value is not None})
