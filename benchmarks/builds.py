"""SmolLM2 and GPT-2 as each tool builds them."""

from collections.abc import Sequence
from pathlib import Path

from benchmarks.common import GRAPHBUILDER, LARGER_SMOLLM, SMOLLM, run_process
from tests.gguf import peer
from tests.support.files import download
from tests.support.peers import genai_command

MODELS = {"135M": SMOLLM, "1.7B": LARGER_SMOLLM, "gpt2": "openai-community/gpt2"}
OURS = {
    "fp32": [],
    "int4": ["--quantize", "int4"],
    "int4 calibrated": ["--quantize", "int4", "--calibrate"],
    "int8": ["--quantize", "int8"],
    "int4, int8 cache": ["--quantize", "int4", "--cache-dtype", "int8"],
}


class Builds:
    """One model's builds, which are kept in `work` and used again."""

    def __init__(self, model: str, work: Path) -> None:
        self.model, self.checkpoint, self._work = model, download(MODELS[model]), work

    def get(self, name: str) -> Path:
        """The folder of one of OURS, or of "genai PRECISION"."""
        folder = self._work / f"{self.model} {name}"
        if not (folder / "model.onnx").exists():
            seconds, peak = run_process(self._command(name, folder))
            print(f"Built {folder.name} in {seconds:.1f} s and {peak:.0f} MB", flush=True)
        return folder

    def gguf(self, quantization: str) -> Path:
        """The model as llama.cpp converts and quantizes it."""
        if not (path := self._work / f"{self.model}-{quantization}.gguf").exists():
            halves = peer.convert(self.checkpoint, path.with_suffix(".f16"), "--outtype", "f16")
            peer.quantize(halves, path, quantization)
            halves.unlink()
        return path

    def _command(self, name: str, folder: Path) -> Sequence[object]:
        if name in OURS:
            return [*GRAPHBUILDER, "build", self.checkpoint, "-o", folder, *OURS[name]]
        return genai_command(self.checkpoint, folder, name.removeprefix("genai "))
