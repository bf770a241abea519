"""One GGUF file, built by us and run by a native llama.cpp, which gguf_peer.py says how to install.

python -m benchmarks.from_gguf WORK [MODEL [QUANTIZATION]]
"""

import sys
from functools import partial
from pathlib import Path

from benchmarks import gguf_peer, peers
from benchmarks.builds import Builds
from benchmarks.common import GRAPHBUILDER, in_turns, print_machine, run_process
from benchmarks.stepping import print_rates, prompts, stepped

# A prompt's tokens, and the rounds that it gets.
ROUNDS = {128: 5, 1024: 2}


def main(work: Path, model: str = "1.7B", quantization: str = "Q4_K_M") -> None:
    print_machine()
    path = Builds(model, work).gguf(quantization)
    seconds, peak = run_process([*GRAPHBUILDER, "build", path, "-o", work / "from GGUF", "--force"])
    print(f"Built {path.name} in {seconds:.1f} s and {peak:.0f} MB")
    starts = {
        "graphbuilder": peers.ours(work / "from GGUF"),
        "llama.cpp": gguf_peer.contender(path, flash_attn=False),
        "llama.cpp, flash attention": gguf_peer.contender(path, flash_attn=True),
    }
    for length, rounds in ROUNDS.items():
        figures = in_turns({name: partial(stepped, x, prompts(length)) for name, x in starts.items()}, rounds)
        print_rates(f"Tokens a second, after a prompt of {length}", figures)


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
