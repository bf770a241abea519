"""The arguments and flags that several commands share."""

import json
from collections.abc import Mapping
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

from typer import Argument, Option

from graphbuilder.util.errors import OptionError

if TYPE_CHECKING:
    from graphbuilder.runtime.engine.sampling_params import GenerationOptions


class Launcher(StrEnum):
    THREADS = "threads"
    MPI = "mpi"


class KernelChoice(StrEnum):
    AUTO = "auto"
    NATIVE = "native"
    STOCK = "stock"


Folder = Annotated[Path, Argument(metavar="DIR", help="A build folder.")]
FolderOrFile = Annotated[Path, Argument(metavar="DIR|FILE.onnx", help="A build, or another tool's export.")]
Device = Annotated[str, Option(metavar="cpu|cuda|cuda:N|webgpu", help="Where to run.")]
Threads = Annotated[int | None, Option(help="Threads for each rank. By default the ranks share the cores.")]
Kernels = Annotated[
    KernelChoice, Option(help="native is graphbuilder's CPU kernels, and stock is onnxruntime's own.")
]
How = Annotated[
    Launcher | None, Option("--launcher", help="Run the ranks as threads (default) or processes.")
]
Hosts = Annotated[str | None, Option(metavar="A,B,...", help="The machines for --launcher mpi.")]
Timeout = Annotated[float, Option(help="Seconds that a rank may wait for another.")]
NewTokens = Annotated[int | None, Option(help="Default 256, or as many as fit.")]
Temperature = Annotated[float | None, Option(help="Sample, instead of taking the likeliest token.")]
TopK = Annotated[int | None, Option(help="Sample among this many tokens.")]
TopP = Annotated[float | None, Option(help="Sample among tokens that make up this probability.")]
Seed = Annotated[int | None, Option(help="Makes sampling repeatable.")]
System = Annotated[str | None, Option(metavar="TEXT", help="A system prompt.")]
Stop = Annotated[
    list[str] | None, Option(metavar="TEXT", help="End the answer before this text. It can be repeated.")
]
Repetition = Annotated[
    float | None, Option(metavar="X", help="Above 1, it discourages repeats. Default: the checkpoint's.")
]
Thinking = Annotated[
    bool | None, Option("--enable-thinking/--no-enable-thinking", help="For templates that ask.")
]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Html = Annotated[Path | None, Option(metavar="FILE", help="Also write a self-contained page.")]

# Those of `build`, which `plan` takes too.
Source = Annotated[
    str,
    Argument(
        help="A checkpoint's folder or Hugging Face id, model.py:NAME, an .onnx file, a spec or a preset."
    ),
]
Runtime = Annotated[
    str | None,
    Option(
        metavar="NAME", help="Export for onnxruntime-X.Y (from 1.22), genai, transformers.js or openvino."
    ),
]
Target = Annotated[
    str | None,
    Option(metavar="cpu|cuda|webgpu|portable", help="Default cpu. portable uses only standard ONNX ops."),
]
DType = Annotated[str | None, Option(metavar="fp32|fp16|bf16", help="Default fp32; fp16 for cuda.")]
Opset = Annotated[int | None, Option(metavar="17..24", help="The ONNX opset of a portable file.")]
Shapes = Annotated[str | None, Option(metavar="AXIS=N,...", help="Fix free axes, as in batch=1,seq=4.")]
Quantize = Annotated[str | None, Option(metavar="int8|int4", help="Store the weights in 8 or 4 bits.")]
Cache = Annotated[
    str | None,
    Option(
        metavar="static|growing",
        help="Default static; with --runtime, growing, which has the usual inputs.",
    ),
]
CacheDType = Annotated[str | None, Option(metavar="int8", help="Store the KV cache in 8 bits.")]
Calibrate = Annotated[
    bool, Option("--calibrate", help="Improve int4 weights on text that the model writes itself.")
]
CalibrationText = Annotated[Path | None, Option(metavar="FILE", help="Calibrate on this text instead.")]
MaxLength = Annotated[int | None, Option(help="The longest sequence, in tokens. Default: the model's own.")]
TensorRanks = Annotated[int, Option(help="Tensor parallel: ranks that split the heads, MLP and vocabulary.")]
Stages = Annotated[str, Option(metavar="N|A,B,...", help="Pipeline parallel: stages, or the layers of each.")]
UlyssesRanks = Annotated[
    int, Option(help="Sequence parallel: ranks that each attend with some of the heads.")
]
RingRanks = Annotated[int, Option(help="Sequence parallel: ranks that pass keys and values around a ring.")]
PatchRanks = Annotated[int, Option(help="Sequence parallel: ranks that each gather all keys and values.")]
Revision = Annotated[str | None, Option(metavar="R", help="A branch, tag or commit on Hugging Face.")]
Subfolder = Annotated[
    str | None, Option(metavar="D", help="The checkpoint's folder within the source or --weights.")
]
TextOnly = Annotated[bool, Option("--text-only", help="Leave out the tower of a vision-language model.")]
Adapter = Annotated[str | None, Option(metavar="PATH|ID", help="A LoRA adapter to merge in.")]
TokenInput = Annotated[
    list[str] | None, Option(metavar="NAME=VALUE", help="A build's token input: a number, or a list in JSON.")
]


def generation_options(given: Mapping[str, Any]) -> "GenerationOptions":
    """The keywords of `generate` among a command's flags. A repeatable flag that is not given is left out."""
    from graphbuilder.runtime.engine.sampling_params import GenerationOptions

    named = {
        name: value
        for name, value in given.items()
        if name in GenerationOptions.__annotations__ and value != ()
    }
    return cast(GenerationOptions, named | {"token_inputs": _token_inputs(given["token_input"])})


def _token_inputs(given: list[str] | None) -> dict[str, object] | None:
    """The values of --token-input, by name."""
    pairs = [each.partition("=") for each in given or ()]
    try:
        return {name: json.loads(value) for name, _, value in pairs} or None
    except ValueError:
        raise OptionError("--token-input is like document=0, or document=[0,0,1]") from None
