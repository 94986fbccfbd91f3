"""Running the `vnodeslice` command."""

import contextlib
import io
import subprocess
import sys

from vnodeslice_tools.commands import app

COMMAND = [sys.executable, "-m", "vnodeslice_tools"]


def call(*args):
    """Run it in this process, which is quick, and return what it printed. Its errors are raised."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        app([str(arg) for arg in args], standalone_mode=False)
    return output.getvalue()


def run(*args, **options):
    """Run it as a user does. However it ends, it must show no traceback."""
    result = subprocess.run(
        [*COMMAND, *map(str, args)], capture_output=True, text=True, check=False, **options
    )
    assert "Traceback" not in result.stderr, result.stderr
    return result
