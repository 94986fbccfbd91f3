"""Runs commands as an unprivileged user, who is root only inside new namespaces.

Such a command cannot change this machine's cgroups, sysctls or mounts. Killing the one outer process ends
everything that the command started.
"""

import os
import subprocess
import sys
from pathlib import Path

from tests.cluster import programs
from tests.support import wait_for

# This is beyond the ranges that useradd and systemd hand out.
FIRST_ID = 1_900_000_000
_IDS = 70_000


def command_line(command, *, own_network, **variables):
    """Return a command that waits for `map_ids`, and then for a line on its standard input."""
    environment = [f"{name}={value}" for name, value in (programs.environment() | variables).items()]
    return [
        *("setpriv", f"--reuid={FIRST_ID}", f"--regid={FIRST_ID}", "--clear-groups"),
        *("unshare", "--user", "sh", "-c", 'read -r _ && exec "$@"', "sh"),
        # A process forgets --kill-child when it gains capabilities, so this comes after the ids are mapped.
        *("unshare", "--mount", "--pid", "--uts", "--ipc", *["--net"] * own_network),
        *("--mount-proc", "--kill-child", "env", "--ignore-environment", *environment),
        *map(str, command),
    ]


def map_ids(pid):
    def has_its_own():
        return Path(f"/proc/{pid}/ns/user").readlink() != Path("/proc/self/ns/user").readlink()

    wait_for(has_its_own, "a new user namespace, which this machine must allow to unprivileged users")
    for name in ("uid_map", "gid_map"):
        Path(f"/proc/{pid}/{name}").write_text(f"0 {FIRST_ID} {_IDS}\n")


def run(*command, log, **variables):
    """Run a command that may use this machine's network, and append its output to a log."""
    line = command_line(command, own_network=False, **variables)
    with (
        log.open("ab") as output,
        subprocess.Popen(line, stdin=subprocess.PIPE, stdout=output, stderr=output, cwd="/") as process,
    ):
        try:
            map_ids(process.pid)
            process.communicate(b"\n", timeout=1800)
        finally:
            process.kill()
    if process.returncode:
        sys.exit(f"{log.read_text()[-3000:]}\n{command[0]} failed. Its whole output is in {log}.")


def hand_over(folder):
    """Give a folder and its contents to the namespaces' root."""
    for path in (folder, *folder.rglob("*")):
        os.lchown(path, FIRST_ID, FIRST_ID)
