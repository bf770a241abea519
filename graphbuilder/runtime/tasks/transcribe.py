"""Whisper's transcription: a sequence for each window of the audio, steered by the checkpoint's tokens."""

from collections.abc import Sequence

import numpy as np

from graphbuilder.core.errors import InputError, OptionError
from graphbuilder.core.model_specs import Speech
from graphbuilder.core.weights import Floats
from graphbuilder.folder.manifest import Manifest
from graphbuilder.runtime.audio import log_mel, windows
from graphbuilder.runtime.engine.sampler import likeliest
from graphbuilder.runtime.engine.sampling_params import SamplingParams
from graphbuilder.runtime.engine.sequence import Completion
from graphbuilder.runtime.tasks.encoder_decoder import ConditionedSequence
from graphbuilder.runtime.text.tokenizer import Tokenizer

# For each token before a window's text, those that the model may choose from.
Steering = list[list[int]]
# The windows that are decoded together. Each has a cross cache of its own.
WINDOWS_AT_ONCE = 8


class TranscriptionSequence(ConditionedSequence):
    """One window.

    Its prompt is the steering up to the first choice, and the rest is picked like an answer.
    """

    def __init__(self, manifest: Manifest, samples: Floats, steering: Steering, index: int) -> None:
        self._speech, self._samples, self._steering = speech_of(manifest), samples, steering
        known = next((place for place, choices in enumerate(steering) if len(choices) > 1), len(steering))
        prompt = [token for (token,) in steering[:known]]
        params = SamplingParams(max_new_tokens=manifest.signature.max_length - known)
        super().__init__(samples, self._speech.frames // 2, manifest, prompt, params, index)
        self.needs_logits = True

    def encoder_input(self) -> Floats:
        return log_mel(self._samples, self._speech.mel_bins, self._speech.frames)

    def pick(self, logits: Floats) -> int:
        if (written := len(self.tokens) - len(self._steering)) < 0:
            choices = self._steering[written]
            return choices[likeliest(logits[choices])]
        # A NaN must fail the step, even if its token is suppressed.
        likeliest(logits := logits.copy())
        logits[[*self._speech.suppressed, *(() if written else self._speech.suppressed_first)]] = -np.inf
        return super().pick(logits)


def speech_of(manifest: Manifest) -> Speech:
    if manifest.signature.speech is None:
        raise InputError("only a model of speech, such as Whisper, can transcribe audio")
    return manifest.signature.speech


def steering_for(manifest: Manifest, language: str | None, task: str | None) -> Steering:
    """The start token, then the language and the task if the model has several, and "no timestamps"."""
    speech, steering = speech_of(manifest), [[manifest.signature.start_token or 0]]
    # A region, as in "pt-BR", makes no difference to the model.
    named = str(language or speech.language or "").strip("<|>").lower().replace("_", "-").partition("-")[0]
    languages, tasks = speech.languages or {"en": 0}, speech.tasks or {"transcribe": 0}
    if named and named not in languages:
        raise OptionError(
            f"the language {named!r:.40} is not one of this model's: {', '.join(sorted(languages))}"
        )
    if (task := str(task or speech.task)) not in tasks:
        raise OptionError(f"the task {task!r:.40} is not one of this model's: {', '.join(tasks)}")
    if speech.languages:
        steering.append([languages[named]] if named else list(languages.values()))
    if speech.languages and speech.tasks:
        steering.append([tasks[task]])
    return steering if speech.no_timestamps is None else [*steering, [speech.no_timestamps]]


def transcription(manifest: Manifest, samples: Floats, steering: Steering) -> list[TranscriptionSequence]:
    parts = windows(samples, speech_of(manifest).frames)
    return [TranscriptionSequence(manifest, part, steering, index) for index, part in enumerate(parts)]


def transcript(manifest: Manifest, tokenizer: Tokenizer, completions: Sequence[Completion]) -> str:
    """The windows' text. Whisper numbers its steering tokens and timestamps after its stop token."""
    end = min(manifest.stop_tokens, default=manifest.signature.input_vocabulary)
    return tokenizer.decode([token for each in completions for token in each.tokens if token < end]).strip()
