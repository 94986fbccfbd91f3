"""Starts the load generator processes of a run, and sends them commands."""

import contextlib
import math
import multiprocessing
import resource
import subprocess
import sys
from collections.abc import Callable, Iterable
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, Self, TypeVar, TypeVarTuple

from vnodeslice_tools.errors import ToolError
from vnodeslice_tools.load.generator import Generator
from vnodeslice_tools.load.generator_setup import Setup
from vnodeslice_tools.load.scenario import DesiredState
from vnodeslice_tools.load.targets import Target

_Arguments = TypeVarTuple("_Arguments")
_Result = TypeVar("_Result")

_REPLY_SECONDS = 120
_CONNECTIONS_PER_PROCESS = 16_000
_SPARE_FILES = 800
_MEMBERS_WITH_INFORMERS_PER_PROCESS = 16
_MAX_PROCESSES = 64


class _Worker(NamedTuple):
    process: subprocess.Popen[bytes]
    connection: "Connection[Any, Any]"


class WorkerPool:
    """A context manager. Members run in separate processes, so that other work cannot delay a heartbeat."""

    def __init__(self, states: Iterable[DesiredState]) -> None:
        files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        connections = _CONNECTIONS_PER_PROCESS
        if files != resource.RLIM_INFINITY:
            connections = min(connections, max(100, files - _SPARE_FILES))
        self._counts = {"members": 0, "newcomers": 0, "traffic": 1}
        for state in states:
            per_process = _MEMBERS_WITH_INFORMERS_PER_PROCESS if state.objects else connections // 3
            needed = {
                "members": state.all_members / per_process,
                "newcomers": state.newcomers / per_process,
                "traffic": state.watchers / connections,
            }
            self._counts = {role: max(count, math.ceil(needed[role])) for role, count in self._counts.items()}
        if (total := sum(self._counts.values())) > _MAX_PROCESSES:
            raise ToolError(
                f"this scenario needs {total} generator processes, but the limit is {_MAX_PROCESSES}. "
                f"One process holds {connections // 3} members (the limit on open files is {files}), or "
                f"{_MEMBERS_WITH_INFORMERS_PER_PROCESS} members that watch objects"
            )
        self._workers: dict[str, _Worker] = {}

    def __enter__(self) -> Self:
        program = [sys.executable, "-c", "from vnodeslice_tools.load.generator import main; main()"]
        for role, count in self._counts.items():
            for index in range(count):
                ours, theirs = multiprocessing.Pipe()
                with theirs:
                    # In its own session, a worker does not get Ctrl-C, and this process stops it instead.
                    # Linux also shares out the CPU by session, so one busy worker cannot starve another.
                    process = subprocess.Popen(program, stdin=theirs.fileno(), start_new_session=True)
                self._workers[f"{role}-{index}"] = _Worker(process, ours)
        return self

    def __exit__(self, *_: object) -> None:
        while self._workers:
            process, connection = self._workers.popitem()[1]
            with connection, process:
                process.kill()

    def pids(self) -> dict[str, int]:
        return {f"generator {name}": worker.process.pid for name, worker in self._workers.items()}

    def set_up(self, target: Target) -> None:
        for name in self._workers:
            role, _, index = name.partition("-")
            setup = Setup(
                members=role != "traffic",
                newcomers=role == "newcomers",
                index=int(index),
                count=self._counts[role],
                login=target.traffic if role == "traffic" else target.members,
                cluster=target.admin,
                namespace=target.namespace,
                label=target.label,
            )
            self._send(name, setup)

    def broadcast(
        self, command: Callable[[Generator, *_Arguments], _Result], *arguments: *_Arguments
    ) -> list[_Result]:
        """Call a function of generator.py in every process, and return the results."""
        for name in self._workers:
            self._send(name, (command, arguments))
        return [self._receive(name) for name in self._workers]

    def _send(self, name: str, message: object) -> None:
        with contextlib.suppress(ConnectionError):  # _receive reports a worker that has exited
            self._workers[name].connection.send(message)

    def _receive(self, name: str) -> Any:
        connection = self._workers[name].connection
        with contextlib.suppress(EOFError, OSError):
            if connection.poll(_REPLY_SECONDS):
                result, error = connection.recv()
                if error:
                    raise ToolError(f"cannot generate the load: {error}")
                return result
        raise ToolError(f"the generator process {name} has exited or is not responding")
