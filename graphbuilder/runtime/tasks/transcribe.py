"""Whisper's transcription: a sequence for each window of the audio, steered by the checkpoint's tokens."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

import numpy as np

from graphbuilder.core.weights import Floats
from graphbuilder.folder.manifest import Manifest
from graphbuilder.runtime.engine.sampler import Logprob, likeliest
from graphbuilder.runtime.engine.sampling_params import SamplingParams
from graphbuilder.runtime.engine.sequence import Completion, FinishReason
from graphbuilder.runtime.inputs.audio import is_silent, is_steady, log_mel, windows
from graphbuilder.runtime.tasks.conditioned import ConditionedSequence
from graphbuilder.specs.models import Speech
from graphbuilder.text.languages import language_code
from graphbuilder.text.prompts import Prompt
from graphbuilder.text.tokenizer import Tokenizer
from graphbuilder.util.errors import InputError, OptionError

# For each token before a window's text, those that the model may choose from.
Steering = list[list[int]]
# The windows that are decoded together. Each has a cross cache of its own.
WINDOWS_AT_ONCE = 8
# Whisper's own thresholds: on the probability of "no speech", and on its words' mean log-probability.
_NO_SPEECH, _UNSURE = 0.6, -1.0


class TranscriptionSequence(ConditionedSequence):
    """One window of audio. Its prompt is the steering up to the first choice.

    The rest is picked like an answer. A window without speech gives no tokens, whatever the model makes up.
    """

    def __init__(self, manifest: Manifest, samples: Floats, steering: Steering, index: int) -> None:
        self._speech, self._samples, self._steering = speech_of(manifest), samples, steering
        known = next((place for place, choices in enumerate(steering) if len(choices) > 1), len(steering))
        prompt = Prompt([token for (token,) in steering[:known]])
        params = SamplingParams(max_new_tokens=manifest.signature.max_length - known)
        super().__init__(samples, self._speech.frames // 2, manifest, prompt, params, index)
        self.needs_logits = True
        self._no_speech: float | None = None
        self._word_logprobs: list[float] = []

    @property
    def scores_prompt(self) -> bool:
        return self._no_speech is None

    def score_prompt(self, start: int, logits: Floats) -> None:
        """Reads the probability of "no speech" after the start token. Its id precedes "no timestamps"."""
        token = self._speech.no_timestamps
        self._no_speech = math.exp(Logprob.of(token - 1, logits[0], 0).logprob) if token else 0

    def upstream_input(self) -> Floats:
        return log_mel(self._samples, self._speech.mel_bins, self._speech.frames)

    def pick(self, logits: Floats) -> int:
        if (written := len(self.tokens) - len(self._steering)) < 0:
            choices = self._steering[written]
            return choices[likeliest(logits[choices])]
        # A NaN must fail the step, even if its token is suppressed.
        likeliest(logits := logits.copy())
        logits[[*self._speech.suppressed, *(() if written else self._speech.suppressed_first)]] = -np.inf
        self._word_logprobs.append(Logprob.of(token := super().pick(logits), logits, 0).logprob)
        return token

    def _completion(self, reason: FinishReason) -> Completion:
        # Whisper's rule alone would keep the "you" that it is sure it hears in a steady hiss.
        is_unlikely = (self._no_speech or 0) > _NO_SPEECH
        is_made_up = is_unlikely and (fmean(self._word_logprobs or [0]) < _UNSURE or is_steady(self._samples))
        completion = super()._completion(reason)
        return replace(completion, tokens=[]) if is_made_up or is_silent(self._samples) else completion


def speech_of(manifest: Manifest) -> Speech:
    if manifest.signature.speech is None:
        raise InputError("only a model of speech, such as Whisper, can transcribe audio")
    return manifest.signature.speech


def steering_for(manifest: Manifest, language: str | None, task: str | None) -> Steering:
    """The start token, then the language and the task if the model has several, and "no timestamps"."""
    speech, steering = speech_of(manifest), [[manifest.signature.start_token or 0]]
    named = language_code(str(language or speech.language or ""))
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
    last_steering = speech_of(manifest).no_timestamps or end

    def is_text(token: int) -> bool:
        # A fine-tune's own words come after all of those.
        return token < end or (
            token > last_steering and not re.fullmatch(r"(<\|.*\|>)?", tokenizer.special_text(token))
        )

    return tokenizer.decode(
        [token for each in completions for token in each.tokens if is_text(token)]
    ).strip()
