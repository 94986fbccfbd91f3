"""Starts and stops a sandbox's processes, which outlive the command that started them.

Each process inherits a locked file, which the kernel unlocks when the process exits. A pid is signalled only
while its lock is held, and so never after the pid has been reused or the machine has rebooted.
"""

import contextlib
import fcntl
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec

from vnodeslice_certs import write_file
from vnodeslice_tools.errors import ToolError

_KILL_TIMEOUT_SECONDS = 30
_WATCHDOG = "watchdog"


class SandboxError(ToolError):
    """The sandbox cannot do what was asked."""


@dataclass(frozen=True)
class Process:
    """One entry of sandbox.json."""

    name: str
    pid: int
    port: int


@dataclass(frozen=True)
class Launch:
    """The command that starts or restarts a process."""

    name: str
    port: int
    command: list[str]


@dataclass(frozen=True)
class _SandboxJson:
    processes: list[Process]


def environment() -> dict[str, str]:
    """Return this process's environment, without proxy settings or variables that override etcd's flags."""
    kept = {
        name: value
        for name, value in os.environ.items()
        if not name.lower().endswith("_proxy") and not name.startswith(("ETCD_", "ETCDCTL_", "KUBERNETES_"))
    }
    # etcd 3.4 refuses to run on Arm without this.
    return kept | ({"ETCD_UNSUPPORTED_ARCH": "arm64"} if os.uname().machine in {"arm64", "aarch64"} else {})


class Processes:
    """The processes of one sandbox. All state is on disk, so several instances can be used at once."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._listing = directory / "sandbox.json"
        self._watchdog_pid = directory / "run" / f"{_WATCHDOG}.pid"

    def all(self) -> list[Process]:
        try:
            return msgspec.json.decode(self._listing.read_bytes(), type=_SandboxJson).processes
        except FileNotFoundError:
            return []
        except msgspec.DecodeError as error:
            raise SandboxError(f"{self._listing} is corrupt: {error}") from error

    def get(self, name: str) -> Process:
        processes = {process.name: process for process in self.all()}
        if name not in processes:
            raise SandboxError(f"the sandbox has no process {name!r}; it has {', '.join(processes)}")
        return processes[name]

    def log(self, name: str) -> Path:
        return self._directory / "logs" / f"{name}.log"

    def running(self, name: str) -> bool:
        try:
            with self._lock_file(name).open("rb") as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except FileNotFoundError:
            pass
        return False

    def start(self, launch: Launch, stdin: int = subprocess.DEVNULL) -> Process:
        with self._locked_listing(), self._spawned(launch.name, launch.command, stdin) as pid:
            process = Process(launch.name, pid, launch.port)
            listed = {each.name: each for each in self.all()} | {process.name: process}
            text = msgspec.json.format(msgspec.json.encode(_SandboxJson(list(listed.values()))))
            write_file(self._listing, text + b"\n", private=False)
        return process

    def start_watchdog(self) -> None:
        """The watchdog stops the sandbox when its pipe closes. Only this process holds the write end."""
        read_end, write_end = os.pipe()
        command = [sys.executable, "-m", "vnodeslice_tools._watchdog", str(self._directory)]
        with (
            os.fdopen(read_end, "rb"),
            self._spawned(_WATCHDOG, command, read_end, lambda: os.close(write_end)) as pid,
        ):
            self._watchdog_pid.write_text(str(pid))

    def stop_watchdog(self) -> None:
        """A leftover watchdog would eventually stop a later sandbox in the same folder."""
        if self.running(_WATCHDOG) and (pid := int(self._watchdog_pid.read_text())) != os.getpid():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
            self._await_exit([_WATCHDOG], _KILL_TIMEOUT_SECONDS)

    @contextlib.contextmanager
    def _spawned(
        self, name: str, command: list[str], stdin: int, ended: Callable[[], None] = lambda: None
    ) -> Iterator[int]:
        """Start a process. The `with` block must save its pid. If that fails, the process is killed."""
        if self.running(name):
            raise SandboxError(f"{name} is already running")
        with self.log(name).open("ab") as log, self._lock_file(name).open("wb") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            child = subprocess.Popen(
                command,
                stdin=stdin,
                stdout=log,
                stderr=log,
                cwd=self._directory / "run",
                env=environment(),
                pass_fds=[lock.fileno()],
                start_new_session=True,
            )

        def reap() -> None:
            child.wait()
            ended()

        try:
            threading.Thread(target=reap, name=f"reap-{name}", daemon=True).start()
            yield child.pid
        except BaseException:
            child.kill()
            raise

    def stop(self, names: list[str], grace_seconds: float) -> None:
        """Send SIGTERM, then SIGKILL after the grace period. Paused processes are resumed first."""
        if grace_seconds:
            self._signal(names, signal.SIGTERM)
            self._signal(names, signal.SIGCONT)
            self._await_exit(names, grace_seconds)
        self._signal(names, signal.SIGKILL)
        if left := self._await_exit(names, _KILL_TIMEOUT_SECONDS):
            raise SandboxError(f"{', '.join(left)} did not exit on SIGKILL")

    def _signal(self, names: list[str], number: int) -> None:
        for name in names:
            # Hold the lock, because a process that is just starting is not yet listed with its new pid.
            with self._locked_listing(), contextlib.suppress(ProcessLookupError):
                if self.running(name):
                    os.kill(self.get(name).pid, number)

    def _await_exit(self, names: list[str], seconds: float) -> list[str]:
        deadline = time.monotonic() + seconds
        while (left := [name for name in names if self.running(name)]) and time.monotonic() < deadline:
            time.sleep(0.02)
        return left

    def _lock_file(self, name: str) -> Path:
        return self._directory / "run" / f"{name}.lock"

    @contextlib.contextmanager
    def _locked_listing(self) -> Iterator[None]:
        with self._lock_file("sandbox.json").open("wb") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield
