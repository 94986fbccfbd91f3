"""Starts, signals and reaps the processes of a controller's replicas."""

import select
import subprocess
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, Self, cast

from vnodeslice_tools._text import log_tail
from vnodeslice_tools.errors import ToolError
from vnodeslice_tools.fleet.records import RecordReader, now
from vnodeslice_tools.history import Work
from vnodeslice_tools.sandbox._processes import environment

_EXIT_TIMEOUT_SECONDS = 60


class Replica:
    """One Python process. Its standard error goes to a log, and its other two streams are pipes to us."""

    def __init__(self, identity: str, directory: Path, arguments: list[str], env: Mapping[str, str]) -> None:
        self.identity = identity
        self.log = directory / f"{identity}.log"
        self.records = RecordReader(directory / f"{identity}.jsonl", identity)
        self.records.path.touch(exist_ok=False)
        self.exited_at: float | None = None
        with self.log.open("wb") as log:
            self.process = subprocess.Popen(
                [sys.executable, *arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                bufsize=0,
                cwd=directory,
                env=env,
                # In a process group of its own, the replica does not get the terminal's Ctrl-C. And if we
                # are killed while it is frozen, the kernel sends SIGHUP to the orphaned group.
                process_group=0,
            )
        self._reaper = threading.Thread(target=self._reap, daemon=True)
        self._reaper.start()

    def _reap(self) -> None:
        """Unfinished work counts as running until `exited_at`, so a thread notes that time at once."""
        self.process.wait()
        self.exited_at = now()

    def send(self, line: str) -> None:
        with suppress(BrokenPipeError):
            cast(IO[bytes], self.process.stdin).write(f"{line}\n".encode())

    def receive(self, timeout_seconds: float = 180) -> str:
        """Return the next line of the replica's standard output."""
        output = cast(IO[bytes], self.process.stdout)
        if not (select.select([output], [], [], timeout_seconds)[0] and (line := output.readline())):
            raise self.error(f"has exited, or printed nothing for {timeout_seconds:g} s")
        return line.decode()

    def terminate(self) -> int:
        """Send SIGTERM, wait for the process to exit, and return its exit status."""
        self.process.terminate()
        self._reaper.join(_EXIT_TIMEOUT_SECONDS)
        if self.exited_at is None:
            raise self.error(f"is still running {_EXIT_TIMEOUT_SECONDS} s after SIGTERM")
        return self.process.returncode

    def kill(self) -> None:
        self.process.kill()
        self._reaper.join(_EXIT_TIMEOUT_SECONDS)

    def error(self, what: str) -> ToolError:
        return ToolError(f"{self.identity} {what}.\n{log_tail(self.log)}")


class Fleet:
    """Replicas that keep their logs and records in one folder. Leaving the `with` block kills them all."""

    def __init__(self, directory: Path, kubeconfig: Path) -> None:
        directory.mkdir()
        self.directory = directory
        self.kubeconfig = kubeconfig
        self.replicas: dict[str, Replica] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for identity in list(self.replicas):
            self.remove(identity)

    @property
    def live(self) -> list[str]:
        return [identity for identity, replica in self.replicas.items() if replica.exited_at is None]

    def launch(self, identity: str, *arguments: object, **variables: str) -> Replica:
        """Run Python with these arguments and extra environment variables, in the fleet's folder."""
        env = environment() | {"KUBECONFIG": str(self.kubeconfig)} | variables
        self.replicas[identity] = Replica(identity, self.directory, list(map(str, arguments)), env)
        return self.replicas[identity]

    def remove(self, identity: str) -> None:
        """Kill a replica if it is still running, close its pipes, and drop its work from the history."""
        replica = self.replicas.pop(identity)
        with replica.process:
            replica.kill()

    def history(self) -> list[Work]:
        """Return the work that each replica has recorded in `<identity>.jsonl`."""
        until = now()
        return [
            work for each in self.replicas.values() for work in each.records.history(each.exited_at or until)
        ]
