"""`vnodeslice demo`, run as a user runs it."""

import json
import os
import signal
import subprocess

from tests.support import wait_for
from tests.support.commands import COMMAND, run


def processes_in(folder):
    listing = subprocess.run(["ps", "-eww", "-o", "args"], capture_output=True, text=True, check=True).stdout
    return [line for line in listing.splitlines() if str(folder) in line]


def test_the_demo_prints_its_summary_and_leaves_nothing_behind(tmp_path):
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
            # The balancer's command line lacks the folder. Those of the watchdog and a replica have it.
            assert len(processes_in(tmp_path)) == 6
            os.killpg(demo.pid, signal.SIGINT)
            wait_for(lambda: len(processes_in(tmp_path)) < 6, "the cleanup to begin")
            demo.send_signal(signal.SIGINT)
            assert (demo.communicate(timeout=60)[1], demo.returncode) == (b"", 130)
        finally:
            demo.terminate()
    assert (list(tmp_path.iterdir()), processes_in(tmp_path)) == ([], [])
