"""Records CPU profiles of the server replicas with py-spy."""

import contextlib
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

from vnodeslice_tools.errors import ToolError

_WRITE_SECONDS = 20


def find_profiler() -> str:
    if program := shutil.which("py-spy") or shutil.which("py-spy", path=Path(sys.executable).parent):
        return program
    raise ToolError(f"--profile needs py-spy. To install it: {sys.executable} -m pip install py-spy")


@contextlib.contextmanager
def profiled(program: str | None, pids: Mapping[str, int], stem: Path) -> Iterator[None]:
    """Write STEM-NAME.folded for each process, in the format that flame graph tools read."""
    recorders = {}
    try:
        for name, pid in pids.items() if program else ():
            output = stem.with_name(f"{stem.name}-{name}.folded")
            options = ["--nonblocking", "--gil", "--format=raw", f"--pid={pid}", f"--output={output}"]
            recorders[output] = subprocess.Popen(
                [str(program), "record", *options],
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                text=True,
            )
        yield
    finally:
        for recorder in recorders.values():
            recorder.send_signal(signal.SIGINT)
        for output, recorder in recorders.items():
            try:
                stderr = recorder.communicate(timeout=_WRITE_SECONDS)[1].strip()
            except subprocess.TimeoutExpired:
                recorder.kill()
                stderr = f"it did not exit. {recorder.communicate()[1]}"
            if not output.exists():
                print(f"warning: py-spy wrote no {output.name}: {stderr[:400]!r}", file=sys.stderr)
