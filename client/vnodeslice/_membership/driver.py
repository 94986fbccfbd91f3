"""Drives the member state machine on asyncio: it performs the actions, and feeds the results back.

The driver makes no decision. The client library and the load generator both use it.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from typing import ParamSpec

import msgspec

from vnodeslice import _clock
from vnodeslice._api import kinds
from vnodeslice._informer.cache import Change
from vnodeslice._informer.collection_reader import ListTarget
from vnodeslice._informer.factory import InformerFactory
from vnodeslice._informer.reflector import CollectionWatch
from vnodeslice._kube.discovery import retry_once_ready
from vnodeslice._membership import actions
from vnodeslice._membership.actions import Action, ApiRequest, HeartbeatAction, Notification, State
from vnodeslice._membership.heartbeats import Gone, Renewed
from vnodeslice._membership.monitored_transport import MonitoredTransport
from vnodeslice._membership.ring_client import RingClient
from vnodeslice._membership.state_machine import LEAVE_CALLED, MemberStateMachine
from vnodeslice._membership.ticker import Ticker

P = ParamSpec("P")

_decode_slice = msgspec.json.Decoder(kinds.VirtualNodeSlice).decode
_decode_member = msgspec.json.Decoder(kinds.Member).decode


class MemberDriver:
    _client: RingClient
    _check_access: Callable[[], Awaitable[None]]
    _heartbeats: Callable[[HeartbeatAction], None]

    def __init__(self, machine: MemberStateMachine, ticker: Ticker, informers: InformerFactory) -> None:
        self.observers: list[Callable[[Notification], None]] = []
        self.ring_checks: list[Callable[[kinds.RingSpec], None]] = []
        """Each of these raises ConfigurationError if the member must not join a Ring with that spec."""
        self.watches: list[CollectionWatch] = []
        """These are the watch on the member's slices and, with a server of version 0.1.0, its Member."""
        self._machine = machine
        self._ticker = ticker
        self._informers = informers
        self._actions: deque[Action] = deque()
        self._performing = False
        self._left = asyncio.Event()
        ticker.steps += [self._advance, informers.sync]

    async def run(
        self,
        client: RingClient,
        check_access: Callable[[], Awaitable[None]],
        heartbeats: Callable[[HeartbeatAction], None],
    ) -> None:
        """Run until the member has left. Even if it is cancelled, it returns only once all work has ended."""
        self._client, self._check_access, self._heartbeats = client, check_access, heartbeats
        try:
            self._handle(self._machine.start, client.namespace, _clock.now())
            await self._left.wait()
        finally:
            self.abort()
            await self._ticker.until(lambda: not self._machine.gate.working)
            await asyncio.gather(*(watch.close() for watch in self.watches))
        if self._machine.failure is not None:
            raise self._machine.failure

    def leave(self, *, at_once: bool = False, why: str = LEAVE_CALLED) -> None:
        self._handle(self._machine.leave, _clock.now(), at_once=at_once, why=why)

    def abort(self) -> None:
        self._handle(self._machine.abort, _clock.now())

    def heartbeat_answered(self, answer: Renewed | Gone) -> None:
        self._handle(self._machine.heartbeat_answered, answer, _clock.now())

    def _handle(self, event: Callable[P, None], *args: P.args, **kwargs: P.kwargs) -> None:
        event(*args, **kwargs)
        self._perform_all()
        self._ticker.wake()

    def _advance(self, now: float) -> float:
        self._machine.advance(now)
        self._perform_all()
        return self._machine.wake_at(now)

    def _perform_all(self) -> None:
        """A user's callback can cause an event while an action is performed. Its actions wait their turn."""
        if self._performing:
            return
        self._performing = True
        try:
            while self._actions or self._take_actions():
                self._perform(self._actions.popleft())
        finally:
            self._performing = False

    def _take_actions(self) -> bool:
        self._actions.extend(self._machine.take_actions())
        return bool(self._actions)

    def _perform(self, action: Action) -> None:
        match action:
            case actions.OpenStore(store, span):
                store.open(span)
            case actions.CancelWork(hold):
                if hold.cancel is not None:
                    hold.cancel()
            case actions.StartHeartbeats() | actions.SetReports() | actions.StopHeartbeats():
                self._heartbeats(action)
            case actions.StartWatches():
                self._start_watches(action)
            case actions.ReconnectWatches():
                for reflector in (*self.watches, *self._informers.reflectors()):
                    reflector.reconnect()
            case actions.ReconnectSliceWatch():
                self.watches[0].reconnect()
            case actions.ResumeSliceWatch():
                self.watches[0].skip_reconnect_delay()
            case actions.ResumeMemberWatch():
                self.watches[1].skip_reconnect_delay()
            case actions.StopWatches():
                for watch in self.watches:
                    watch.stop()
            case _ if isinstance(action, ApiRequest):
                self._ticker.spawn(self._request(action))
            case _:
                for observer in self.observers:
                    observer(action)
                if self._machine.state is State.LEFT:
                    self._left.set()

    async def _request(self, request: ApiRequest) -> None:
        try:
            if isinstance(request, actions.RefreshRing | actions.DeleteMember):
                result = await self._send(request)
            else:
                result = await retry_once_ready(self._client.transport, lambda: self._send(request))
        except Exception as error:
            self._handle(self._machine.request_failed, request, error, _clock.now())
        else:
            self._handle(self._machine.request_succeeded, request, result, _clock.now())

    async def _send(self, request: ApiRequest) -> kinds.Ring | kinds.Member | None:
        match request:
            case actions.CreateMember(member):
                return await self._client.create_member(member)
            case actions.GetMember(name):
                return await self._client.get_member(name)
            case actions.ReadRing():
                ring = await self._client.get_ring(create=not self._machine.has_joined)
                for check in self.ring_checks:
                    check(ring.spec)
                return ring
            case actions.RefreshRing():
                return await self._client.get_ring()
            case actions.DeleteMember(reference):
                await self._client.delete_member(reference)
            case actions.CheckAccess():
                await self._check_access()
        return None

    def _start_watches(self, action: actions.StartWatches) -> None:
        def target(plural: str, selector: str) -> ListTarget:
            path = kinds.resource_path(plural, self._client.namespace)
            return ListTarget(f"{kinds.API_VERSION}/{plural}", path, field_selector=selector)

        transport, monitor = self._client.transport, self._machine.slice_watch
        slices: CollectionWatch = CollectionWatch(
            MonitoredTransport(
                transport, monitor, action.silence_seconds, lambda: slices.store.position, self._ticker.wake
            ),
            target("virtualnodeslices", f"member={action.name}"),
            self._slice_changed,
            timing=action.slice_timing,
            on_status=lambda healthy: self._machine.slice_watch_changed(_clock.now(), healthy=healthy),
        )
        if action.created_version and (listing := slices.store.begin_list(_clock.now())):
            slices.store.finish_list(listing, action.created_version)
        self.watches = [slices]
        if action.member_timing:
            own = target("members", f"metadata.name={action.name}")
            self.watches.append(
                CollectionWatch(transport, own, self._member_changed, timing=action.member_timing)
            )
        for watch in self.watches:
            watch.start()

    def _slice_changed(self, change: Change) -> None:
        vslice = _decode_slice(change.entry.json)
        self._handle(self._machine.slice_changed, vslice, _clock.now(), deleted=change.new is None)

    def _member_changed(self, change: Change) -> None:
        member = _decode_member(change.entry.json)
        self._handle(self._machine.member_changed, member, _clock.now(), deleted=change.new is None)
