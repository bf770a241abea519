"""The arguments and flags that several commands share."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option


class Launcher(StrEnum):
    THREADS = "threads"
    MPI = "mpi"


Folder = Annotated[Path, Argument(metavar="DIR", help="A build folder.")]
FolderOrFile = Annotated[Path, Argument(metavar="DIR|FILE.onnx", help="A build, or another tool's export.")]
Device = Annotated[str, Option(metavar="cpu|cuda|cuda:N", help="Where to run.")]
Threads = Annotated[int | None, Option(help="Threads for each rank. By default the ranks share the cores.")]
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
