import json
import os
import signal
import subprocess
from pathlib import Path

import pytest

from tests.support import wait_for
from tests.support.commands import COMMAND, run
from vnodeslice_tools.demo.records import Reader, Recorder
from vnodeslice_tools.demo.story import Kill, conclude
from vnodeslice_tools.errors import ToolError
from vnodeslice_tools.history import Settled, Work, check


def processes_in(folder):
    listing = subprocess.run(["ps", "-eww", "-o", "args"], capture_output=True, text=True, check=True).stdout
    return [line for line in listing.splitlines() if str(folder) in line]


def test_the_demo_runs_to_its_figures_and_leaves_nothing(tmp_path):
    result = run("demo", "--objects", 100, env=os.environ | {"TMPDIR": str(tmp_path)})
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("$ kubectl get rings,members") == result.stdout.count("(5 of 256 rows)") == 4
    figures = {
        line[:15].strip(): line[15:] for line in result.stdout.partition("own records")[2].splitlines()
    }
    assert (figures["keys covered"], figures["overlaps"]) == ("100 of 100", "0")
    assert {"handoff pause", "failover time"} <= figures.keys()
    assert "sandbox up --dir" in result.stdout
    assert (list(tmp_path.iterdir()), processes_in(tmp_path)) == ([], [])


def test_ctrl_c_cleans_up_even_when_pressed_again(tmp_path):
    with subprocess.Popen(
        [*COMMAND, "demo", "--objects", "10"],
        env=os.environ | {"TMPDIR": str(tmp_path)},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        start_new_session=True,
        # A shell starts its background jobs with SIGINT ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # noqa: PLW1509
    ) as demo:
        try:
            wait_for(
                lambda: any(p.stat().st_size for p in tmp_path.glob("*/run/*/*.jsonl")),
                "a replica's work",
                150,
            )
            (listing,) = tmp_path.glob("*/sandbox.json")
            assert len(json.loads(listing.read_text())["processes"]) == 5
            assert len(processes_in(tmp_path)) == 6  # less the balancer, plus a watchdog and a replica
            os.killpg(demo.pid, signal.SIGINT)
            wait_for(lambda: len(processes_in(tmp_path)) < 6, "the cleaning up to begin")
            demo.send_signal(signal.SIGINT)
            assert (demo.communicate(timeout=60)[1], demo.returncode) == (b"", 130)
        finally:
            demo.terminate()
    assert (list(tmp_path.iterdir()), processes_in(tmp_path)) == ([], [])


def conclusion(history, versions):
    owners = dict.fromkeys(versions, "c")
    conclude(list(versions), history, check(history, settled=Settled(versions, owners, {})), [Kill("b", 5)])


def test_the_figures_tell_a_handoff_from_a_failover(capsys):
    conclusion(
        [Work("k", "a", 1, 0, 1), Work("k", "b", 2, 1.25, 5), Work("k", "c", 3, 12, 13, read=1)], {"k": 1}
    )
    shown = capsys.readouterr().out
    assert "median 250 ms, p99 250 ms, in 1 moves" in shown
    assert "7.0 s from the kill" in shown


@pytest.mark.parametrize(
    ("history", "figure"),
    [
        ([Work("k", "a", 1, 0, 2), Work("k", "c", 2, 1, 3, read=1)], "overlaps       1"),
        ([], "keys covered   0 of 1"),
    ],
)
def test_an_overlap_or_a_forgotten_key_fails_the_demo(capsys, history, figure):
    with pytest.raises(ToolError, match="the promise was broken"):
        conclusion(history, {"k": 1})
    assert figure in capsys.readouterr().out


def test_a_killed_replicas_work_lasts_until_its_death(tmp_path: Path):
    path = tmp_path / "a.jsonl"
    recorder = Recorder(path)
    done = recorder.began("done", 7, 1)
    recorder.began("cut-off", 7, 1)
    recorder.wrote(done, 0.0, 2)
    recorder.ended(done, finished=True)
    with path.open("a") as file:
        file.write('["ended",1,')
    first, second = Reader(path, "a").history(until=1e12)
    assert (first.key, first.finished, first.writes[0].version) == ("done", True, 2)
    assert (second.key, second.finished, second.end) == ("cut-off", False, 1e12)
