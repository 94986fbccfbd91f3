"""A load-test member: the client library's state machine and driver, without its threads and handlers."""

import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from vnodeslice import _clock
from vnodeslice._api.kinds import MemberSpec
from vnodeslice._informer.factory import InformerFactory
from vnodeslice._informer.resource import Resource
from vnodeslice._informer.shared import SharedInformer
from vnodeslice._kube.discovery import Discovery
from vnodeslice._membership.actions import Notification, SliceClosed, SliceOpened, State, StateChanged
from vnodeslice._membership.driver import MemberDriver
from vnodeslice._membership.gate import Stage
from vnodeslice._membership.heartbeat_sender import HeartbeatSender
from vnodeslice._membership.ring_client import RingClient
from vnodeslice._membership.state_machine import MemberConfig, MemberStateMachine
from vnodeslice._membership.ticker import Ticker
from vnodeslice_tools.load.generator_setup import OBJECT_LABEL
from vnodeslice_tools.load.http_client import HttpClient
from vnodeslice_tools.load.observations import STARTUP, LatencyRecorder, SliceEvent
from vnodeslice_tools.load.recorded_requests import RNG, RecordingTransport, record_watch_delay

_TICK_SECONDS = 30.0
"""A real member ticks twice a second in case its machine was suspended. Thousands here cannot afford that."""


@dataclass
class MemberContext:
    """What the members of one generator process share."""

    namespace: str
    label: str
    """This is the value of OBJECT_LABEL on the objects of this run."""
    fair_share: Callable[[str], int]
    """Given a ring, this returns how many slices a member must have opened to count as started."""
    discovery: Discovery
    recorder: LatencyRecorder
    with_informers: bool = False
    starting: dict["LoadMember", None] = field(default_factory=dict)


class LoadMember:
    def __init__(self, ring: str, context: MemberContext, client: HttpClient) -> None:
        self.ring = ring
        self._context, self._recorder = context, context.recorder
        spec = MemberSpec(ring=ring, identity=f"{ring}-{secrets.token_hex(5)}")
        self._machine = machine = MemberStateMachine(MemberConfig(spec), RNG)
        self._ticker = Ticker(_TICK_SECONDS)
        self._informers = InformerFactory(lambda: machine.slices.spec.shard_by, self._ticker.wake)
        self._driver = MemberDriver(machine, self._ticker, self._informers)
        self._driver.observers.append(self._observe)
        self._transport = RecordingTransport(client, self._recorder)
        self._heartbeat_client = client.with_own_connections()
        self._heartbeat_transport = _HeartbeatTransport(self._heartbeat_client, self._recorder, self)
        self.heartbeats = HeartbeatSender(
            self._heartbeat_transport,
            self._heartbeat_transport,  # This client reuses its latest connection, so one pool will do.
            context.namespace,
            machine.why_suspend_heartbeats,
            self._driver.heartbeat_answered,
            _TICK_SECONDS,
        )
        self._startup: object = None

    @property
    def open_slices(self) -> int:
        return self._machine.gate.open_count

    @property
    def active(self) -> bool:
        return self._machine.state is State.ACTIVE

    @property
    def has_joined(self) -> bool:
        return self._machine.has_joined

    @property
    def settled(self) -> bool:
        """Whether all of the member's slices are open and not moving, and its watch is connected."""
        observed = self._machine.slices.observed.values()
        stable = len(observed) == self.open_slices and all(each.phase == "Active" for each in observed)
        return self.active and stable and any(watch.connected for watch in self._driver.watches)

    async def run(self, due: float | None) -> None:
        """Run until the member has left or crashed. If it loses its registration, it joins again.

        A member without a time at which it is `due` may be told to wait, so its start is not measured.
        """
        context = self._context
        if due is not None:
            self._begin_startup(due)
            self._transport.set_due("get rings", due)
        if context.with_informers:
            resource = Resource("v1/configmaps", label_selector=f"{OBJECT_LABEL}={context.label}")
            informer = SharedInformer(resource, context.namespace, sharded=True, owner="")
            informer.store.cache.subscribe(partial(record_watch_delay, self._recorder))
            self._informers.add(informer)
            self._machine.slices.add_store(informer.store, _clock.now())
        client = RingClient(self._transport, context.namespace, self._machine)
        self._ticker.start()
        try:
            await self._driver.run(
                client, partial(self._informers.connect_all, context.discovery), self.heartbeats.perform
            )
        finally:
            context.starting.pop(self, None)
            self._recorder.forget(self._startup)
            await self._ticker.close()
            await self._informers.close()
            self._forget_requests()
            self._heartbeat_client.close_idle_connections()

    def leave(self, due: float) -> None:
        self._transport.set_due("delete members", due)
        self._driver.leave()

    def crash(self) -> None:
        """Stop sending requests without leaving the ring, as after kill -9."""
        self.check_lease()
        gate = self._machine.gate
        expires_at = _to_monotonic(gate.lease.sent_at + gate.lease.duration)
        self._recorder.slice_events += [
            SliceEvent(each.slice, each.epoch, "crashed", expires_at)
            for each in gate.owned.values()
            if each.stage is Stage.OPEN
        ]
        self._driver.observers.clear()
        self._driver.abort()

    def check_started(self) -> None:
        if self.active and self.open_slices >= self._context.fair_share(self.ring):
            self._context.starting.pop(self, None)
            self._recorder.end(self._startup, time.monotonic())

    def check_lease(self) -> None:
        machine = self._machine
        if machine.state in (State.ACTIVE, State.LEAVING) and _clock.now() >= machine.gate.lease.deadline:
            self._recorder.lost.add(machine.member.name)

    def _begin_startup(self, due: float) -> None:
        self._startup = self._recorder.begin(STARTUP, due)
        self._context.starting[self] = None

    def _forget_requests(self) -> None:
        self._transport.forget_unanswered()
        self._heartbeat_transport.forget_unanswered()

    def _observe(self, notification: Notification) -> None:
        machine, recorder, now = self._machine, self._recorder, time.monotonic()
        match notification:
            case SliceOpened(ownership):
                recorder.slice_events.append(SliceEvent(ownership.slice, ownership.epoch, "opened", now))
            case SliceClosed(ownership):
                recorder.slice_events.append(SliceEvent(ownership.slice, ownership.epoch, "closed", now))
            case StateChanged(new=State.EXPIRED):
                recorder.lost.add(machine.member.name)
                recorder.end(self._startup, now)
                self._begin_startup(now)
            case StateChanged(old, State.RELEASING):
                if old is State.LEAVING and machine.gate.owned:
                    recorder.lost.add(machine.member.name)
                self._forget_requests()
        if self in self._context.starting:
            self.check_started()


class _HeartbeatTransport(RecordingTransport):
    """Measures each renewal from the time when it was due, and notices one that comes too late."""

    def __init__(self, client: HttpClient, recorder: LatencyRecorder, member: LoadMember) -> None:
        super().__init__(client, recorder)
        self._member = member

    async def request(self, method: str, path: str, **options: Any) -> bytes:
        scheduler = self._member.heartbeats.scheduler
        if scheduler is not None and 0 < scheduler.renew_at < _clock.now():
            self.set_due("create heartbeats", _to_monotonic(scheduler.renew_at))
        answer = await super().request(method, path, **options)
        self._member.check_lease()
        return answer


def _to_monotonic(member_time: float) -> float:
    return member_time - _clock.now() + time.monotonic()
