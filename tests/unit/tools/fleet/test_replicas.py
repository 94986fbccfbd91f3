"""Starting, stopping and talking to the processes of a fleet."""

import signal

import pytest

from tests.support import wait_for
from vnodeslice_tools.errors import ToolError
from vnodeslice_tools.fleet.records import Recorder
from vnodeslice_tools.fleet.replicas import Fleet

ECHO = "import os, sys\nfor line in sys.stdin: print(os.environ[line.strip()], flush=True)"


@pytest.fixture
def fleet(tmp_path):
    with Fleet(tmp_path / "fleet", tmp_path / "kubeconfig") as fleet:
        yield fleet


def test_a_replica_gets_the_kubeconfig_and_its_own_variables(fleet):
    replica = fleet.launch("a", "-c", ECHO, COLOUR="red")
    replica.send("KUBECONFIG")
    replica.send("COLOUR")
    assert [replica.receive(), replica.receive()] == [f"{fleet.kubeconfig}\n", "red\n"]
    assert replica.terminate() == -signal.SIGTERM
    assert fleet.live == []


def test_a_replica_that_exits_is_noticed_and_its_log_is_shown(fleet):
    replica = fleet.launch("a", "-c", "raise SystemExit('no such ring')")
    wait_for(lambda: not fleet.live, "the replica to exit")
    replica.send("nobody reads this")
    with pytest.raises(ToolError, match=r"(?s)a has exited.*no such ring"):
        replica.receive()


def test_the_wait_for_a_line_is_bounded(fleet):
    with pytest.raises(ToolError, match="printed nothing for 0 s"):
        fleet.launch("a", "-c", ECHO).receive(timeout_seconds=0)


def test_unfinished_work_ends_when_its_replica_is_killed(fleet):
    replica = fleet.launch("a", "-c", ECHO)
    Recorder(replica.records.path).began("ns/key", 7, 1)
    replica.kill()
    (work,) = fleet.history()
    assert (work.member, work.end, work.finished) == ("a", replica.exited_at, False)


def test_leaving_the_block_kills_every_replica_even_a_frozen_one(tmp_path):
    with Fleet(tmp_path / "fleet", tmp_path / "kubeconfig") as fleet:
        replicas = [fleet.launch(identity, "-c", ECHO) for identity in "ab"]
        replicas[0].process.send_signal(signal.SIGSTOP)
    assert [replica.process.returncode for replica in replicas] == [-signal.SIGKILL] * 2
