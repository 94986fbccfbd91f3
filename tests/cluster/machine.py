"""Starts and stops the node, and runs commands inside its namespaces."""

import os
import shutil
import subprocess
from pathlib import Path

from tests.cluster import images, namespaces, programs
from tests.support import wait_for
from vnodeslice_tools._text import log_tail
from vnodeslice_tools.sandbox._processes import Launch, Processes

FOLDER = programs.CACHE / "node"
# The node sees this folder as /var/lib.
VAR_LIB = FOLDER / "lib"
KUBECONFIG = VAR_LIB / "node/super-admin.conf"
_NAME = "node"
_processes = Processes(FOLDER)


def is_running():
    return _processes.running(_NAME)


def start(*, keep):
    """Start a new node. Unless it is kept, it ends when this process does, even by SIGKILL."""
    shutil.rmtree(FOLDER, ignore_errors=True)
    shutil.copytree(Path(__file__).parent / "node", VAR_LIB / "node")
    for name in ("run", "logs", "log"):
        (FOLDER / name).mkdir()
    namespaces.hand_over(FOLDER)
    # The folder holds the administrator's key.
    FOLDER.chmod(0o700)
    arguments = [FOLDER, programs.conda("cni-plugins") / "lib/cni", programs.KUBERNETES]
    arguments += ["sleep", "infinity"] if keep else ["cat"]
    line = namespaces.command_line(["bash", VAR_LIB / "node/init.sh", *arguments], own_network=True)
    # The write end stays open until this process ends.
    read_end, write_end = os.pipe()
    namespaces.map_ids(_processes.start(Launch(_NAME, 0, line), read_end).pid)
    os.write(write_end, b"\n")

    def has_started():
        assert is_running(), (
            f"the node has ended; its logs are in {FOLDER}\n{log_tail(_processes.log(_NAME))}"
        )
        return (VAR_LIB / "node/started").exists()

    wait_for(has_started, f"the node to start; its logs are in {FOLDER}", timeout=300)


def stop():
    """End every process of the node, and delete all but its logs."""
    if is_running():
        _processes.stop([_NAME], grace_seconds=0)
    shutil.rmtree(VAR_LIB, ignore_errors=True)


def load_images():
    for image in images.BUILT:
        run("ctr", "--namespace=k8s.io", "images", "import", images.archive(image))
    run("ctr", "--namespace=k8s.io", "images", "tag", "--force", images.SERVER, images.NEXT_SERVER)


def run(*command, stdin=""):
    """Run a command as the node's root, inside all its namespaces, and return its output."""
    inside = ["nsenter", f"--target={_first_process()}", "--all", *command]
    return programs.output(inside, env=programs.environment(), input=stdin)


def in_network(*command):
    """Return a command that runs in the node's network, from which no packet can leave."""
    return ["nsenter", f"--target={_first_process()}", "--net", *map(str, command)]


def is_in_network():
    theirs = is_running() and Path(f"/proc/{_first_process()}/ns/net").readlink()
    return theirs == Path("/proc/self/ns/net").readlink()


def _first_process():
    assert is_running(), "the node is not running"
    outer = _processes.get(_NAME).pid
    return int(subprocess.check_output(["pgrep", "--parent", str(outer)]))
