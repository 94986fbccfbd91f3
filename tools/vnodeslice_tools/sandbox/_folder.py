"""Prepares a sandbox's folder, without touching any file that the sandbox did not create."""

import base64
import contextlib
import fcntl
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import yaml

from vnodeslice_certs import write_file
from vnodeslice_tools.sandbox._processes import Processes, SandboxError

LAUNCHES = "launches.json"  # this file also marks a folder as a sandbox
_FOLDERS = ("accounts", "bin", "data", "logs", "pki", "run")
_FILES = ("kubeconfig", "sandbox.json")


@contextlib.contextmanager
def claimed(directory: Path) -> Iterator[None]:
    """Lock the folder against a concurrent `up`, and check that a new sandbox may use it."""
    if directory.exists() and not directory.is_dir():
        raise SandboxError(f"{directory} is not a folder")
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SandboxError(f"another sandbox is starting in {directory}") from None
        _check_free(directory)
        yield
    finally:
        os.close(descriptor)


def _check_free(directory: Path) -> None:
    if (directory / LAUNCHES).exists():
        processes = Processes(directory)
        if any(processes.running(process.name) for process in processes.all()):
            raise SandboxError(f"a sandbox is running in {directory}; stop it with `vnodeslice sandbox down`")
    elif foreign := [name for name in (*_FOLDERS, *_FILES) if os.path.lexists(directory / name)]:
        raise SandboxError(
            f"{directory} is not a sandbox, but contains {', '.join(foreign)}; choose another folder"
        )


def reset(directory: Path, programs: dict[str, Path]) -> None:
    """Delete any earlier sandbox, and link the binaries into bin/."""
    programs = {name: path.resolve() for name, path in programs.items()}
    if inside := [str(path) for path in programs.values() if path.is_relative_to(directory / "bin")]:
        raise SandboxError(f"a new sandbox would replace {', '.join(inside)}; keep binaries elsewhere")
    (directory / LAUNCHES).write_text("[]")
    for name in _FILES:
        (directory / name).unlink(missing_ok=True)
    for name in _FOLDERS:
        if (directory / name).exists():
            shutil.rmtree(directory / name)
        (directory / name).mkdir(mode=0o700)
    for name, path in programs.items():
        (directory / "bin" / name).symlink_to(path)


def write_kubeconfig(path: Path, *, server: str, ca: Path, user: dict[str, str], namespace: str) -> None:
    cluster = {"server": server, "certificate-authority-data": base64.b64encode(ca.read_bytes()).decode()}
    context = {"cluster": "sandbox", "user": "sandbox", "namespace": namespace}
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "sandbox", "cluster": cluster}],
        "users": [{"name": "sandbox", "user": user}],
        "contexts": [{"name": "sandbox", "context": context}],
        "current-context": "sandbox",
    }
    write_file(path, yaml.safe_dump(config).encode(), private=True)
