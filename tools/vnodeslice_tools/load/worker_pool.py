"""Starts the load generator processes of a run, and sends them commands."""

import contextlib
import math
import resource
import select
import subprocess
import sys
from collections.abc import Iterable
from typing import IO, Self, cast

import msgspec

from vnodeslice_tools.errors import ToolError
from vnodeslice_tools.load.messages import Command, Reply, Setup
from vnodeslice_tools.load.scenario import DesiredState
from vnodeslice_tools.load.targets import Target

_REPLY_SECONDS = 120
_CONNECTIONS_PER_PROCESS = 16_000
_SPARE_FILES = 800
_MEMBERS_WITH_INFORMERS_PER_PROCESS = 16
_MAX_PROCESSES = 64


class WorkerPool:
    """A context manager. Members run in separate processes, so that a slow list cannot delay a heartbeat."""

    def __init__(self, states: Iterable[DesiredState]) -> None:
        files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        connections = _CONNECTIONS_PER_PROCESS
        if files != resource.RLIM_INFINITY:
            connections = min(connections, max(100, files - _SPARE_FILES))
        self._counts = {"members": 0, "traffic": 1}
        for state in states:
            members = state.rings * state.members
            per_process = _MEMBERS_WITH_INFORMERS_PER_PROCESS if state.objects else connections // 3
            for role, count in (
                ("members", members / per_process),
                ("traffic", state.watchers / connections),
            ):
                self._counts[role] = max(self._counts[role], math.ceil(count))
        if (total := sum(self._counts.values())) > _MAX_PROCESSES:
            raise ToolError(
                f"this scenario needs {total} generator processes, but the limit is {_MAX_PROCESSES}. "
                f"One process holds {connections // 3} members (the limit on open files is {files}), or "
                f"{_MEMBERS_WITH_INFORMERS_PER_PROCESS} members that watch objects"
            )
        self._processes: dict[str, subprocess.Popen[bytes]] = {}

    def __enter__(self) -> Self:
        for role, count in self._counts.items():
            for index in range(count):
                self._processes[f"{role}-{index}"] = subprocess.Popen(
                    [sys.executable, "-m", "vnodeslice_tools.load.generator"],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    process_group=0,  # Ctrl-C reaches only the parent, which then stops the workers
                )
        return self

    def __exit__(self, *_: object) -> None:
        while self._processes:
            with contextlib.suppress(BrokenPipeError), self._processes.popitem()[1] as process:
                process.kill()

    def pids(self) -> dict[str, int]:
        return {f"generator {name}": process.pid for name, process in self._processes.items()}

    def set_up(self, target: Target) -> None:
        for name in self._processes:
            role, _, index = name.partition("-")
            setup = Setup(
                members=role == "members",
                index=int(index),
                count=self._counts[role],
                login=target.members if role == "members" else target.traffic,
                cluster=target.admin,
                namespace=target.namespace,
                label=target.label,
            )
            self._send(name, setup)
        self._read_replies()

    def broadcast(self, command: Command) -> list[Reply]:
        for name in self._processes:
            self._send(name, command)
        return self._read_replies()

    def _send(self, name: str, command: Command) -> None:
        pipe = cast(IO[bytes], self._processes[name].stdin)
        with contextlib.suppress(BrokenPipeError):  # _read_replies reports a worker that has exited
            pipe.write(msgspec.json.encode(command) + b"\n")
            pipe.flush()

    def _read_replies(self) -> list[Reply]:
        replies = []
        for name, process in self._processes.items():
            pipe = cast(IO[bytes], process.stdout)
            if not select.select([pipe], [], [], _REPLY_SECONDS)[0] or not (line := pipe.readline()):
                raise ToolError(f"the generator process {name} has exited or is not responding")
            replies.append(msgspec.json.decode(line, type=Reply))
            if replies[-1].error:
                raise ToolError(f"cannot generate the load: {replies[-1].error}")
        return replies
