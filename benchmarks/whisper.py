"""whisper-small in int4, beside transformers in fp32 and served to several clients. It needs espeak-ng.

python -m benchmarks.whisper [CHECKPOINT]
"""

import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch
from transformers import AutoModelForSpeechSeq2Seq, AutoProcessor

import graphbuilder as gb
from benchmarks.common import THREADS, in_turns, print_machine, print_table, seconds
from graphbuilder.runtime.inputs.audio import samples_of
from tests.support.encoder_decoders import spoken
from tests.support.servers import serving

TEXT = (
    "The weather is very nice today, and I want to go for a walk in the park. "
    "After that, we can have lunch together and talk about our plans for the summer."
)
ROUNDS, CLIENTS = 5, 8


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
    torch.set_num_threads(THREADS)
    samples, processor = samples_of(spoken(work / "speech.wav", TEXT)), AutoProcessor.from_pretrained(name)
    peer, texts = AutoModelForSpeechSeq2Seq.from_pretrained(name, dtype=torch.float32), {}

    def in_transformers() -> str:
        features = processor(samples, sampling_rate=16000, return_tensors="pt").input_features
        return str(
            processor.batch_decode(peer.generate(features, language="en"), skip_special_tokens=True)[0]
        )

    ours = gb.load(gb.build(name, work / "int4", quantize="int4"), threads=THREADS)
    ways = {"transformers": in_transformers, "ours in int4": partial(ours.transcribe, samples, language="en")}

    def timed(way: str) -> list[float]:
        return [seconds(lambda: texts.update({way: ways[way]().strip()}))]

    figures = in_turns({way: partial(timed, way) for way in ways}, ROUNDS)
    rows = [
        (way, each[0], figures["transformers"][0].over(each[0]), texts[way]) for way, each in figures.items()
    ]
    print_table(
        f"{name}, {len(samples) / 16000:.0f} seconds of speech",
        ("", "seconds", "times as fast", "text"),
        rows,
    )
    served(work / "int4", work / "speech.wav")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1] if sys.argv[1:] else "openai/whisper-small", Path(scratch))
