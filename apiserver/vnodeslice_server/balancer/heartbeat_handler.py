"""Serves heartbeats on any replica, by running their steps against the Store."""

import asyncio
import logging
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from vnodeslice._api.kinds import Heartbeat
from vnodeslice_server.balancer.actions import (
    Action,
    ApplyReports,
    CommitWrites,
    ReadMember,
    RenewLease,
    SyncCache,
)
from vnodeslice_server.balancer.driver import drive
from vnodeslice_server.balancer.heartbeat.departures import Departures
from vnodeslice_server.balancer.heartbeat.member_reports import MemberReports
from vnodeslice_server.balancer.heartbeat.steps import heartbeat_steps
from vnodeslice_server.balancer.plan.phases import AsOf
from vnodeslice_server.registry.members import MEMBERS
from vnodeslice_server.registry.strategy import Caller, timestamp
from vnodeslice_server.storage.errors import StorageError
from vnodeslice_server.storage.store import Store

log = logging.getLogger(__name__)


class HeartbeatHandler:
    def __init__(self, store: Store, has_spare_bytes: Callable[[str], bool] = lambda namespace: True) -> None:
        self._store = store
        self._reports = MemberReports(store.cache, has_spare_bytes)
        self._reports.restart(time.monotonic())
        store.add_observer(self._reports)
        self.departures = Departures()
        store.add_observer(self.departures)
        self._renewing: set[int] = set()
        self._reporting: dict[str, asyncio.Task[None]] = {}

    async def handle(
        self, heartbeat: Heartbeat, caller: Caller, release_seats: Callable[[], None] = lambda: None
    ) -> Heartbeat:
        """`release_seats` is called before a wait for etcd that should not delay other heartbeats."""
        steps = heartbeat_steps(
            heartbeat, caller, self._store.cache, self._reports, self.departures, time.monotonic()
        )
        return await drive(steps, partial(self._perform, release_seats))

    async def _perform(self, release_seats: Callable[[], None], action: Action) -> Any:
        match action:
            case RenewLease():
                return await self._renew(action.lease, release_seats)
            case ReadMember():
                return await self._store.get(MEMBERS.stored, action.namespace, action.name)
            case SyncCache():
                release_seats()
                await self._store.sync()
                return AsOf(self._store.cache.revision, timestamp())
            case CommitWrites():
                await self._store.commit_all(action.writes)
            case ApplyReports():
                release_seats()
                await self._apply_reports(action)
        return None

    async def _renew(self, lease: int, release_seats: Callable[[], None]) -> int:
        """Each member may have one renewal outside flow control.

        Renewals share one stream to etcd, so letting many of them wait at once costs little.
        """
        if first := lease not in self._renewing:
            self._renewing.add(lease)
            release_seats()
        try:
            return await self._store.renew(lease)
        finally:
            if first:
                self._renewing.remove(lease)

    async def _apply_reports(self, action: ApplyReports) -> None:
        """Each member's reports are applied by one task at a time, which bounds the number of tasks."""
        uid = action.member.obj.metadata.uid

        async def apply() -> None:
            try:
                await drive(action.steps, partial(self._perform, lambda: None))
            except StorageError as error:
                log.warning("could not apply the reports of %s: %s", action.member.key, error)
            finally:
                del self._reporting[uid]

        loop = asyncio.get_running_loop()
        deadline = loop.time() + action.timeout_seconds
        if earlier := self._reporting.get(uid):
            await asyncio.wait([earlier], timeout=action.timeout_seconds)
        if uid not in self._reporting:
            task = self._reporting[uid] = asyncio.create_task(apply())
            await asyncio.wait([task], timeout=max(0, deadline - loop.time()))
