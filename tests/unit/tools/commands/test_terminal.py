import subprocess
import sys

import pytest

PROGRAM = """
import signal, threading, weakref
from vnodeslice_tools.commands.terminal import clean_up_on_signals

def terminate(*_):
    signal.raise_signal(signal.SIGTERM)

class Finalized:
    __del__ = terminate

class Plain:
    pass

class Broken:
    def __del__(self):
        raise ValueError("a broken finalizer")

with clean_up_on_signals():
    try:
        {statement}
        threading.Event().wait(60)
    finally:
        terminate()
        print("cleaned up")
"""


def run(statement):
    command = [sys.executable, "-c", PROGRAM.format(statement=statement)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


@pytest.mark.parametrize("statement", ["terminate()", "Finalized()", "weakref.finalize(Plain(), terminate)"])
def test_a_signal_unwinds_the_block_wherever_it_arrives_and_a_second_is_ignored(statement):
    result = run(statement)
    assert (result.returncode, result.stdout, result.stderr) == (143, "cleaned up\n", "")


def test_another_error_in_a_finalizer_is_still_printed():
    assert "ValueError: a broken finalizer" in run("Broken(); terminate()").stderr
