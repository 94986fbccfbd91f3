"""Runs the planner for all rings, for as long as this replica is the elected planner."""

import asyncio
import contextlib
import logging
import math
import time
import uuid
from dataclasses import dataclass, field, replace
from functools import partial
from weakref import WeakValueDictionary

from vnodeslice_server.balancer.actions import Action, CommitWrites
from vnodeslice_server.balancer.driver import drive
from vnodeslice_server.balancer.plan.phases import AsOf
from vnodeslice_server.balancer.plan.ring_views import RingKey, RingViews
from vnodeslice_server.balancer.plan.round import plan_round
from vnodeslice_server.registry.strategy import timestamp
from vnodeslice_server.storage.errors import OutOfSpace, StorageError
from vnodeslice_server.storage.records import Guard, GuardedWrite
from vnodeslice_server.storage.store import Store
from vnodeslice_server.storage.tasks import for_each

log = logging.getLogger(__name__)

_RETRY_SECONDS = 1.0
_MIN_PAUSE_SECONDS = 0.01
_PAUSE_PER_PLANNING_SECOND = 4
"""This pause limits a namespace's planning to a quarter of the event loop's time."""
_CONCURRENT_COMMITS = 16
"""More would lengthen each iteration of the event loop, and with it every other namespace's joins."""


@dataclass
class _NamespaceShare:
    """The rings of a namespace take turns at this, so that many of them get no more than one would."""

    planning: asyncio.Lock = field(default_factory=asyncio.Lock)
    next_plan_at: float = -math.inf
    commits: asyncio.Semaphore = field(default_factory=partial(asyncio.Semaphore, _CONCURRENT_COMMITS))


class PlannerLoop:
    def __init__(self, store: Store, still_elected: Guard) -> None:
        self._store = store
        self._still_elected = still_elected
        self._views = RingViews(store.cache, self._changed)
        self._wakeups: dict[RingKey, asyncio.Event] = {}
        self._shares: WeakValueDictionary[str, _NamespaceShare] = WeakValueDictionary()
        self._new_rings: asyncio.Queue[RingKey] = asyncio.Queue()
        """The rings that have no task yet. Each ring is in the queue at most once."""

    async def run(self) -> None:
        """Plan until cancelled. Each ring has its own task, so a large ring does not delay the others."""
        self._store.add_observer(self._views)
        try:
            for _ in self._views.restart_in_steps(time.monotonic()):
                await asyncio.sleep(0)
            async with asyncio.TaskGroup() as tasks:
                while True:
                    tasks.create_task(self._run_ring(await self._new_rings.get()))
        finally:
            self._store.remove_observer(self._views)

    def _changed(self, key: RingKey) -> None:
        if key not in self._wakeups:
            self._wakeups[key] = asyncio.Event()
            self._new_rings.put_nowait(key)
        self._wakeups[key].set()

    async def _run_ring(self, key: RingKey) -> None:
        wakeup, last_error = self._wakeups[key], ""
        share = self._shares.setdefault(key[0], _NamespaceShare())
        while key in self._views.rings:
            try:
                replan_at = await self._round(key, share)
                last_error = ""
            except StorageError as error:
                if last_error != (last_error := str(error)):
                    log.warning("could not commit the plan of ring %s/%s: %s", *key, error)
                if isinstance(error, OutOfSpace) and (view := self._views.rings.get(key)):
                    view.restart_move_timeouts(time.monotonic())
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            except Exception:
                log.exception("planning failed for ring %s/%s", *key)
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(None if replan_at == math.inf else replan_at - time.monotonic()):
                    await wakeup.wait()
        del self._wakeups[key]

    async def _round(self, key: RingKey, share: _NamespaceShare) -> float:
        async with share.planning:
            if (pause := share.next_plan_at - time.monotonic()) > 0:
                await asyncio.sleep(pause)
            if (view := self._views.rings.get(key)) is None:
                return time.monotonic()
            self._wakeups[key].clear()
            now, as_of = time.monotonic(), AsOf(self._store.cache.revision, timestamp())
            steps = plan_round(view, now, as_of, lambda: str(uuid.uuid4()), self._store.doubt_until)
            share.next_plan_at = now + _PAUSE_PER_PLANNING_SECOND * (time.monotonic() - now)
        replan_at = await drive(steps, partial(self._perform, share))
        await asyncio.sleep(max(0, now + _MIN_PAUSE_SECONDS - time.monotonic()))
        return replan_at

    async def _commit(self, share: _NamespaceShare, write: GuardedWrite) -> None:
        async with share.commits:
            await self._store.commit(replace(write, guards=(*write.guards, self._still_elected)))

    async def _perform(self, share: _NamespaceShare, action: Action) -> None:
        if isinstance(action, CommitWrites):
            await for_each(action.writes, partial(self._commit, share), concurrency=_CONCURRENT_COMMITS)
        else:  # The only other action of a round is SyncCache.
            await self._store.sync()
