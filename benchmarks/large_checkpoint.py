"""The memory that building and verifying take for a checkpoint of more than 4 GB. It needs 14 GB of disk."""

import tempfile
from pathlib import Path

from benchmarks.checkpoints import write_random_llama
from benchmarks.common import GRAPHBUILDER, print_machine, print_table, run_process


def main(work: Path) -> None:
    print_machine()
    checkpoint = write_random_llama(
        work / "checkpoint",
        hidden_size=4096,
        intermediate_size=14336,
        num_attention_heads=32,
        num_key_value_heads=8,
        num_hidden_layers=9,
        vocab_size=32000,
    )
    size = sum(path.stat().st_size for path in checkpoint.glob("*.safetensors"))
    commands = {"build": ["build", checkpoint, "-o", work / "out"], "verify": ["verify", work / "out"]}
    rows = [
        (name, *map(round, run_process([*GRAPHBUILDER, *arguments]))) for name, arguments in commands.items()
    ]
    print_table(f"A {size / 1e9:.1f} GB bf16 checkpoint, to fp32", ("", "seconds", "peak MB"), rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
