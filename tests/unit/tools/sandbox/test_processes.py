"""Tests how the sandbox tracks and stops processes."""

import os
import signal
import subprocess
import sys

import pytest

from tests.support import wait_for
from vnodeslice_tools.sandbox._processes import Launch, Processes


@pytest.fixture
def processes(tmp_path):
    (tmp_path / "logs").mkdir()
    (tmp_path / "run").mkdir()
    return Processes(tmp_path)


IDLE = [sys.executable, "-c", "import signal; signal.pause()"]


def test_a_reused_pid_is_not_signalled(processes, tmp_path):
    ours = processes.start(Launch("p", 1, IDLE))
    os.kill(ours.pid, signal.SIGKILL)
    wait_for(lambda: not processes.running("p"), "the process to exit")
    with subprocess.Popen(IDLE) as other:
        listing = tmp_path / "sandbox.json"
        listing.write_text(listing.read_text().replace(str(ours.pid), str(other.pid)))
        processes.stop(["p"], grace_seconds=1)
        other.send_signal(signal.SIGUSR1)
    assert other.returncode == -signal.SIGUSR1


def test_a_paused_process_is_stopped_too(processes):
    os.kill(processes.start(Launch("p", 1, IDLE)).pid, signal.SIGSTOP)
    assert processes.running("p")
    processes.stop(["p"], grace_seconds=5)
    assert not processes.running("p")
