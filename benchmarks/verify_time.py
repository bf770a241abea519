"""How long `verify` takes on SmolLM2-135M, beside running its tokens in transformers in a fresh process."""

import sys
import tempfile
from functools import partial
from pathlib import Path

import graphbuilder as gb
from benchmarks.common import GRAPHBUILDER, SMOLLM, in_turns, print_machine, print_table, run_process
from graphbuilder.core.source import read_text_files
from graphbuilder.verification.instruments.samples import SHORT_TOKENS, natural_text
from tests.support.files import download

# One pass over the tokens, where `verify` makes many.
_PEER = """
import sys, torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
with torch.no_grad():
    model(torch.tensor([[int(token) for token in sys.argv[2:]]]))
"""


def main(work: Path) -> None:
    print_machine()
    checkpoint = download(SMOLLM)
    tokens = natural_text(read_text_files(gb.build(checkpoint, work)), sys.maxsize)[:SHORT_TOKENS]
    commands = {
        "ours": [*GRAPHBUILDER, "verify", work],
        "peer": [sys.executable, "-c", _PEER, checkpoint, *tokens],
    }
    (mine, _), (theirs, _) = in_turns(
        {name: partial(run_process, c) for name, c in commands.items()}, 3
    ).values()
    print_table("Seconds", ("verify", "transformers", "ratio"), [(mine, theirs, mine.over(theirs))])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
