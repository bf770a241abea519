"""From an audio file to samples, and from those to Whisper's spectrogram."""

import io
from collections.abc import Iterator
from functools import cache
from importlib.util import find_spec
from itertools import chain, groupby
from os import PathLike
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import ArrayLike

from graphbuilder.core.weights import Floats
from graphbuilder.runtime.inputs.arrays import array_of, finite
from graphbuilder.specs.models import FFT_SAMPLES, FRAME_SAMPLES, SAMPLE_RATE
from graphbuilder.util.errors import InputError, OptionError

Audio = str | PathLike[str] | bytes | ArrayLike
MAX_HOURS = 4
_MOST_SAMPLES = MAX_HOURS * 3600 * SAMPLE_RATE
# Playlists are left out, since they make FFmpeg open other files and addresses.
_FORMATS = "aac,aiff,amr,asf,au,avi,caf,flac,matroska,mov,mp3,mpeg,mpegts,ogg,w64,wav,wv"
# A pause is the quietest stretch of so many frames.
_PAUSE_FRAMES = 20
# Decoded or mixed audio may pass 1 a little, but not by this much.
_LOUDEST = 16
# Nothing under this peak is heard: it is three steps of 16-bit audio.
_FAINTEST = 1e-4
# In speech, the loudest tenths of a second have more than this many times the power of the median one.
_LEAST_CONTRAST = 4


def samples_of(audio: Audio) -> Floats:
    """Mono samples at 16 kHz, from a file, its bytes, or an array that holds such samples."""
    if isinstance(audio, bytes):
        return decoded(io.BytesIO(audio), "the audio")
    if isinstance(audio, str | PathLike):
        try:
            with Path(audio).open("rb") as file:
                return decoded(file, str(audio))
        except OSError as error:
            raise InputError(f"cannot read {audio}: {error.strerror}") from None
    samples = array_of("the audio", audio, "f", "a file, or floats from -1 to 1")
    if samples.ndim != 1:
        raise InputError(f"samples must be one channel at 16 kHz, and not of the shape {list(samples.shape)}")
    _check_length(len(samples))
    samples = finite("the audio", samples, np.dtype(np.float32))
    if (peak := np.abs(samples).max(initial=0)) > _LOUDEST:
        raise InputError(
            f"samples are floats from -1 to 1, and these reach {peak:g}; divide 16-bit ones by 32768"
        )
    return samples


def decoded(file: BinaryIO, name: str) -> Floats:
    """The first sound track of a file."""
    if not find_spec("av"):
        raise OptionError('audio files need one more package, which pip install "graphbuilder[audio]" brings')
    import av

    parts, count = [np.zeros(0, np.float32)], 0
    try:
        with av.open(
            file, "r", options={"format_whitelist": _FORMATS}, metadata_errors="replace"
        ) as container:
            if not container.streams.audio:
                raise InputError(f"{name} has no sound")
            # Files that were joined may differ in their rates and channels.
            for _, frames in groupby(
                _frames(container), lambda frame: (frame.rate, frame.layout.name, frame.format.name)
            ):
                # A resampler is in a reference cycle, so any threads of its own would outlive the call.
                resampler = av.AudioResampler("fltp", rate=SAMPLE_RATE, threads=1)
                for part in chain.from_iterable(map(resampler.resample, chain(frames, [None]))):
                    parts.append(part.to_ndarray().mean(axis=0, dtype=np.float32))
                    _check_length(count := count + part.samples)
    except (av.FFmpegError, ValueError) as error:
        raise InputError(
            f"{name} is damaged, or is not an audio file: {getattr(error, 'strerror', error)}"
        ) from None
    return finite(name, np.concatenate(parts), np.dtype(np.float32))


def _frames(container: Any) -> Iterator[Any]:
    """The frames of the first sound track. A packet that holds tags or padding is passed over."""
    import av

    failure, has_sound = None, False
    for packet in container.demux(audio=0):
        try:
            for frame in packet.decode():
                frame.pts, has_sound = None, True
                yield frame
        except av.InvalidDataError as error:
            failure = error
    if failure and not has_sound:
        raise failure


def is_silent(samples: Floats) -> bool:
    return bool(np.abs(samples).max(initial=0) < _FAINTEST)


def is_steady(samples: Floats) -> bool:
    """True if the loudness hardly changes, as in a hum or a hiss, and unlike in speech."""
    size = SAMPLE_RATE // 10
    power = samples[: len(samples) // size * size].reshape(-1, size).var(axis=1)
    return not len(power) or bool(power.max() <= _LEAST_CONTRAST * np.median(power))


def windows(samples: Floats, frames: int) -> Iterator[Floats]:
    """Parts of at most so many frames. Each but the last ends at a pause, so that no word is cut."""
    size = frames * FRAME_SAMPLES
    margin, pause = size // 6, min(_PAUSE_FRAMES * FRAME_SAMPLES, size // 12)
    while len(samples) > size:
        # A last part that is very short would be taken for a word.
        start = min(size, len(samples) - margin) - margin
        energy = np.cumsum(np.square(samples[start : start + margin], dtype=np.float64))
        cut = start + int((energy[pause:] - energy[:-pause]).argmin()) + pause // 2
        yield samples[:cut]
        samples = samples[cut:]
    yield from [samples] if len(samples) else []


def log_mel(samples: Floats, mel_bins: int, frames: int) -> Floats:
    """The spectrogram [mel_bins, frames] of samples that are padded with silence to fill it."""
    padded = np.pad(np.pad(samples, (0, frames * FRAME_SAMPLES - len(samples))), FFT_SAMPLES // 2, "reflect")
    pieces = np.lib.stride_tricks.sliding_window_view(padded, FFT_SAMPLES)[::FRAME_SAMPLES][:frames]
    power = np.abs(np.fft.rfft(pieces * np.hanning(FFT_SAMPLES + 1)[:-1])) ** 2
    # Not a matmul, whose threads would go on spinning beside the encoder's.
    bands = [power[:, band] @ gains for band, gains in _mel_filters(mel_bins)]
    logs = np.log10(np.maximum(bands, 1e-10))
    return np.asarray((np.maximum(logs, logs.max() - 8) + 4) / 4, np.float32)


@cache
def _mel_filters(count: int) -> list[tuple[slice, Floats]]:
    """Triangles of equal area on Slaney's scale, which is linear up to 1 kHz, each with the bins under it."""
    knee, step = 15, np.log(6.4) / 27
    mels = np.linspace(0, knee + np.log(SAMPLE_RATE / 2000) / step, count + 2)
    edges = 1000 * np.where(mels < knee, mels / knee, np.exp(step * (mels - knee)))
    hertz, filters = np.fft.rfftfreq(FFT_SAMPLES, 1 / SAMPLE_RATE), []
    for corners in np.lib.stride_tricks.sliding_window_view(edges, 3):
        band = slice(*np.searchsorted(hertz, corners[::2]))
        filters.append((band, np.interp(hertz[band], corners, [0, 2 / np.ptp(corners), 0])))
    return filters


def _check_length(samples: int) -> None:
    if samples > _MOST_SAMPLES:
        raise InputError(f"the audio is past the limit of {MAX_HOURS} hours")
