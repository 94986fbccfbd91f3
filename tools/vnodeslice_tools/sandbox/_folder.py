"""A sandbox's folder: made ready without touching anything that is not the sandbox's own."""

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

LAUNCHES = "launches.json"  # also the mark by which a sandbox's folder is known
_FOLDERS = ("accounts", "bin", "data", "logs", "pki", "run")
_FILES = ("kubeconfig", "sandbox.json")


@contextlib.contextmanager
def claimed(directory: Path) -> Iterator[None]:
    """Keep every other `up` out of a folder that is free for a new sandbox."""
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
            raise SandboxError(f"a sandbox is running in {directory}; end it with `vnodeslice sandbox down`")
    elif foreign := [name for name in (*_FOLDERS, *_FILES) if os.path.lexists(directory / name)]:
        raise SandboxError(
            f"{directory} is no sandbox, yet holds {', '.join(foreign)}; choose another folder"
        )


def reset(directory: Path, programs: dict[str, Path]) -> None:
    """Clear away an earlier sandbox, and link the programs into bin/."""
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


def write_kubeconfig(path: Path, *, server: str, ca: Path, token: str, namespace: str) -> None:
    cluster = {"server": server, "certificate-authority-data": base64.b64encode(ca.read_bytes()).decode()}
    context = {"cluster": "sandbox", "user": "sandbox", "namespace": namespace}
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "sandbox", "cluster": cluster}],
        "users": [{"name": "sandbox", "user": {"token": token}}],
        "contexts": [{"name": "sandbox", "context": context}],
        "current-context": "sandbox",
    }
    write_file(path, yaml.safe_dump(config).encode(), private=True)
