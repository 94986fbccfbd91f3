"""A light member: the client library's own protocol cores, without its thread, its pool and its tick."""

import asyncio
import contextlib
import math
import secrets
import time
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any

import msgspec

from vnodeslice._api import kinds
from vnodeslice._api.kinds import API_VERSION, resource_path
from vnodeslice._api.meta import ObjectMeta
from vnodeslice._core.cache import Change
from vnodeslice._core.gate import Stage, Tenure
from vnodeslice._core.lease import Beat, Lease, Pacer, Reports
from vnodeslice._core.membership import Membership
from vnodeslice._core.pacing import registration_pace, slices_pace
from vnodeslice._informer import Feed
from vnodeslice._kube.connection import Connection
from vnodeslice._kube.discovery import Discovery
from vnodeslice._kube.errors import ApiError, Unreachable
from vnodeslice._resource import Resource
from vnodeslice_tools.load.calls import RNG, Caller, Watch
from vnodeslice_tools.load.observations import STARTUP, SliceEvent
from vnodeslice_tools.load.wire import Wire

OBJECT_LABEL = "vnodeslice-load"
_HEARTBEAT = "create heartbeats"
_RING_REREAD_SECONDS = 5.0
_decode_slice = msgspec.json.Decoder(kinds.VirtualNodeSlice).decode


@dataclass
class Surroundings:
    """What the members of one process share."""

    namespace: str
    label: str
    """The value of OBJECT_LABEL on the objects of this run."""
    share: Callable[[str], int]
    """By ring, how many slices a member has to hold to have started."""
    cluster: Connection
    discovery: Discovery
    informs: bool = False
    starting: dict["LightMember", None] = field(default_factory=dict)


class LightMember:
    def __init__(self, ring: str, around: Surroundings, caller: Caller) -> None:
        self.ring = ring
        self.open = 0
        self._around, self._caller, self._recorder = around, caller, caller.recorder
        self._name = f"{ring}-{secrets.token_hex(5)}"
        self._membership = Membership()
        self._loop = asyncio.get_running_loop()
        self._over = asyncio.Event()
        self._watches: list[Watch] = []
        self._jobs: set[asyncio.Task[object]] = set()
        self._feed: Feed | None = None
        self._seen: dict[str, kinds.VirtualNodeSlice] = {}
        self._tick: asyncio.Handle | None = None
        self._nap: asyncio.Future[None] | None = None
        self._reports = Reports()
        self._news_at = self._sent_at = self._ring_read_at = 0.0
        self._startup: object = None

    @property
    def registered(self) -> bool:
        return bool(self._watches)

    @property
    def running(self) -> bool:
        return self.registered and not self._over.is_set()

    @property
    def settled(self) -> bool:
        shown = self._membership.shown.values()
        at_rest = len(shown) == self.open and all(view.phase == "Active" for view in shown)
        connected = self.registered and all(watch.connected for watch in self._watches)
        return at_rest and connected and not self._membership.leaving

    async def run(self, due: float) -> None:
        """Until it has left, crashed or lost its registration."""
        self._startup = self._recorder.begin(STARTUP, due)
        self._around.starting[self] = None
        self._membership.listeners.append(self)
        try:
            await self._register(due)
            async with asyncio.TaskGroup() as self._tasks:
                for job in (self._beat(), *(watch.run() for watch in self._watches)):
                    self._spawn(job)
                self.check_started()
                await self._over.wait()
                for task in self._jobs:
                    task.cancel()
        finally:
            self._over.set()
            self._around.starting.pop(self, None)
            self._recorder.forget(self._startup)
            if self._feed and self._feed.reflector:
                await self._feed.reflector.close()
            self._membership.listeners.clear()
            self._watches = []

    def leave(self, due: float) -> None:
        self._membership.leave(time.monotonic())
        path = resource_path("members", self._around.namespace, self._name)
        self._spawn(self._caller.call("delete members", due, "DELETE", path, accept=(404,)))
        self._wake()

    def crash(self) -> None:
        """Fall silent, as after kill -9."""
        self.check_lease()
        lease = self._pacer.lease
        self._recorder.slice_events += [
            SliceEvent(tenure.slice, tenure.epoch, "crashed", lease.sent_at + lease.duration)
            for tenure in self._membership.tenures.values()
            if tenure.stage is Stage.OPEN
        ]
        self._end()

    def check_started(self) -> None:
        if self.registered and self.open >= self._around.share(self.ring):
            self._around.starting.pop(self, None)
            self._recorder.end(self._startup, time.monotonic())

    def check_lease(self) -> None:
        if (
            self.registered
            and time.monotonic() >= self._pacer.lease.deadline
            and not self._membership.stopped
        ):
            self._recorder.lost.add(self._name)

    # As the membership's listener.

    def opened(self, tenure: Tenure, now: float) -> None:
        self.open += 1
        self._recorder.slice_events.append(SliceEvent(tenure.slice, tenure.epoch, "opened", now))
        if self in self._around.starting:
            self.check_started()

    def closed(self, tenure: Tenure, now: float) -> None:
        self.open = sum(each.stage is Stage.OPEN for each in self._membership.tenures.values())
        self._recorder.slice_events.append(SliceEvent(tenure.slice, tenure.epoch, "closed", now))

    def released(self, tenure: Tenure, now: float) -> None:
        pass

    async def _register(self, due: float) -> None:
        around, membership, caller = self._around, self._membership, self._caller
        ring = await self._read_ring(due)
        if around.informs:
            await self._add_informer()
        spec = kinds.MemberSpec(ring=self.ring, identity=self._name, ring_uid=ring.metadata.uid)
        wanted = kinds.Member(
            api_version=API_VERSION, kind="Member", metadata=ObjectMeta(name=self._name), spec=spec
        )
        members, answer = resource_path("members", around.namespace), b""
        while not answer:  # an attempt that seemed to fail may have made it
            sent_at, body = time.monotonic(), msgspec.json.encode(wanted)
            answer = await caller.call("create members", sent_at, "POST", members, body, accept=(409,))
            answer = answer or await caller.call(
                "get members", time.monotonic(), "GET", f"{members}/{self._name}", accept=(404,)
            )
        member = msgspec.json.decode(answer, type=kinds.Member)
        lease = Lease(member.status.lease_duration_seconds)
        lease.renewed(sent_at, lease.duration)
        self._pacer, self._sent_at = Pacer(lease, RNG), time.monotonic()
        self._reference = kinds.MemberReference(name=self._name, uid=member.metadata.uid)
        membership.register(member.metadata.uid, lease, time.monotonic())
        slices = f"{resource_path('virtualnodeslices', around.namespace)}?fieldSelector=member%3D{self._name}"
        own = f"{members}?fieldSelector=metadata.name%3D{self._name}"
        self._watches = [
            Watch(
                caller,
                slices,
                slices_pace(ring.spec, lease.duration),
                self._slice_changed,
                self._slices_listed,
            ),
            Watch(caller, own, registration_pace(ring.spec, lease.duration), self._member_changed),
        ]
        self._wake()

    async def _read_ring(self, due: float) -> kinds.Ring:
        self._ring_read_at, path = due, resource_path("rings", self._around.namespace, self.ring)
        ring = msgspec.json.decode(await self._caller.call("get rings", due, "GET", path), type=kinds.Ring)
        self._membership.set_ring(ring)
        return ring

    async def _add_informer(self) -> None:
        around = self._around
        resource = Resource("v1/configmaps", label_selector=f"{OBJECT_LABEL}={around.label}")
        feed = Feed(resource, around.namespace, sharded=True, owner="")
        while feed.reflector is None:
            try:
                await feed.connect(around.cluster, around.discovery, lambda: "Name", self._wake)
            except (ApiError, Unreachable) as error:
                self._caller.failed("list configmaps", error)
                await asyncio.sleep(1)
        feed.store.cache.subscribe(self._object_changed)
        self._membership.add_store(feed.store, time.monotonic())
        self._feed = feed

    def _object_changed(self, change: Change) -> None:
        if change.old and change.new:
            self._caller.saw(change.new.json)

    def _slice_changed(self, change: str, encoded: bytes) -> None:
        piece, now = _decode_slice(encoded), time.monotonic()
        if self._over.is_set() or (change == "ADDED" and piece == self._seen.get(piece.metadata.name)):
            return  # listed again, which the library's cache does not pass on either
        if change == "DELETED":
            self._membership.forget(self._seen.pop(piece.metadata.name, piece), now)
        else:
            self._seen[piece.metadata.name] = piece
            self._membership.observe(piece, now)
        if now - self._ring_read_at >= _RING_REREAD_SECONDS:
            self._ring_read_at = now
            self._spawn(self._read_ring(now))
        self._wake()

    def _spawn(self, job: Coroutine[Any, Any, object]) -> None:
        task = self._tasks.create_task(job)
        self._jobs.add(task)
        task.add_done_callback(self._jobs.discard)

    def _slices_listed(self, listed: list[bytes]) -> None:
        for name in self._seen.keys() - {_decode_slice(each).metadata.name for each in listed}:
            self._membership.forget(self._seen.pop(name), time.monotonic())
        for encoded in listed:
            self._slice_changed("ADDED", encoded)
        self._wake()

    def _member_changed(self, change: str, encoded: bytes) -> None:
        if change == "DELETED":
            self._gone()

    def _gone(self) -> None:
        if not self._over.is_set():
            if not self._membership.leaving or self._membership.tenures:
                self._recorder.lost.add(self._name)
            self._recorder.end(self._startup, time.monotonic())
            self._membership.lose(time.monotonic())
            self._end()

    def _end(self) -> None:
        self.open = 0
        self._over.set()

    def _wake(self) -> None:
        if self._tick is not None:
            self._tick.cancel()
        self._tick = self._loop.call_soon(self._advance)

    def _advance(self) -> None:
        self._tick = None
        if self._over.is_set() or not self.registered:
            return
        now, membership = time.monotonic(), self._membership
        membership.advance(now)
        wake_at = membership.wake_at(now)
        if self._feed and self._feed.reflector:
            self._feed.reflector.drive(now)
            wake_at = min(wake_at, self._feed.store.wake_at())
        if self._reports != (reports := membership.reports()):
            self._reports = reports
            self._pacer.set_reports(reports)
            if self._pacer.due_at() <= now:
                self._news_at = self._news_at or now
                self._rouse()
        if wake_at < math.inf and self._tick is None:
            self._tick = self._loop.call_later(max(0.001, wake_at - now), self._advance)

    def _rouse(self) -> None:
        if self._nap is not None and not self._nap.done():
            self._nap.set_result(None)

    async def _beat(self) -> None:
        pacer, recorder, token = self._pacer, self._recorder, None
        try:
            with contextlib.closing(Wire(self._caller.server)) as wire:
                while not self._over.is_set():
                    if (wait := pacer.due_at() - time.monotonic()) > 0:
                        self._nap = self._loop.create_future()
                        alarm = self._loop.call_later(wait + 0.001, self._rouse)
                        try:
                            await self._nap
                        finally:
                            alarm.cancel()
                        continue
                    # A new report is due at once, which the pacer says with a time long past.
                    due = pacer.due_at() if pacer.due_at() > self._sent_at else self._news_at or self._sent_at
                    token = token or recorder.begin(_HEARTBEAT, due)
                    self._sent_at, self._news_at = time.monotonic(), 0.0
                    if await self._send(wire, pacer.begin(self._sent_at)):
                        recorder.end(token, time.monotonic())
                        token = None
        finally:
            recorder.forget(token)

    async def _send(self, wire: Wire, beat: Beat) -> bool:
        """Whether it was answered."""
        reports, path = beat.reports, resource_path("heartbeats", self._around.namespace)
        spec = kinds.HeartbeatSpec(
            member=self._reference,
            ready=list(reports.ready),
            released=list(reports.released),
            stopped=reports.stopped,
        )
        body = msgspec.json.encode(kinds.Heartbeat(api_version=API_VERSION, kind="Heartbeat", spec=spec))
        try:
            await wire.call("POST", path, body, timeout=beat.timeout)
        except (ApiError, Unreachable) as error:
            if isinstance(error, ApiError) and error.code == 410:
                self._gone()
                return True
            self._caller.failed(_HEARTBEAT, error)
            self._pacer.failed(beat, time.monotonic(), getattr(error, "retry_after", None))
            return False
        self.check_lease()
        self._pacer.succeeded(beat, self._pacer.lease.duration)
        if reports.stopped:
            self._end()
        return True
