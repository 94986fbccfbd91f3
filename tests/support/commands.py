"""Runs the `vnodeslice` command."""

import contextlib
import io
import subprocess
import sys

from vnodeslice_tools.commands import app

COMMAND = [sys.executable, "-m", "vnodeslice_tools"]


def call(*args):
    """Run the command in this process, which is fast, and return its output. Errors are raised."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        app([str(arg) for arg in args], standalone_mode=False)
    return output.getvalue()


def run(*args, **options):
    """Run the command in a subprocess, as a user does. Fail if it prints a traceback."""
    result = subprocess.run(
        [*COMMAND, *map(str, args)], capture_output=True, text=True, check=False, **options
    )
    assert "Traceback" not in result.stderr, result.stderr
    return result
