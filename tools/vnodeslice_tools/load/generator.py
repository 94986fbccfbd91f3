"""A generator process. It follows orders from its standard input, and ends when that does."""

import asyncio
import gc
import itertools
import os
import sys
import time
from collections import deque
from collections.abc import Callable, Coroutine
from typing import Any

import msgspec
import uvloop

from vnodeslice._api.kinds import Ring, resource_path
from vnodeslice._core.pacing import Pace
from vnodeslice._kube.connection import Connection
from vnodeslice._kube.credentials import Credentials
from vnodeslice._kube.discovery import Discovery
from vnodeslice_server.transport import python_gc
from vnodeslice_tools.load import messages
from vnodeslice_tools.load.calls import RNG, Caller, Watch, schedule, stamped
from vnodeslice_tools.load.member import OBJECT_LABEL, LightMember, Surroundings
from vnodeslice_tools.load.messages import Reply, Setup, canary_name, ring_name
from vnodeslice_tools.load.observations import LatencyRecorder
from vnodeslice_tools.load.scenario import DesiredState
from vnodeslice_tools.load.wire import Server, allow_many_files, keep_buffers_off_the_heap

Job = Coroutine[Any, Any, object]

_WATCH_PACE = Pace(300.0)
_STARTING_AT_ONCE = 4
_CONCURRENT_CREATES = 8
_LOAD_PER_TASK = 60
_TOKEN_SECONDS = 7 * 86_400
_MAX_CALLS_IN_FLIGHT = 256
"""Of each kind. Further ones wait their turn, and the wait counts."""


class _Part:
    def __init__(self, setup: Setup) -> None:
        self.setup, self.state = setup, DesiredState(rings=0, watchers=0)
        self.recorder = LatencyRecorder()
        self.cluster = Credentials.load(setup.cluster.kubeconfig, setup.cluster.context)
        credentials = Credentials.load(setup.login.kubeconfig, setup.login.context)
        self.caller = Caller(Server(credentials, setup.login.ports), self.recorder)
        self.mine = slice(setup.index, None, setup.count)
        self.done, self.error = 0, ""
        self.schedules: set[asyncio.Task[object]] = set()
        self._tasks: set[asyncio.Task[object]] = set()

    def spawn(self, job: Job, *, awaited: bool = False) -> None:
        task, held = asyncio.create_task(job), self.schedules if awaited else self._tasks
        held.add(task)
        task.add_done_callback(held.discard)
        task.add_done_callback(self._ended)

    def load(self) -> int:
        """Each task is a member or a watch, or a call that is under way."""
        return _LOAD_PER_TASK * len(self._tasks)

    def _ended(self, task: asyncio.Task[object]) -> None:
        error = None if task.cancelled() else task.exception()
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if error and not self.error:
            self.error = str(error) or repr(error)


class _Members(_Part):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        connection = Connection(self.cluster)
        self.around = Surroundings(
            setup.namespace, setup.label, self._share, connection, Discovery(connection)
        )
        self._members: dict[LightMember, None] = {}
        self._replaceable: list[LightMember] = []
        self._registered: dict[str, int] = {}
        self._callers: deque[Caller] = deque()

    async def start(self) -> None:
        await self.around.cluster.__aenter__()
        rings = resource_path("rings", self.setup.namespace)
        rings += f"?labelSelector={OBJECT_LABEL}%3D{self.setup.label}"
        self.spawn(Watch(self.caller, rings, _WATCH_PACE, self._ring_changed).run())

    async def fill(self, state: DesiredState) -> None:
        """Each pod's token makes a user of its own, whose access is reviewed apart from the others'."""
        if not (account := self.setup.login.account):
            return
        path = f"/api/v1/namespaces/{self.setup.namespace}/serviceaccounts/{account}/token"
        request = msgspec.json.encode({"spec": {"expirationSeconds": _TOKEN_SECONDS}})
        admin = Caller(Server(self.cluster), LatencyRecorder())
        for _ in range(state.rings * state.members - self.state.rings * self.state.members)[self.mine]:
            made = msgspec.json.decode(await admin.call("create tokens", 0, "POST", path, request))
            self._callers.append(
                Caller(self.caller.server.with_token(made["status"]["token"]), self.recorder)
            )
            self.done += 1

    async def reach(self, state: DesiredState, start: float) -> None:
        old, self.state, self.around.informs = self.state, state, bool(state.objects)
        rings = [
            ring
            for number, ring in itertools.product(range(state.members), range(state.rings))
            if number >= old.members or ring >= old.rings
        ]
        if state.join_rate:
            async for number, due in schedule(start, state.join_rate, len(rings), self.mine):
                self._join(ring_name(self.setup.label, rings[number]), due)
                self.done += 1
            return
        for ring in rings[self.mine]:
            while len(self.around.starting) >= _STARTING_AT_ONCE:
                await asyncio.sleep(0.01)
            self._join(ring_name(self.setup.label, ring), time.monotonic())
            self.done += 1
            await asyncio.sleep(0)

    def hold(self, start: float, seconds: float) -> None:
        self.spawn(self._replace(start, seconds, self.state.churn, crash=False), awaited=True)
        self.spawn(self._replace(start, seconds, self.state.crashes, crash=True), awaited=True)

    def look(self) -> tuple[int, int]:
        """How many members are not at rest, and how many slices are open."""
        unsettled = len(self.around.starting) or any(not member.settled for member in self._members)
        return int(unsettled), sum(member.open for member in self._members)

    def finish(self) -> None:
        for member in self._members:
            member.check_lease()

    def _join(self, ring: str, due: float) -> None:
        self._callers.rotate()  # so the newest tokens come first
        member = LightMember(ring, self.around, self._callers[0] if self._callers else self.caller)
        self._members[member] = None
        self._replaceable.append(member)

        async def live() -> None:
            try:
                await member.run(due)
            finally:
                del self._members[member]
            if member in self._replaceable:  # it lost its registration, and a real one would join anew
                self._replaceable.remove(member)
                self._join(ring, time.monotonic())

        self.spawn(live())

    async def _replace(self, start: float, seconds: float, rate: float, *, crash: bool) -> None:
        async for _, due in schedule(start, rate, round(rate * seconds), self.mine):
            while (member := self._pick()) is None:
                await asyncio.sleep(0.01)
            self._replaceable.remove(member)
            self._join(member.ring, due)
            if crash:
                member.crash()
            else:
                member.leave(due)

    def _pick(self) -> LightMember | None:
        """One that has started, so that no slow start-up escapes being measured."""
        drawn = RNG.sample(self._replaceable, min(16, len(self._replaceable)))
        return next((each for each in drawn if each.running and each not in self.around.starting), None)

    def _share(self, ring: str) -> int:
        return self.state.slices // max(self.state.members, self._registered.get(ring, 0))

    def _ring_changed(self, change: str, encoded: bytes) -> None:
        ring = msgspec.json.decode(encoded, type=Ring)
        self._registered[ring.metadata.name] = ring.status.members
        for member in [each for each in self.around.starting if each.ring == ring.metadata.name]:
            member.check_started()


class _Traffic(_Part):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._objects = Caller(Server(self.cluster), self.recorder)
        self._config_maps = f"/api/v1/namespaces/{setup.namespace}/configmaps"
        self._watches: list[Watch] = []

    async def start(self) -> None:
        pass

    async def fill(self, state: DesiredState) -> None:
        numbers, label = iter(range(self.state.objects, state.objects)[self.mine]), self.setup.label
        unrecorded = Caller(self._objects.server, LatencyRecorder())

        async def create() -> None:
            for number in numbers:
                metadata = {"name": f"{label}-{number}", "labels": {OBJECT_LABEL: label}}
                body = msgspec.json.encode({"metadata": metadata, "data": {"pad": "x" * state.object_size}})
                await unrecorded.call("create configmaps", 0, "POST", self._config_maps, body, accept=(409,))
                self.done += 1

        await asyncio.gather(*(create() for _ in range(_CONCURRENT_CREATES)))

    async def reach(self, state: DesiredState, start: float) -> None:
        wanted, self.state = state.watchers - self.state.watchers, state
        rings = resource_path("rings", self.setup.namespace)
        path = f"{rings}?fieldSelector=metadata.name%3D{canary_name(self.setup.label)}"
        for _ in range(wanted)[self.mine]:
            while len(self._watches) >= _STARTING_AT_ONCE and not self._watches[-_STARTING_AT_ONCE].connected:
                await asyncio.sleep(0.01)
            self._watches.append(Watch(self.caller, path, _WATCH_PACE, self._changed))
            self.spawn(self._watches[-1].run())
            self.done += 1

    def hold(self, start: float, seconds: float) -> None:
        state, namespace, label = self.state, self.setup.namespace, self.setup.label
        canary = resource_path("rings", namespace, canary_name(label))
        slices = f"{resource_path('virtualnodeslices', namespace)}?fieldSelector=spec.ring%3D"

        def offer(caller: Caller, what: str, rate: float, path: Callable[[int], str]) -> None:
            self.spawn(self._offer(caller, what, start, rate, seconds, path), awaited=True)

        offer(self.caller, "get rings", state.gets, lambda _: canary)
        offer(self.caller, "patch rings", state.writes, lambda _: canary)
        offer(
            self.caller,
            "list virtualnodeslices",
            state.lists,
            lambda n: slices + ring_name(label, n % state.rings),
        )
        offer(
            self._objects,
            "patch configmaps",
            state.changes,
            lambda n: f"{self._config_maps}/{label}-{n % state.objects}",
        )

    def look(self) -> tuple[int, int]:
        return sum(not watch.connected for watch in self._watches), 0

    def finish(self) -> None:
        pass

    async def _offer(
        self, caller: Caller, what: str, start: float, rate: float, seconds: float, path: Callable[[int], str]
    ) -> None:
        room, writing = asyncio.Semaphore(_MAX_CALLS_IN_FLIGHT), what.startswith("patch ")

        async def one(number: int, due: float) -> None:
            waiting = self.recorder.begin(what, due)
            async with room:
                self.recorder.forget(waiting)
                method, body = ("PATCH", stamped(due)) if writing else ("GET", b"")
                await caller.call(what, due, method, path(number), body)

        async for number, due in schedule(start, rate, round(rate * seconds), self.mine):
            self.spawn(one(number, due))

    def _changed(self, change: str, encoded: bytes) -> None:
        if change == "MODIFIED":
            self.caller.saw(encoded)


def _follow(part: _Members | _Traffic, order: messages.Command) -> Reply:
    answer = Reply(error=part.error)
    match order:
        case messages.Prepare(state):
            part.done = 0
            part.spawn(part.fill(state), awaited=True)
        case messages.RampUp(state, start):
            part.done = 0
            part.spawn(part.reach(state, start), awaited=True)
        case messages.HoldLoad(start, seconds):
            part.hold(start, seconds)
        case messages.Poll(due_before):
            answer.done, answer.busy = part.done, len(part.schedules) or part.recorder.unfinished(due_before)
            answer.leases_lost = len(part.recorder.lost)
            if due_before and not answer.busy:  # it walks all members
                answer.busy, answer.open_slices = part.look()
        case messages.Collect():
            part.finish()
            answer.observations = part.recorder.take(time.monotonic())
    return answer


def _complain(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """uvloop logs connections that broke, which their calls have counted already."""
    if "transport" not in context and not isinstance(context.get("exception"), OSError):
        loop.default_exception_handler(context)


async def _main() -> None:
    asyncio.get_running_loop().set_exception_handler(_complain)
    lines, part = asyncio.StreamReader(), None
    await asyncio.get_running_loop().connect_read_pipe(lambda: asyncio.StreamReaderProtocol(lines), sys.stdin)
    while line := await lines.readline():
        order: messages.Command = msgspec.json.decode(line, type=messages.Command)
        if isinstance(order, Setup):
            part = _Members(order) if order.members else _Traffic(order)
            await part.start()
            # A full collection over thousands of connections would stall them all, and count as latency.
            gc.freeze()
            part.spawn(python_gc.collect(part.load))
        answer = _follow(part, order) if part else Reply(error="no setup")
        sys.stdout.buffer.write(msgspec.json.encode(answer) + b"\n")
        sys.stdout.buffer.flush()
    os._exit(0)  # thousands of members need no goodbye


if __name__ == "__main__":
    allow_many_files()
    keep_buffers_off_the_heap()
    uvloop.run(_main())
