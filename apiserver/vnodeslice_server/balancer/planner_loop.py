"""Runs the planner for all rings, for as long as this replica holds the office."""

import asyncio
import contextlib
import logging
import math
import time
import uuid
from dataclasses import replace

from vnodeslice_server.balancer.plan.phases import AsOf
from vnodeslice_server.balancer.plan.planner import plan
from vnodeslice_server.balancer.plan.status import status_write
from vnodeslice_server.balancer.plan.view import RingKey, RingView, RingViews
from vnodeslice_server.registry.strategy import timestamp
from vnodeslice_server.storage.errors import OutOfSpace, StorageError
from vnodeslice_server.storage.records import Guard, Write
from vnodeslice_server.storage.store import Store

log = logging.getLogger(__name__)

_RETRY_SECONDS = 1.0
_MIN_PAUSE_SECONDS = 0.01
_PAUSE_PER_PLANNING_SECOND = 4
"""Planning takes at most a fifth of the event loop, however fast events come."""


class PlannerLoop:
    def __init__(self, store: Store, in_office: Guard) -> None:
        self._store = store
        self._in_office = in_office
        self._views = RingViews(store.cache, self._changed)
        self._wakers: dict[RingKey, asyncio.Event] = {}
        self._unattended: dict[RingKey, None] = {}
        self._new_rings = asyncio.Event()

    async def run(self) -> None:
        """Each ring has a task of its own, so that a large one holds up no other."""
        self._store.add_observer(self._views)
        try:
            for _ in self._views.restart_in_steps(time.monotonic()):
                await asyncio.sleep(0)
            async with asyncio.TaskGroup() as tasks:
                while await self._new_rings.wait():
                    self._new_rings.clear()
                    keys, self._unattended = self._unattended, {}
                    for key in keys:
                        tasks.create_task(self._attend(key))
        finally:
            self._store.remove_observer(self._views)

    def _changed(self, key: RingKey) -> None:
        if key not in self._wakers:
            self._wakers[key] = asyncio.Event()
            self._unattended[key] = None
            self._new_rings.set()
        self._wakers[key].set()

    async def _attend(self, key: RingKey) -> None:
        waker, complaint = self._wakers[key], ""
        while view := self._views.rings.get(key):
            waker.clear()
            try:
                again_at = await self._round(view)
                complaint = ""
            except StorageError as error:
                if complaint != (complaint := str(error)):
                    log.warning("ring %s/%s: %s", *key, error)
                if isinstance(error, OutOfSpace):
                    view.restart_move_timeouts(time.monotonic())
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            except Exception:
                log.exception("ring %s/%s: planning failed", *key)
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(None if again_at == math.inf else again_at - time.monotonic()):
                    await waker.wait()
        del self._wakers[key]

    async def _round(self, view: RingView) -> float:
        now, at = time.monotonic(), AsOf(self._store.cache.revision, timestamp())
        planned = plan(view, now, at, lambda: str(uuid.uuid4()), self._store.doubt_until)
        status, status_at = status_write(view, planned.unbalanced_reason, now, at)
        pause = max(_MIN_PAUSE_SECONDS, _PAUSE_PER_PLANNING_SECOND * (time.monotonic() - now))
        await self._commit(planned.writes)
        if status:  # last, since a new slice is guarded by the Ring's revision
            await self._commit([status])
            view.status_written_at = now
        if planned.writes or status:
            await self._store.sync()  # or the next round would plan the same writes again
        await asyncio.sleep(max(0, now + pause - time.monotonic()))
        return now if planned.writes else min(planned.replan_at, status_at)

    async def _commit(self, writes: list[Write]) -> None:
        guarded = [replace(write, guards=(*write.guards, self._in_office)) for write in writes]
        await self._store.commit_all(guarded)
