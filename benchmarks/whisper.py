"""whisper-small in int8, beside faster-whisper and served to several clients.

It needs espeak-ng, and `pip install faster-whisper`.

python -m benchmarks.whisper [CHECKPOINT]
"""

import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from ctranslate2.converters import TransformersConverter
from faster_whisper import WhisperModel

import graphbuilder as gb
from benchmarks.common import THREADS, in_turns, print_machine, print_table, seconds
from graphbuilder.runtime.inputs.audio import samples_of
from tests.support.encoder_decoders import spoken
from tests.support.servers import serving

TEXT = (
    "The weather is very nice today, and I want to go for a walk in the park. "
    "After that, we can have lunch together and talk about our plans for the summer."
)
ROUNDS, CLIENTS, SAMPLES = 3, 8, 60 * 16000
STORY = (
    "In the morning we took the train to the coast, and watched the fields go by. My sister read a book "
    "about the history of ships. When we arrived, the sun was shining and the market was full of people. We"
    " bought bread, cheese and apples, and carried them down to the beach. In the afternoon a strong wind "
    "came from the west, so we went to a small museum near the harbour. There an old man told us how the "
    "town was built, and why the church has no tower. On the way home everyone was tired, and nobody said a"
    " word until we saw the lights of the city. The next day it rained from morning to night, and we stayed"
    " in the kitchen."
)


def served(folder: Path, recording: Path) -> None:
    """Times the server's transcriptions for one client, and for several at once."""
    with serving(folder, "--threads", THREADS) as client, ThreadPoolExecutor(CLIENTS) as pool:

        def ask(_: int) -> str:
            return client.audio.transcriptions.create(model="any", file=recording, language="en").text

        def rate(clients: int) -> list[float]:
            return [clients / seconds(lambda: list(pool.map(ask, range(clients))))]

        figures = in_turns({str(count): partial(rate, count) for count in (1, CLIENTS)}, ROUNDS)
    rows = [(count, each[0], each[0].over(figures["1"][0])) for count, each in figures.items()]
    print_table("Through the server", ("clients", "transcriptions a second", "ratio"), rows)


def main(name: str, work: Path) -> None:
    print_machine()
    samples = np.resize(samples_of(spoken(work / "story.wav", f"{TEXT} {STORY}")), SAMPLES)
    TransformersConverter(name, copy_files=["tokenizer.json"]).convert(work / "theirs", quantization="int8")
    peer, texts = WhisperModel(str(work / "theirs"), "cpu", compute_type="int8", cpu_threads=THREADS), {}
    # Its quickest settings, which are also the nearest to ours.
    greedy = {
        "beam_size": 1,
        "temperature": 0,
        "condition_on_previous_text": False,
        "without_timestamps": True,
    }
    ours = gb.load(gb.build(name, work / "ours", quantize="int8"), threads=THREADS)
    ways = {
        "faster-whisper": lambda: "".join(part.text for part in peer.transcribe(samples, "en", **greedy)[0]),
        "graphbuilder": partial(ours.transcribe, samples, language="en"),
    }

    def timed(way: str) -> list[float]:
        return [seconds(lambda: texts.update({way: ways[way]().strip()}))]

    figures = in_turns({way: partial(timed, way) for way in ways}, ROUNDS)
    rows = [
        (way, each[0], figures["faster-whisper"][0].over(each[0]), len(texts[way].split()))
        for way, each in figures.items()
    ]
    print_table(
        f"{name}, {len(samples) / 16000:.0f} seconds of speech",
        ("", "seconds", "times as fast", "words"),
        rows,
    )
    served(work / "ours", spoken(work / "speech.wav", TEXT))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1] if sys.argv[1:] else "openai/whisper-small", Path(scratch))
