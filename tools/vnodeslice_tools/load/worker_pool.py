"""The generator processes of a run."""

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

_ANSWER_SECONDS = 120
_CONNECTIONS_PER_PROCESS = 16_000
_SPARE_FILES = 800
_MEMBERS_WITH_INFORMERS_PER_PROCESS = 16
_MAX_PROCESSES = 64


class WorkerPool:
    """A context manager. Members have processes of their own, so that no list can delay a heartbeat."""

    def __init__(self, states: Iterable[DesiredState]) -> None:
        files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        room = _CONNECTIONS_PER_PROCESS
        if files != resource.RLIM_INFINITY:
            room = min(room, max(100, files - _SPARE_FILES))
        self._counts = {"members": 0, "traffic": 1}
        for state in states:
            members = state.rings * state.members
            each = _MEMBERS_WITH_INFORMERS_PER_PROCESS if state.objects else room // 3
            for part, count in (("members", members / each), ("traffic", state.watchers / room)):
                self._counts[part] = max(self._counts[part], math.ceil(count))
        if (total := sum(self._counts.values())) > _MAX_PROCESSES:
            raise ToolError(
                f"this scenario needs {total} generator processes, and the most is {_MAX_PROCESSES}. "
                f"One takes {room // 3} members (the limit on open files is {files}), or "
                f"{_MEMBERS_WITH_INFORMERS_PER_PROCESS} that watch objects"
            )
        self._processes: dict[str, subprocess.Popen[bytes]] = {}

    def __enter__(self) -> Self:
        for part, count in self._counts.items():
            for index in range(count):
                self._processes[f"{part}-{index}"] = subprocess.Popen(
                    [sys.executable, "-m", "vnodeslice_tools.load.generator"],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    process_group=0,  # Ctrl-C is for the run, which then ends these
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
            part, _, index = name.partition("-")
            setup = Setup(
                members=part == "members",
                index=int(index),
                count=self._counts[part],
                login=target.members if part == "members" else target.traffic,
                cluster=target.admin,
                namespace=target.namespace,
                label=target.label,
            )
            self._send(name, setup)
        self._answers()

    def order(self, order: Command) -> list[Reply]:
        for name in self._processes:
            self._send(name, order)
        return self._answers()

    def _send(self, name: str, order: Command) -> None:
        pipe = cast(IO[bytes], self._processes[name].stdin)
        with contextlib.suppress(BrokenPipeError):  # the missing answer tells
            pipe.write(msgspec.json.encode(order) + b"\n")
            pipe.flush()

    def _answers(self) -> list[Reply]:
        answers = []
        for name, process in self._processes.items():
            pipe = cast(IO[bytes], process.stdout)
            if not select.select([pipe], [], [], _ANSWER_SECONDS)[0] or not (line := pipe.readline()):
                raise ToolError(f"the generator process {name} has ended or does not answer")
            answers.append(msgspec.json.decode(line, type=Reply))
            if answers[-1].error:
                raise ToolError(f"the load cannot be offered: {answers[-1].error}")
        return answers
