"""Serves heartbeats, on any replica: renews the member's lease, then applies its reports."""

import asyncio
import logging
import time
from collections.abc import Callable

from msgspec.structs import replace

from vnodeslice._api.kinds import GROUP, Heartbeat, HeartbeatSpec, HeartbeatStatus, MemberReference
from vnodeslice_server.balancer.heartbeat import handoff_reports
from vnodeslice_server.balancer.heartbeat.load_reports import LoadReports
from vnodeslice_server.balancer.heartbeat.steps import HEARTBEATS
from vnodeslice_server.balancer.plan.phases import AsOf, MemberEntry
from vnodeslice_server.machinery import errors
from vnodeslice_server.machinery.errors import StatusError, Subject, show
from vnodeslice_server.registry.members import MEMBERS
from vnodeslice_server.registry.strategy import Caller, timestamp
from vnodeslice_server.storage.errors import StorageError, Unavailable
from vnodeslice_server.storage.records import Write
from vnodeslice_server.storage.store import Store

log = logging.getLogger(__name__)

_ROUNDS = 8
_REPORT_SHARE_OF_LEASE = 0.1
"""The renewal counts only once the member has our answer, so reports may delay that by no more than this."""


class HeartbeatHandler:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._loads = LoadReports(store.cache)
        self._loads.restart(time.monotonic())
        store.add_observer(self._loads)
        self._renewing: set[int] = set()
        self._reporting: dict[str, asyncio.Task[None]] = {}

    async def beat(
        self, heartbeat: Heartbeat, caller: Caller, waiting: Callable[[], None] = lambda: None
    ) -> Heartbeat:
        """`waiting` is called before a wait for etcd that need not hold up others' heartbeats."""
        namespace, spec = heartbeat.metadata.namespace, heartbeat.spec
        member = await self._registration(namespace, spec.member)
        self._require_sender(member, caller)
        if spec.stopped:
            if not caller.dry_run:
                waiting()
                await self._apply(
                    member, lambda now, at: handoff_reports.writes_to_stop(now, self._store.cache, at)
                )
            return heartbeat
        if member.obj.status.phase == "Evicted":  # which never goes back, so even a stale cache may say it
            raise _gone(spec.member, "was evicted, because it held on to a Draining slice")
        seconds = member.obj.status.lease_duration_seconds
        if not caller.dry_run:
            seconds = await self._renew(member, spec.member, waiting)
            if spec.ready or spec.released or self._loads.has_writes(spec.load, member, time.monotonic()):
                waiting()
                await self._report(member, spec, seconds * _REPORT_SHARE_OF_LEASE)
        status = HeartbeatStatus(
            phase=member.obj.status.phase,
            lease_duration_seconds=seconds,
            load_after_seconds=self._loads.wanted_after(member, time.monotonic()),
        )
        return replace(heartbeat, status=status)

    def _cached(self, namespace: str, name: str, uid: str) -> MemberEntry | None:
        member = self._store.cache[MEMBERS.stored].get(namespace, name)
        return member if member and member.obj.metadata.uid == uid else None

    async def _registration(self, namespace: str, reference: MemberReference) -> MemberEntry:
        return self._cached(namespace, reference.name, reference.uid) or await self._confirmed(
            namespace, reference
        )

    async def _confirmed(self, namespace: str, reference: MemberReference) -> MemberEntry:
        """410 is final, so it is said only after a consistent read."""
        member = await self._store.get(MEMBERS.stored, namespace, reference.name)
        if member is None or member.obj.metadata.uid != reference.uid:
            raise _gone(reference, "is no longer registered")
        return member

    def _require_sender(self, member: MemberEntry, caller: Caller) -> None:
        if caller.user != member.obj.status.registered_by:
            why = f"User {show(caller.user)} did not register the Member {show(member.obj.metadata.name)}"
            raise errors.forbidden(Subject(GROUP, HEARTBEATS.plural), "", why)

    async def _renew(
        self, member: MemberEntry, reference: MemberReference, waiting: Callable[[], None]
    ) -> int:
        """Renewals share a write, so more at once cost less. But each member has a claim to only one."""
        if first := member.lease not in self._renewing:
            self._renewing.add(member.lease)
            waiting()
        try:
            if seconds := await self._store.renew(member.lease):
                return seconds
        finally:
            if first:
                self._renewing.remove(member.lease)
        await self._confirmed(member.obj.metadata.namespace, reference)
        raise Unavailable("etcd did not renew the lease, although the Member is still there")

    async def _report(self, member: MemberEntry, spec: HeartbeatSpec, seconds: float) -> None:
        """The member repeats its reports, so neither their failure nor their delay fails the renewal."""
        uid = member.obj.metadata.uid

        def decide(current: MemberEntry, at: AsOf) -> list[Write]:
            load = self._loads.writes_for(spec.load, current, time.monotonic(), at)
            return handoff_reports.writes_for(spec, current, self._store.cache, at) + load

        async def report() -> None:
            try:
                await self._apply(member, decide)
            except StorageError as error:
                log.warning("could not apply the reports of %s: %s", member.key, error)
            finally:
                del self._reporting[uid]

        loop = asyncio.get_running_loop()
        give_up_at = loop.time() + seconds
        if earlier := self._reporting.get(uid):  # one at a time for each member, which bounds them
            await asyncio.wait([earlier], timeout=seconds)
        if uid not in self._reporting:
            task = self._reporting[uid] = asyncio.create_task(report())
            await asyncio.wait([task], timeout=max(0, give_up_at - loop.time()))

    async def _apply(self, member: MemberEntry, decide: Callable[[MemberEntry, AsOf], list[Write]]) -> None:
        """Decide from a fresh view and commit, until nothing is left to do."""
        store, meta = self._store, member.obj.metadata
        for _ in range(_ROUNDS):
            await store.sync()
            current = self._cached(meta.namespace, meta.name, meta.uid)
            writes = decide(current, AsOf(store.cache.revision, timestamp())) if current else []
            if not writes:
                return
            await store.commit_all(writes)
        raise Unavailable("the slices keep changing")


def _gone(reference: MemberReference, why: str) -> StatusError:
    return StatusError(
        410, "Gone", f"the Member {show(reference.name)} with the uid {show(reference.uid)} {why}"
    )
