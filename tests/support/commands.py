"""Runs the command line as a user does, in a process of its own unless that would show nothing more."""

import io
import re
import signal
import subprocess
import sys
from contextlib import chdir, redirect_stderr, redirect_stdout

from graphbuilder.tools.cli import run_command

GRAPHBUILDER = [sys.executable, "-m", "graphbuilder"]
_OPEN_MPI_BANNER = re.compile(r"^-{74}\n.*?^-{74}\n", re.DOTALL | re.MULTILINE)


def take_ctrl_c():
    """For `preexec_fn`. Under nohup the tests ignore SIGINT, and their children would inherit that."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def run_process(words, *, timeout, **options):
    return subprocess.run(
        list(map(str, words)),
        capture_output=True,
        text=True,
        timeout=timeout,
        stdin=subprocess.DEVNULL,
        **options,
    )


def command(*arguments, launcher=(), **options):
    return run_process([*launcher, *GRAPHBUILDER, *arguments], timeout=300, **options)


def succeeds(*arguments, **options):
    done = command(*arguments, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def in_process(*arguments, cwd="."):
    with redirect_stdout(io.StringIO()) as stdout, redirect_stderr(io.StringIO()) as stderr, chdir(cwd):
        status = run_command(list(map(str, arguments)))
    return subprocess.CompletedProcess(arguments, status, stdout.getvalue(), stderr.getvalue())


def refuses(*arguments, saying, status=2, **options):
    needs_a_process = options.keys() - {"cwd"} or {"--launcher", "serve"} & set(arguments)
    done = (command if needs_a_process else in_process)(*arguments, **options)
    assert done.returncode == status, done.stdout + done.stderr
    assert saying in (done.stderr if status == 2 else done.stdout)
    assert "Traceback" not in done.stderr and "GRAPHBUILDER_DEBUG" not in done.stderr
    assert len(_OPEN_MPI_BANNER.sub("", done.stderr).splitlines()) <= 5
    return done
