"""Seconds to SmolVLM's first token about a photo, in int8, beside transformers in fp32 and llama.cpp.

    python -m benchmarks.pictures WORK

It needs llama.cpp as gguf_peer.py says, which runs Q8_0. OpenVINO GenAI does not load this model.
"""

import itertools
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import transformers
from PIL import Image

import graphbuilder as gb
from benchmarks import gguf_peer
from benchmarks.common import THREADS, in_turns, print_machine, print_table, seconds
from tests.gguf import peer
from tests.support.files import download
from tests.support.pictures import SMOLVLM, data_url, inputs_for, picture, turn

QUESTION, ROUNDS = "What is in this picture?", 2
SIZES = (1600, 800), (900, 200)
Ask = Callable[[Image.Image], object]
_seeds = itertools.count()


def in_transformers() -> Ask:
    torch.set_num_threads(THREADS)
    processor = transformers.AutoProcessor.from_pretrained(source := download(SMOLVLM))
    model = transformers.AutoModelForImageTextToText.from_pretrained(source, dtype=torch.float32)
    return lambda image: model.generate(**inputs_for(processor, [turn(image, QUESTION)]), max_new_tokens=1)


def in_llama_cpp(work: Path, *, flash_attn: bool) -> Ask:
    for name, flags in (("smolvlm.gguf", []), ("mmproj.gguf", ["--mmproj"])):
        if not (work / name).exists():
            peer.convert(download(SMOLVLM), work / name, "--outtype", "q8_0", *flags)
    handler = gguf_peer.llama_cpp.llama_chat_format.MTMDChatHandler(
        str(work / "mmproj.gguf"), verbose=False, use_gpu=False
    )
    model = gguf_peer.opened(work / "smolvlm.gguf", chat_handler=handler, flash_attn=flash_attn)

    def ask(image: Image.Image) -> object:
        parts = [{"type": "image_url", "image_url": data_url(image)}, {"type": "text", "text": QUESTION}]
        return model.create_chat_completion([{"role": "user", "content": parts}], max_tokens=1)

    return ask


def first_token(ask: Ask, size: tuple[int, int]) -> list[float]:
    """Each picture is new, so that nothing of it is cached."""
    return [seconds(partial(ask, picture(*size, next(_seeds))))]


def main(work: Path) -> None:
    print_machine()
    ours = gb.load(gb.build(SMOLVLM, work / "ours", quantize="int8", force=True), threads=THREADS)
    ways = {
        "graphbuilder": lambda image: ours.generate([turn(image, QUESTION)], max_new_tokens=1),
        "transformers": in_transformers(),
        "llama.cpp": in_llama_cpp(work, flash_attn=False),
        "llama.cpp, flash attention": in_llama_cpp(work, flash_attn=True),
    }
    for size in SIZES:
        figures = in_turns({name: partial(first_token, ask, size) for name, ask in ways.items()}, ROUNDS)
        rows = [(name, each[0], each[0].over(figures["graphbuilder"][0])) for name, each in figures.items()]
        print_table("{} x {} pixels".format(*size), ("", "seconds", "times ours"), rows)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
