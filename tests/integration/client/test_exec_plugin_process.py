"""A member's process and its exec plugin: prompts, terminals and signals."""

import json
import os
import pty
import signal
import subprocess
import sys
import termios
from pathlib import Path

import pytest

from tests.support import wait_for
from tests.support.kubeconfigs import plugin_user, printing, script, write_kubeconfig

CLUSTER = {"server": "https://127.0.0.1:1"}  # No test here gets as far as a request.
CONTROLLER = """
from vnodeslice import Controller
Controller(ring="web", resource="v1/configmaps", reconcile=lambda request: None).run()
"""
LOAD = "from vnodeslice._kube.credentials import Credentials\ncredentials = Credentials.load()\n"


def waiting_plugin(folder):
    """It is a script around another program, and both ignore SIGTERM."""
    return f"trap '' TERM\nsleep 200 &\necho $$ $! > {folder}/pids\nprintf 'Sign in: ' >&2\nwait"


def wait_for_the_plugin_to_end(folder):
    def runs(pid):
        try:
            return Path(f"/proc/{pid}/stat").read_text().split()[2] != "Z"
        except (FileNotFoundError, ProcessLookupError):
            return False

    pids = (folder / "pids").read_text().split()
    assert len(pids) == 2
    wait_for(lambda: not any(map(runs, pids)), "the plugin and its child to end")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_the_prompt_is_shown_and_a_signal_ends_the_member_and_its_plugin(python, tmp_path, number):
    script(tmp_path, waiting_plugin(tmp_path))
    member = python(write_kubeconfig(tmp_path, CLUSTER, plugin_user()), "-c", CONTROLLER)
    wait_for(lambda: "Sign in: " in member.output(), "the prompt")
    member.send_signal(number)
    assert member.wait(30) == 0
    assert "Traceback" not in member.output()
    wait_for_the_plugin_to_end(tmp_path)


def test_a_plugin_that_is_renewing_in_the_background_ends_with_the_program(python, tmp_path):
    first = f"[ -e {tmp_path}/ran ] || {{ touch {tmp_path}/ran; {printing(token='t')}; exit; }}"
    script(tmp_path, f"{first}\n{waiting_plugin(tmp_path)}")
    # A shell starts its background jobs with SIGINT ignored.
    heed_ctrl_c = "import signal\nsignal.signal(signal.SIGINT, signal.default_int_handler)\n"
    program = f"{heed_ctrl_c}{LOAD}credentials.replace(credentials.access())\nimport time\ntime.sleep(200)"
    process = python(write_kubeconfig(tmp_path, CLUSTER, plugin_user()), "-c", program)
    wait_for(lambda: "Sign in: " in process.output(), "the prompt")
    process.send_signal(signal.SIGINT)
    process.wait(30)
    wait_for_the_plugin_to_end(tmp_path)


@pytest.fixture
def terminal():
    ends = pty.openpty()
    yield ends
    for end in ends:
        os.close(end)


def start(folder, stdin, mode, program):
    path = write_kubeconfig(folder, CLUSTER, plugin_user(interactiveMode=mode))
    env, pipe = {**os.environ, "KUBECONFIG": str(path)}, subprocess.PIPE
    return subprocess.Popen([sys.executable, "-c", program], env=env, stdin=stdin, stdout=pipe, stderr=pipe)


@pytest.mark.parametrize(
    ("mode", "on_terminal", "interactive"),
    [
        ("IfAvailable", True, True),
        ("Never", True, False),
        ("IfAvailable", False, False),
        ("Always", False, None),
    ],
)
def test_only_an_interactive_plugin_gets_standard_input(tmp_path, terminal, mode, on_terminal, interactive):
    script(tmp_path, f'read -r code\nprintf %s "$code|$KUBERNETES_EXEC_INFO" >&2\n{printing(token="t")}')
    os.write(terminal[0], b"1234\n")
    process = start(tmp_path, terminal[1] if on_terminal else subprocess.PIPE, mode, LOAD)
    stderr = process.communicate(None if on_terminal else b"1234\n", timeout=30)[1].decode()
    if interactive is None:
        assert "interactiveMode: Always, but standard input is not a terminal" in stderr
    else:
        code, info = stderr.split("|")
        assert (code, json.loads(info)["spec"]) == ("1234" * interactive, {"interactive": interactive})


def test_the_terminal_is_restored_when_a_password_prompt_is_ended(tmp_path, terminal):
    script(tmp_path, "stty -echo\nread -r password")
    process = start(tmp_path, terminal[1], "Always", CONTROLLER)
    try:
        wait_for(lambda: not termios.tcgetattr(terminal[1])[3] & termios.ECHO, "the prompt")
    finally:
        process.terminate()
        process.communicate(timeout=30)
    assert termios.tcgetattr(terminal[1])[3] & termios.ECHO
