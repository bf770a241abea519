"""Audio files as people have them, and Whisper's spectrogram."""

import gc
import io
import wave

import av
import numpy as np
import psutil
import pytest

import graphbuilder as gb
from graphbuilder.runtime.inputs import audio
from tests.support.encoder_decoders import spoken


def tone(rate, seconds=1):
    return 0.5 * np.sin(2 * np.pi * 440 * np.arange(rate * seconds) / rate)


@pytest.mark.parametrize(
    ("suffix", "codec", "rate", "layout"),
    [
        ("wav", "pcm_u8", 8000, "mono"),
        ("wav", "pcm_s24le", 96000, "stereo"),
        ("wav", "pcm_mulaw", 8000, "mono"),
        ("flac", "flac", 22050, "mono"),
        ("mp3", "mp3", 44100, "stereo"),
        ("m4a", "aac", 44100, "stereo"),
        ("webm", "libopus", 48000, "mono"),
        ("ogg", "libopus", 48000, "stereo"),
    ],
)
def test_a_file_gives_its_tone_at_16_khz(tmp_path, suffix, codec, rate, layout):
    with av.open(path := tmp_path / f"tön: 1.{suffix}", "w") as container:
        stream = container.add_stream(codec, rate, layout=layout)
        channels = np.array([tone(rate)] * stream.layout.nb_channels, np.float32)
        frame = av.AudioFrame.from_ndarray(channels, "fltp", layout)
        frame.rate, frame.pts = rate, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    samples = audio.samples_of(path)
    assert 0 <= len(samples) - 15990 < 800 and np.array_equal(samples, audio.samples_of(path.read_bytes()))
    spectrum = np.abs(np.fft.rfft(samples[4000:12000])) / 4000
    assert spectrum.argmax() * 2 == 440 and spectrum.max() == pytest.approx(0.5, abs=0.04)


def test_what_is_no_audio_is_refused(tmp_path, monkeypatch):
    with wave.open(str(sound := tmp_path / "a.wav"), "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes(bytes(32000))
    (playlist := tmp_path / "list.ffconcat").write_text("ffconcat version 1.0\nfile a.wav\n")
    for given, saying in (
        (tmp_path / "none.wav", "cannot read"),
        (tmp_path, "cannot read"),
        (b"", "not an audio file"),
        (playlist, "not an audio file"),
        (np.zeros((2, 9)), "one channel"),
        (np.zeros(9, np.int16), "floats from -1 to 1"),
        (np.full(9, np.nan), "NaN"),
    ):
        with pytest.raises(gb.InputError, match=saying):
            audio.samples_of(given)
    monkeypatch.setattr(audio, "_MOST_SAMPLES", 15000)
    with pytest.raises(gb.InputError, match="past the limit"):
        audio.samples_of(sound)


def test_windows_end_at_pauses_and_lose_nothing():
    samples = tone(16000, 86)
    samples[27 * 16000 :][:4000] = samples[55 * 16000 :][:4000] = samples[80 * 16000 :][:4000] = 0
    parts = list(audio.windows(samples, 3000))
    assert np.array_equal(np.concatenate(parts), samples)
    assert [end // 16000 for end in np.cumsum(list(map(len, parts)))] == [27, 55, 80, 86]


@pytest.mark.parametrize("mel_bins", [80, 128])
def test_the_spectrogram_is_that_of_transformers(mel_bins):
    from transformers import WhisperFeatureExtractor

    samples = (tone(16000, 3) + np.random.default_rng(0).normal(0, 0.01, 48000)).astype(np.float32)
    expected = WhisperFeatureExtractor(feature_size=mel_bins)(samples, sampling_rate=16000).input_features[0]
    assert np.abs(audio.log_mel(samples, mel_bins, 3000) - expected).max() < 1e-4


@pytest.mark.parametrize(("container", "codec"), [("mp3", "libmp3lame"), ("adts", "aac"), ("mpeg", "mp2")])
def test_files_that_were_joined_end_to_end(container, codec):
    def encoded(rate):
        with av.open(file := io.BytesIO(), "w", format=container) as out:
            stream = out.add_stream(codec, rate=rate, layout="mono")
            frame = av.AudioFrame.from_ndarray(
                np.int16(tone(rate) * 30000)[None], format="s16", layout="mono"
            )
            frame.rate, frame.pts = rate, 0
            out.mux([*stream.encode(frame), *stream.encode(None)])
        return file.getvalue()

    assert len(audio.samples_of(encoded(32000) + encoded(44100))) == pytest.approx(32000, rel=0.1)


def test_decoding_leaves_no_threads_behind():
    with wave.open(file := io.BytesIO(), "wb") as out:
        out.setparams((2, 2, 44100, 0, "NONE", ""))
        out.writeframes(bytes(4000))
    before = psutil.Process().num_threads()
    gc.disable()
    try:
        for _ in range(20):
            audio.samples_of(file.getvalue())
        assert psutil.Process().num_threads() <= before
    finally:
        gc.enable()


def test_samples_at_the_scale_of_integers_are_refused():
    with pytest.raises(gb.InputError, match="-1 to 1"):
        audio.samples_of(tone(16000) * 32768)


@pytest.mark.download
def test_silence_gives_no_words(tmp_path):
    hiss = np.random.default_rng(0).normal(0, 1e-4, 160_000)
    speech = audio.samples_of(spoken(tmp_path / "said.wav"))
    with gb.load(gb.build("openai/whisper-tiny", tmp_path / "out")) as model:
        assert [model.transcribe(each) for each in (np.zeros(160_000), hiss, hiss[:800])] == [""] * 3
        assert "walk in the park" in model.transcribe(speech / 100)
        # In transformers the first window gives "you", and the second what the speech gives alone.
        assert model.transcribe(np.concatenate([np.zeros(600_000), speech])) == model.transcribe(speech)
