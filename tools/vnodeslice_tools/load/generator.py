"""A generator process, and the commands that WorkerPool calls in it. It exits when its parent does."""

import asyncio
import contextlib
import gc
import itertools
import logging
import math
import os
import sys
import time
from collections import deque
from collections.abc import Callable, Coroutine
from functools import partial
from multiprocessing import connection
from typing import Any

import msgspec
import uvloop

from vnodeslice._api.kinds import Ring, resource_path
from vnodeslice._informer.cache import Change
from vnodeslice._informer.collection_reader import ListTarget
from vnodeslice._informer.reflector import CollectionWatch
from vnodeslice._informer.watch_timing import WatchTiming
from vnodeslice._kube.connection import Connection
from vnodeslice._kube.credentials import Credentials
from vnodeslice._kube.discovery import Discovery
from vnodeslice_server.transport import python_gc
from vnodeslice_tools.load.generator_setup import OBJECT_LABEL, Setup, canary_name, ring_name
from vnodeslice_tools.load.http_client import HttpClient, allow_many_files, keep_buffers_off_the_heap
from vnodeslice_tools.load.member import LoadMember, MemberContext
from vnodeslice_tools.load.observations import LatencyRecorder
from vnodeslice_tools.load.recorded_requests import (
    RNG,
    RecordingTransport,
    record_watch_delay,
    request_until_answered,
    schedule,
    timestamp_patch,
)
from vnodeslice_tools.load.scenario import EMPTY, DesiredState

Job = Coroutine[Any, Any, object]

_WATCH_TIMING = WatchTiming(300.0)
_STARTING_AT_ONCE = 4
_CONCURRENT_CREATES = 8
_OBJECTS_PER_TASK = 60
_TOKEN_SECONDS = 7 * 86_400
_MAX_REQUESTS_IN_FLIGHT = 256
"""This limit is for each kind of request. Further requests wait, and the wait counts as latency."""


class _BaseGenerator:
    """What the process that runs members and the process that sends other traffic have in common."""

    def __init__(self, setup: Setup) -> None:
        self.setup, self.state = setup, EMPTY
        self.recorder = LatencyRecorder()
        self.cluster_credentials = Credentials.load(setup.cluster.kubeconfig, setup.cluster.context)
        self.cluster = HttpClient(self.cluster_credentials)
        self.client = HttpClient(
            Credentials.load(setup.login.kubeconfig, setup.login.context), setup.login.ports
        )
        self.share = slice(setup.index, None, setup.count)
        self.done, self.error = 0, ""
        self.awaited_tasks: set[asyncio.Task[object]] = set()
        self.ring_watches: list[CollectionWatch] = []
        self._tasks: set[asyncio.Task[object]] = set()

    def spawn(self, job: Job, *, awaited: bool = False) -> None:
        """The run waits for an `awaited` task before it goes on to its next step."""
        task, tasks = asyncio.create_task(job), self.awaited_tasks if awaited else self._tasks
        tasks.add(task)
        task.add_done_callback(tasks.discard)
        task.add_done_callback(self._note_error)

    def watch_rings(self, on_change: Callable[[Change], None], **selectors: Any) -> None:
        target = ListTarget("rings", resource_path("rings", self.setup.namespace), **selectors)
        transport = RecordingTransport(self.client, self.recorder)
        self.ring_watches.append(CollectionWatch(transport, target, on_change, timing=_WATCH_TIMING))
        self.ring_watches[-1].start()

    async def create(self, plural: str, path: str, item: object) -> bytes:
        """Create an object as the administrator, outside the measurement."""
        answer = await request_until_answered(
            self.cluster, LatencyRecorder(), f"create {plural}", "POST", path, msgspec.json.encode(item)
        )
        self.done += 1
        return answer

    def heap_size(self) -> int:
        """Estimate how much the process holds, for the garbage collector. A task is a member or a request."""
        return _OBJECTS_PER_TASK * (len(self._tasks) + len(self.ring_watches))

    def _note_error(self, task: asyncio.Task[object]) -> None:
        if not task.cancelled() and (error := task.exception()) and not self.error:
            self.error = str(error) or repr(error)


class _MemberGenerator(_BaseGenerator):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._connection = Connection(self.cluster_credentials)
        self._context = MemberContext(
            setup.namespace, setup.label, self._fair_share, Discovery(self._connection), self.recorder
        )
        self._members: dict[LoadMember, None] = {}
        self._replaceable: list[LoadMember] = []
        self._registered: dict[str, int] = {}
        self._clients: deque[HttpClient] = deque()

    async def start(self) -> None:
        await self._connection.__aenter__()
        self.watch_rings(self._ring_changed, label_selector=f"{OBJECT_LABEL}={self.setup.label}")

    async def prepare(self, state: DesiredState) -> None:
        """Create a token for each member, so that the server reviews the access of each one separately."""
        if not (account := self.setup.login.account):
            return
        path = f"/api/v1/namespaces/{self.setup.namespace}/serviceaccounts/{account}/token"
        wanted = state.newcomers if self.setup.newcomers else state.all_members - self.state.all_members
        for _ in range(wanted)[self.share]:
            answer = await self.create("tokens", path, {"spec": {"expirationSeconds": _TOKEN_SECONDS}})
            self._clients.append(self.client.with_token(msgspec.json.decode(answer)["status"]["token"]))

    async def ramp_up(self, state: DesiredState, start: float) -> None:
        old, self.state, self._context.with_informers = self.state, state, bool(state.objects)
        if self.setup.newcomers:
            return
        rings = [
            ring
            for number, ring in itertools.product(range(state.members), range(state.rings))
            if number >= old.members or ring >= old.rings
        ]
        if state.join_rate:
            async for number, due in schedule(start, state.join_rate, len(rings), self.share):
                self._join(ring_name(self.setup.label, rings[number]), due)
                self.done += 1
            return
        for ring in rings[self.share]:
            while len(self._context.starting) >= _STARTING_AT_ONCE:
                await asyncio.sleep(0.01)
            self._join(ring_name(self.setup.label, ring), time.monotonic())
            self.done += 1
            await asyncio.sleep(0)

    def hold(self, start: float, seconds: float) -> None:
        if self.setup.newcomers:
            self.spawn(self._offer_newcomers(start, seconds), awaited=True)
            return
        self.spawn(self._replace(start, seconds, self.state.churn, crash=False), awaited=True)
        self.spawn(self._replace(start, seconds, self.state.crashes, crash=True), awaited=True)

    def end_hold(self) -> int:
        """End the newcomers that are still waiting, and return how many members are registered."""
        for member in [each for each in self._replaceable if self.setup.newcomers and not each.has_joined]:
            self._replaceable.remove(member)
            member.leave(time.monotonic())
        return sum(member.active for member in self._members)

    def open_slices_if_settled(self) -> int | None:
        if self._context.starting or not all(member.settled for member in self._members):
            return None
        return sum(member.open_slices for member in self._members)

    def check_leases(self) -> None:
        for member in self._members:
            member.check_lease()

    def _join(self, ring: str, due: float | None) -> None:
        self._clients.rotate()  # This uses the newest tokens first.
        member = LoadMember(ring, self._context, self._clients[0] if self._clients else self.client)
        self._members[member] = None
        self._replaceable.append(member)

        async def run() -> None:
            try:
                await member.run(due)
            finally:
                del self._members[member]
            # Someone else deleted its Member, so restart it as a Deployment would.
            if member in self._replaceable:
                self._replaceable.remove(member)
                self._join(ring, time.monotonic())

        self.spawn(run())

    async def _offer_newcomers(self, start: float, seconds: float) -> None:
        state, count = self.state, self.state.offered_newcomers(seconds)
        async for number, _ in schedule(start, state.join_rate or math.inf, count, self.share):
            self._join(ring_name(self.setup.label, number % state.rings), None)

    async def _replace(self, start: float, seconds: float, rate: float, *, crash: bool) -> None:
        async for _, due in schedule(start, rate, round(rate * seconds), self.share):
            while (member := self._pick_started()) is None:
                await asyncio.sleep(0.01)
            self._replaceable.remove(member)
            self._join(member.ring, due)
            if crash:
                member.crash()
            else:
                member.leave(due)

    def _pick_started(self) -> LoadMember | None:
        """Only a member that has started is replaced, so that no slow start-up escapes being measured."""
        drawn = RNG.sample(self._replaceable, min(16, len(self._replaceable)))
        return next((each for each in drawn if each.active and each not in self._context.starting), None)

    def _fair_share(self, ring: str) -> int:
        return self.state.slices // max(self.state.members, self._registered.get(ring, 0))

    def _ring_changed(self, change: Change) -> None:
        ring = msgspec.json.decode(change.entry.json, type=Ring)
        self._registered[ring.metadata.name] = ring.status.members
        for member in [each for each in self._context.starting if each.ring == ring.metadata.name]:
            member.check_started()


class _TrafficGenerator(_BaseGenerator):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._config_maps = f"/api/v1/namespaces/{setup.namespace}/configmaps"

    async def prepare(self, state: DesiredState) -> None:
        numbers, label = iter(range(self.state.objects, state.objects)[self.share]), self.setup.label

        async def create() -> None:
            for number in numbers:
                metadata = {"name": f"{label}-{number}", "labels": {OBJECT_LABEL: label}}
                data = {"pad": "x" * state.object_size}
                await self.create("configmaps", self._config_maps, {"metadata": metadata, "data": data})

        await asyncio.gather(*(create() for _ in range(_CONCURRENT_CREATES)))

    async def ramp_up(self, state: DesiredState, start: float) -> None:
        wanted, self.state, watches = state.watchers - self.state.watchers, state, self.ring_watches
        canary = f"metadata.name={canary_name(self.setup.label)}"
        for _ in range(wanted)[self.share]:
            while len(watches) >= _STARTING_AT_ONCE and not watches[-_STARTING_AT_ONCE].connected:
                await asyncio.sleep(0.01)
            self.watch_rings(partial(record_watch_delay, self.recorder), field_selector=canary)
            self.done += 1

    def hold(self, start: float, seconds: float) -> None:
        state, namespace, label = self.state, self.setup.namespace, self.setup.label
        canary = resource_path("rings", namespace, canary_name(label))
        slices = f"{resource_path('virtualnodeslices', namespace)}?fieldSelector=spec.ring%3D"

        def send_at_rate(client: HttpClient, what: str, rate: float, path: Callable[[int], str]) -> None:
            in_flight = asyncio.Semaphore(_MAX_REQUESTS_IN_FLIGHT)

            async def send_all() -> None:
                async for number, due in schedule(start, rate, round(rate * seconds), self.share):
                    self.spawn(self._send(client, what, path(number), due, in_flight))

            self.spawn(send_all(), awaited=True)

        def slices_of_ring(number: int) -> str:
            return slices + ring_name(label, number % state.rings)

        def config_map(number: int) -> str:
            return f"{self._config_maps}/{label}-{number % state.objects}"

        send_at_rate(self.client, "get rings", state.gets, lambda _: canary)
        send_at_rate(self.client, "patch rings", state.writes, lambda _: canary)
        send_at_rate(self.client, "list virtualnodeslices", state.lists, slices_of_ring)
        send_at_rate(self.cluster, "patch configmaps", state.changes, config_map)

    def open_slices_if_settled(self) -> int | None:
        return 0 if all(watch.connected for watch in self.ring_watches) else None

    async def _send(
        self, client: HttpClient, what: str, path: str, due: float, in_flight: asyncio.Semaphore
    ) -> None:
        method, body = ("PATCH", timestamp_patch(due)) if what.startswith("patch ") else ("GET", None)
        measurement = self.recorder.begin(what, due)
        async with in_flight:
            await request_until_answered(client, self.recorder, what, method, path, body)
        self.recorder.end(measurement, time.monotonic())


Generator = _MemberGenerator | _TrafficGenerator


def prepare(generator: Generator, state: DesiredState) -> None:
    """Start creating the objects and tokens that a state needs."""
    generator.done = 0
    generator.spawn(generator.prepare(state), awaited=True)


def ramp_up(generator: Generator, state: DesiredState, start: float) -> None:
    generator.done = 0
    generator.spawn(generator.ramp_up(state, start), awaited=True)


def hold(generator: Generator, start: float, seconds: float) -> None:
    generator.hold(start, seconds)


def end_hold(generator: Generator) -> int:
    return generator.end_hold() if isinstance(generator, _MemberGenerator) else 0


def created(generator: Generator) -> int:
    """Return how many objects, tokens, members or watchers the last `prepare` or `ramp_up` has created."""
    return generator.done


def has_lost_leases(generator: Generator) -> bool:
    return bool(generator.recorder.lost)


def open_slices_if_settled(generator: Generator, due_before: float) -> int | None:
    """Return None while a request that was due before this time, a member or a watch is still under way."""
    if generator.awaited_tasks or generator.recorder.unfinished(due_before):
        return None
    return generator.open_slices_if_settled()


def collect(generator: Generator) -> bytes:
    """Return the Observations as JSON, because pickling that many would stall the members."""
    if isinstance(generator, _MemberGenerator):
        generator.check_leases()
    return msgspec.json.encode(generator.recorder.take(time.monotonic()))


def _log_unless_connection_error(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """uvloop logs every broken connection, but the recorder has already counted those."""
    if "transport" not in context and not isinstance(context.get("exception"), OSError):
        loop.default_exception_handler(context)


async def _serve(parent: "connection.Connection[Any, Any]") -> None:
    """Receive a Setup, and then answer each command with its result and the first error so far."""
    asyncio.get_running_loop().set_exception_handler(_log_unless_connection_error)
    with contextlib.suppress(EOFError, ConnectionError):
        setup: Setup = parent.recv()
        generator = _MemberGenerator(setup) if setup.members else _TrafficGenerator(setup)
        if isinstance(generator, _MemberGenerator):
            await generator.start()
        # A full collection over thousands of connections would stall them all, and count as latency.
        gc.freeze()
        generator.spawn(python_gc.collect(generator.heap_size))
        while True:
            command, arguments = await asyncio.to_thread(parent.recv)
            parent.send((command(generator, *arguments), generator.recorder.refusal or generator.error))
    # Shutting thousands of members down one by one would only take time.
    os._exit(0)


def main() -> None:
    # The recorder counts the failures that the client library would warn of.
    logging.getLogger("vnodeslice").setLevel(logging.ERROR)
    allow_many_files()
    keep_buffers_off_the_heap()
    uvloop.run(_serve(connection.Connection(sys.stdin.fileno())))
