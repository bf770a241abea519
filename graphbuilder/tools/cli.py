"""The command line's entry point: it runs a command, and turns its ending into an exit status."""

import atexit
import gc
import os
import sys
from pathlib import Path

from graphbuilder.tools.commands.app import app
from graphbuilder.tools.mpi import job as mpi_job
from graphbuilder.tools.mpi import launcher
from graphbuilder.tools.mpi.launcher import FAULT, REFUSAL
from graphbuilder.util.errors import Error


def _exit_status(arguments: list[str]) -> int:
    status = 0
    try:
        app(arguments, prog_name="graphbuilder")
    except launcher.Finished as finished:
        status = finished.status
    except SystemExit as stop:
        # Typer exits with 1 when stdout is closed or a prompt is aborted, and 1 means that verify found a
        # fault.
        status = REFUSAL if stop.code == FAULT else int(stop.code or 0)
    try:
        sys.stdout.flush()
    except BrokenPipeError:
        # Or Python would try again at exit, and complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return REFUSAL
    return status


def run_command(arguments: list[str]) -> int:
    """Runs a command, prints any error, and returns the exit status."""
    try:
        return _exit_status(arguments)
    except Exception as error:
        if os.environ.get("GRAPHBUILDER_DEBUG"):
            raise
        unexpected = (
            f"graphbuilder or one of its libraries failed: {type(error).__name__}: {error}\n"
            "Set GRAPHBUILDER_DEBUG=1 to see where this came from."
        )
        message = str(error) if isinstance(error, Error) else unexpected
        mpi_job.report_failure("\n".join([message, *getattr(error, "__notes__", ())]))
        return REFUSAL


def main() -> None:
    # Imports make many objects that never die. Searching them for cycles is a tenth of a short command.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    # Python gives None for a stream that the shell has closed, as with `2>&-`.
    sys.stdout, sys.stderr = (stream or Path(os.devnull).open("w") for stream in (sys.stdout, sys.stderr))  # noqa: SIM115
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="replace")
    sys.exit(run_command(sys.argv[1:]))
