"""A member's life on the event loop: start-up, registering, leaving, and the tick that drives the cores."""

import asyncio
import logging
import math
import os
from collections.abc import Callable, Coroutine
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from random import Random
from typing import Any, Protocol, TypeVar

import msgspec

from vnodeslice import _clock
from vnodeslice._api import kinds
from vnodeslice._core.backoff import backoff
from vnodeslice._core.cache import Change
from vnodeslice._core.codec import Placement
from vnodeslice._core.gate import Tenure
from vnodeslice._core.lease import Reports
from vnodeslice._core.membership import Membership
from vnodeslice._core.pacing import Pace, registration_pace, slices_pace
from vnodeslice._core.store import Store
from vnodeslice._heartbeats import Heartbeats, end_process
from vnodeslice._informer import Feed
from vnodeslice._kube.connection import Connection
from vnodeslice._kube.credentials import Credentials
from vnodeslice._kube.discovery import Discovery, await_readiness
from vnodeslice._kube.errors import ApiError, ConfigurationError, Unreachable
from vnodeslice._narration import Complaint, Narrator
from vnodeslice._reflector import Reflector
from vnodeslice._registrar import NotYet, Registrar, Registration
from vnodeslice._resource import Resource

log = logging.getLogger("vnodeslice")
T = TypeVar("T")

_RING_REREAD_SECONDS = 5.0
_decode_slice = msgspec.json.Decoder(kinds.VirtualNodeSlice).decode
_decode_member = msgspec.json.Decoder(kinds.Member).decode


@dataclass(frozen=True)
class Settings:
    spec: kinds.MemberSpec
    namespace: str | None
    create_ring: bool
    shutdown_timeout: float
    kubeconfig: str | os.PathLike[str] | None
    context: str | None
    shard_selector: bool = False


class Service(Protocol):
    """Something that starts work when the gate allows, such as a controller."""

    def check(self, spec: kinds.RingSpec) -> None:
        """Raise ConfigurationError if it cannot work on such a ring."""

    def pump(self) -> None: ...


class Runtime:
    """Made before its loop runs, and run once. Only `call_soon` is for other threads."""

    connection: Connection
    discovery: Discovery
    _registrar: Registrar
    _heartbeats: Heartbeats | None = None

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.membership = Membership(shutdown_timeout=settings.shutdown_timeout)
        self.gate = self.membership.gate
        self.namespace = settings.namespace or ""
        self.name = ""
        self.feeds: list[Feed] = []
        self.services: list[Service] = []
        self.loop: asyncio.AbstractEventLoop | None = None
        self.started = False
        self.ended = False
        self.failure: ConfigurationError | None = None
        self.waiting = Complaint()
        self.advanced_at = -math.inf
        self._narrator = Narrator(self.membership, self.laggards)
        self.membership.listeners.append(self._narrator)
        self._checked = False  # whether start-up has got past connecting the informers
        self._watches: list[Reflector] = []  # of our slices and our registration
        self._seen_gone = False
        self._ring_read_at = -math.inf
        self._reports = Reports()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._advanced = asyncio.Event()
        self._timer: asyncio.Handle | None = None
        self._awake = False

    async def run(self) -> None:
        """Until the member has left. Raises ConfigurationError."""
        settings = self.settings
        self.loop = asyncio.get_running_loop()
        async with AsyncExitStack() as stack:
            stack.callback(self.end)
            self.wake()
            credentials = await asyncio.to_thread(Credentials.load, settings.kubeconfig, settings.context)
            self.namespace = settings.namespace or credentials.namespace
            self.connection = await stack.enter_async_context(Connection(credentials))
            stack.push_async_callback(self._stop_tasks)
            self.discovery = Discovery(self.connection)
            self._registrar = Registrar(
                self.connection, self.namespace, settings.spec, by_uid=settings.shard_selector
            )
            self._heartbeats = Heartbeats(credentials, self.namespace, self.membership, self)
            stack.push_async_callback(self._stop_heartbeats, self._heartbeats)
            await self._patiently(self._check, strict=True)
            while registration := await self._patiently(self._register, strict=not self.started):
                await self._be_member(registration, self._heartbeats)
        if self.failure is not None:
            raise self.failure

    def add_feed(self, feed: Feed) -> None:
        self.feeds.append(feed)
        self.membership.add_store(feed.store, _clock.now())
        if self._checked and not self.ended:
            self.spawn(self._connect_late(feed))

    def leave(self, *, at_once: bool = False) -> None:
        if not self.membership.leaving and self.membership.uid:
            log.info("Leaving the ring: handing over %d slices", len(self.membership.tenures))
        self.membership.leave(_clock.now(), at_once=at_once)
        self.wake()

    def fail(self, error: ConfigurationError) -> None:
        self.failure = self.failure or error
        self.leave()

    def laggards(self, tenure: Tenure) -> list[str]:
        return [feed.resource.name for feed in self.feeds if not feed.store.is_fresh(tenure.range)]

    def on_loop(self) -> bool:
        try:
            return asyncio.get_running_loop() is self.loop
        except RuntimeError:
            return False

    def call_soon(self, call: Callable[[], object]) -> None:
        """On the member's loop, or at once if this is that loop or there is none yet."""
        if self.loop is None or self.on_loop():
            call()
        elif not self.ended:
            self.loop.call_soon_threadsafe(call)

    def spawn(self, job: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """A task that ends with the member at the latest."""
        task = asyncio.create_task(job)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def until(self, condition: Callable[[], object], deadline: float = math.inf) -> None:
        """`condition` is looked at after every tick."""
        while not condition() and not self.ended and (left := deadline - _clock.now()) > 0:
            with suppress(TimeoutError):
                async with asyncio.timeout(left if left < math.inf else None):
                    await self._advanced.wait()

    # The tick.

    def wake(self) -> None:
        """Advance the cores soon. Calls in one turn of the loop collapse."""
        if self.loop is not None and not self._awake and not self.ended:
            self._awake = True
            if self._timer is not None:
                self._timer.cancel()
            self._timer = self.loop.call_soon(self._advance, self.loop)

    def _advance(self, loop: asyncio.AbstractEventLoop) -> None:
        self._awake = False
        self._timer = loop.call_later(_clock.TICK_SECONDS, self.wake)
        now = _clock.now()
        self.membership.advance(now)
        reflectors = self._reflectors()
        for reflector in reflectors:
            reflector.drive(now)
        if (reports := self.membership.reports()) != self._reports and self._heartbeats is not None:
            self._reports = reports
            self._heartbeats.report(reports)
        for service in self.services:
            service.pump()
        self._narrator.tell(now)
        wake_at = min(
            [self.membership.wake_at(now), *(reflector.store.wake_at() for reflector in reflectors)]
        )
        if not self._awake and wake_at < now + _clock.TICK_SECONDS:
            self._timer.cancel()
            self._timer = loop.call_later(max(0.001, wake_at - _clock.now()), self.wake)
        self.advanced_at = _clock.now()
        self._advanced.set()
        self._advanced.clear()

    def _reflectors(self) -> list[Reflector]:
        return [*self._watches, *(feed.reflector for feed in self.feeds if feed.reflector is not None)]

    # Start-up.

    async def _patiently(self, attempt: Callable[[], Coroutine[Any, Any, T]], *, strict: bool) -> T | None:
        """Retry until it works or the member leaves. At start-up, refusals that will not pass are fatal."""

        async def checked_attempt() -> T:
            try:
                return await attempt()
            except (ApiError, ConfigurationError) as error:
                if isinstance(error, ApiError) and error.code != 403:
                    raise
            # A kube-apiserver that has just started denies rights and resources that it has yet to read.
            await await_readiness(self.connection)
            return await attempt()

        failures, rng = 0, Random()
        while not self.membership.leaving:
            task = self.spawn(checked_attempt())
            await asyncio.wait([task], timeout=_clock.TICK_SECONDS)
            while not task.done() and not self.membership.leaving:
                await asyncio.wait([task], timeout=_clock.TICK_SECONDS)
            if not task.done():
                task.cancel()
                break
            try:
                result = task.result()
            except NotYet as error:
                self.waiting.say(f"Waiting for {error}")
            except (ApiError, Unreachable, msgspec.DecodeError) as error:
                if strict and isinstance(error, ApiError) and error.code in (400, 401, 403, 422):
                    cause = {401: "the credentials are refused", 403: "too little RBAC"}
                    raise ConfigurationError(f"{cause.get(error.code, 'refused')}: {error}") from None
                self.waiting.say(f"Waiting for the API server: {error}")
                await self._pause(min(getattr(error, "retry_after", None) or 0.0, 30.0))
            else:
                self.waiting.clear()
                return result
            failures += 1
            await self._pause(backoff(failures, rng, first=0.2, most=3.0))
        return None

    async def _pause(self, seconds: float) -> None:
        await self.until(lambda: self.membership.leaving, _clock.now() + seconds)

    async def _check(self) -> None:
        await self._registrar.check(create_ring=self.settings.create_ring)
        refusals: dict[str, None] = {}  # all at once, so that one restart is enough
        for feed in self.feeds:  # also those that are added meanwhile
            try:
                if feed.reflector is None:
                    await self._connect(feed)
            except ConfigurationError as error:
                refusals[str(error).rstrip(".")] = None
        if refusals:
            raise ConfigurationError(". Also, ".join(refusals))
        self._checked = True

    async def _connect(self, feed: Feed) -> None:
        await feed.connect(self.connection, self.discovery, lambda: self.membership.spec.shard_by, self.wake)
        self.wake()

    async def _connect_late(self, feed: Feed) -> None:
        try:
            await self._patiently(lambda: self._connect(feed), strict=True)
        except ConfigurationError as error:
            log.error("Cannot watch %s: %s", feed.resource.name, error)
            self.fail(error)

    async def _register(self) -> Registration:
        ring = await self._registrar.ring()
        for service in self.services:
            service.check(ring.spec)
        self.membership.set_ring(ring)
        self._ring_read_at = _clock.now()
        return await self._registrar.register(ring)

    # One registration.

    async def _be_member(self, registration: Registration, heartbeats: Heartbeats) -> None:
        membership, member, lease = self.membership, registration.member, registration.lease
        membership.register(member.uid, lease, _clock.now())
        self.name, self.started, self._seen_gone = member.name, True, False
        self._reports = Reports()
        heartbeats.begin(member, lease)
        paces = [pace(membership.spec, lease.duration) for pace in (slices_pace, registration_pace)]
        self._watches = [
            self._watch("virtualnodeslices", f"member={member.name}", self._slice_changed, paces[0]),
            self._watch("members", f"metadata.name={member.name}", self._member_changed, paces[1]),
        ]
        log.info("Joined the ring %s/%s as %s", self.namespace, self.settings.spec.ring, member.name)
        self.wake()
        await self.until(lambda: not membership.uid or membership.leaving)
        if membership.uid:
            asking = self.spawn(self._ask_to_leave(member))
            await self.until(lambda: not membership.uid or membership.stopped, membership.give_up_at)
            # The heartbeats now say `stopped`. Once the lease has run out, there is no need to.
            await self.until(lambda: not membership.uid, min(membership.give_up_at, lease.deadline))
            asking.cancel()
        elif not membership.leaving:
            # A 410 can overtake the watch's news that we were asked to leave.
            self._watches[1].hurry()
            self.wake()
            await self.until(lambda: self._seen_gone, _clock.now() + 1.0)
        heartbeats.end()
        watches, self._watches = self._watches, []
        for watch in watches:
            await watch.close()
        membership.lose(_clock.now())
        self.wake()
        await self.until(lambda: not membership.tenures or _clock.now() >= membership.give_up_at)
        if self.gate.working:
            end_process()
        if membership.leaving:
            log.info("Left the ring")

    def _watch(self, plural: str, selector: str, listener: Callable[[Change], None], pace: Pace) -> Reflector:
        store = Store(sharded=False)
        store.cache.subscribe(listener)
        return Reflector(
            self.connection,
            Resource(f"{kinds.API_VERSION}/{plural}", field_selector=selector),
            kinds.resource_path(plural, self.namespace),
            store,
            lambda: Placement(None),
            self.wake,
            pace=pace,
        )

    def _slice_changed(self, change: Change) -> None:
        now = _clock.now()
        if change.new is not None:
            self.membership.observe(_decode_slice(change.new.json), now)
        elif change.old is not None:
            self.membership.forget(_decode_slice(change.old.json), now)
        # The ring's timeouts matter only while slices move. Watching it would send its status to everyone.
        if now - self._ring_read_at >= _RING_REREAD_SECONDS:
            self._ring_read_at = now
            self.spawn(self._reread_ring())
        self.wake()

    async def _reread_ring(self) -> None:
        with suppress(NotYet, ApiError, Unreachable):
            ring = await self._registrar.ring()
            if ring.metadata.uid == self.membership.ring_uid:
                self.membership.set_ring(ring)
                self.wake()

    def _member_changed(self, change: Change) -> None:
        entry = change.new or change.old
        if entry is None:
            return
        member = _decode_member(entry.json)
        if member.status.phase == "Leaving" or member.metadata.deletion_timestamp:
            self.leave()
        if change.new is None or member.status.phase == "Evicted":
            self._seen_gone = True
            self.gone(member.metadata.uid)

    def blind_since(self) -> float:
        watches = self._watches
        return watches[0].failing_since if watches else math.inf

    def renewed(self, uid: str, status: kinds.HeartbeatStatus, after_outage: bool) -> None:
        if uid == self.membership.uid:
            self.gate.meter.ask(status.load_after_seconds, _clock.now())
            if status.phase == "Leaving":
                self.leave()
            if after_outage:
                for reflector in self._reflectors():
                    reflector.reconnect()
            self.wake()

    def gone(self, uid: str) -> None:
        if uid == self.membership.uid:
            if not self.membership.leaving:
                log.warning(
                    "The registration %s is gone or evicted: stopping all work to join anew", self.name
                )
            self.membership.lose(_clock.now())
        self.wake()

    async def _ask_to_leave(self, member: kinds.MemberReference) -> None:
        while True:
            try:
                return await self._registrar.ask_to_leave(member)
            except (ApiError, Unreachable) as error:
                self.waiting.say(f"Cannot ask to leave, retrying: {error}")
                await asyncio.sleep(0.5)

    # The end.

    async def _stop_heartbeats(self, heartbeats: Heartbeats) -> None:
        """Even a member that is cancelled or has failed keeps its guard until its work has stopped."""
        self._heartbeats = None
        heartbeats.end()
        self.membership.leave(_clock.now(), at_once=True)
        self.membership.lose(_clock.now())
        self.wake()
        await self.until(lambda: not self.gate.working)
        await heartbeats.close()

    async def _stop_tasks(self) -> None:
        self.end()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, *(r.close() for r in self._reflectors()), return_exceptions=True)

    def end(self) -> None:
        self.ended = True
        if self._timer is not None:
            self._timer.cancel()
        self._advanced.set()
