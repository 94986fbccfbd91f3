"""Runs the shell steps of docs/operations/runbooks.md, as they stand there, on a sandbox."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from tests.support import wait_for
from vnodeslice_tools.sandbox import Sandbox
from vnodeslice_tools.sandbox._processes import environment

ROOT = Path(__file__).parents[3]
PAGES = "".join(page.read_text() for page in sorted((ROOT / "docs" / "operations").glob("*.md")))


def section(heading):
    return re.search(rf"^#+ {re.escape(heading)}\n(.*?)(?=^#+ |\Z)", PAGES, re.M | re.S)[1]


def steps(heading):
    return re.search(r"^```sh\n(.*?)^```", section(heading), re.M | re.S)[1]


def named(sandbox, prefix):
    return [process.name for process in sandbox.processes() if process.name.startswith(prefix)]


def command_line(sandbox, name):
    launches = json.loads((sandbox.directory / "launches.json").read_text())
    return next(launch["command"] for launch in launches if launch["name"] == name)


def flags(command):
    return dict(flag.split("=", 1) for flag in command if flag.startswith("--"))


def run_steps(heading, sandbox, directory, **variables):
    """Run the steps under a heading, and return what they printed."""
    path = f"{sandbox.directory / 'bin'}{os.pathsep}{os.environ['PATH']}"
    result = subprocess.run(
        ["bash", "-c", _set_up(sandbox) + steps(heading)],
        cwd=directory,
        env=environment() | {"PATH": path} | {name: str(value) for name, value in variables.items()},
        input="",
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout + result.stderr


def start_empty(directory, name):
    """Start an empty etcd member with the runbook's setting. Like a pod, it starts before it is added."""
    sandbox, listing = Sandbox.open(directory), Path(directory) / "launches.json"
    sandbox.stop(name, grace_seconds=0)
    for flag in ("--data-dir", "--wal-dir"):
        shutil.rmtree(flags(command_line(sandbox, name))[flag], ignore_errors=True)
    launches = json.loads(listing.read_text())
    setting = re.search(r"--from-literal=(\S+)", steps("Set up the shell"))[1]
    next(launch for launch in launches if launch["name"] == name)["command"][:0] = ["env", setting]
    listing.write_text(json.dumps(launches))
    sandbox.restart(name, wait=False)
    wait_for(lambda: not sandbox.running(name), "a member that has not been added to exit")


def _set_up(sandbox):
    """Return a sandbox's version of the shell functions that "Set up the shell" defines for pods."""
    members, servers = named(sandbox, "etcd-"), named(sandbox, "server-")

    def by_member(function, flag):
        cases = (f"{m}) echo {shlex.quote(flags(command_line(sandbox, m))[flag])};;" for m in members)
        return f'{function}() {{ case "$1" in {" ".join(cases)} esac; }}'

    def in_python(function, calls):
        code = f"from {__name__} import *; s = Sandbox.open({str(sandbox.directory)!r})"
        command = ["env", f"PYTHONPATH={ROOT}", sys.executable, "-c", "; ".join([code, *calls])]
        return f'{function}() {{ {shlex.join(command)} "$@"; }}'

    def starts(names):
        return [f"s.restart({name!r}, wait={name == names[-1]})" for name in names]

    pki = sandbox.pki
    tls = [
        f"ETCDCTL_CACERT={pki.etcd_ca.certificate}",
        f"ETCDCTL_CERT={pki.etcd.certificate}",
        f"ETCDCTL_KEY={pki.etcd.key}",
    ]
    return "\n".join(
        [
            f"MEMBERS=({' '.join(members)})",
            f'vnodeslice() {{ {shlex.quote(sys.executable)} -m vnodeslice_tools "$@"; }}',
            by_member("data_dir", "--data-dir"),
            by_member("wal_dir", "--wal-dir"),
            by_member("peer_url", "--initial-advertise-peer-urls"),
            by_member("client_url", "--advertise-client-urls"),
            f'ctl() {{ env ETCDCTL_ENDPOINTS="$(client_url "$1")" {shlex.join(tls)} etcdctl "${{@:2}}"; }}',
            'on() { "${@:2}"; }',
            'save_snapshot() { ctl "$1" snapshot save "$2"; }',
            in_python("stop_servers", [f"s.stop({name!r})" for name in servers]),
            in_python("stop_etcd", [f"s.stop({name!r}, grace_seconds=0)" for name in members]),
            in_python("start_etcd", starts(members)),
            in_python("start_servers", starts(servers)),
            in_python("start_empty", ["start_empty(s.directory, sys.argv[1])"]),
            in_python("await_joined", ["s.restart(sys.argv[1])"]),
            "",
        ]
    )
