"""Stands in for kopf's watcher of one resource in one namespace, with a sharded informer."""

import asyncio
import contextvars
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

from vnodeslice import Event, Member, Resource
from vnodeslice_kopf._backlog import EventType, Object, RawEvent
from vnodeslice_kopf._placement import ring_key
from vnodeslice_kopf._worker import Processor, Shared, Worker

log = logging.getLogger("vnodeslice.kopf")

MAX_UNSEEN_OBJECTS = 1000
_SWEEP_SECONDS = 5.0
_RESUMED_AT_ONCE = 16  # So many objects of an arriving slice start in one turn of the event loop.
_NOMINAL_WORKERS = 100  # Without a limit, the ring's utilization is measured against this.


@dataclass(frozen=True)
class Kind:
    """What kopf does with one resource."""

    resource: str
    namespace: str
    label_selector: str
    field_selector: str
    events_only: bool  # It has no change handler, timer or daemon.
    new_processor: Callable[[], Processor]
    ready_for: Callable[[Object], Awaitable[None]]
    worker_limit: int | None
    error_delays: Sequence[float]
    exit_timeout: float


class ShardedWatch:
    def __init__(self, member: Member, kind: Kind) -> None:
        self._member = member
        self._kind = kind
        self._workers: dict[str, Worker] = {}
        self._unseen: dict[Worker, None] = {}
        self._slots = asyncio.Semaphore(kind.worker_limit) if kind.worker_limit else nullcontext()
        self._resuming = asyncio.Semaphore(_RESUMED_AT_ONCE)
        resource = Resource(
            kind.resource,
            label_selector=kind.label_selector,
            field_selector=kind.field_selector,
            key=self._hold_key if kind.events_only else None,
        )
        informer = member.informer(resource, namespace=kind.namespace)
        name = f"{kind.resource} in {kind.namespace}" if kind.namespace else kind.resource
        self._shared = Shared(
            member,
            informer,
            member.report_queue(name, informer, workers=kind.worker_limit or _NOMINAL_WORKERS),
            kind.new_processor,
            self._turn,
            kind.error_delays,
            contextvars.copy_context(),
            self._forget,
        )

    async def run(self) -> None:
        """Run until kopf cancels it, because the operator exits or the resource or namespace is gone."""
        try:
            self._shared.informer.on_event(self._deliver)
            while True:
                await asyncio.sleep(_SWEEP_SECONDS)
                # An informer says nothing when a slice leaves, and an idle object has no hold to tell it.
                for worker in self._workers.values():
                    if not (worker.final or self._member.owns(worker.hold_key) or worker.cached()):
                        worker.retire()
        finally:
            await self._close()

    def _deliver(self, event: Event) -> None:
        uid = event.object["metadata"].get("uid", "")
        worker = self._workers.get(uid or event.key)
        type = _type_of(event)
        if worker is not None and (event.moved or type is None):
            worker.retire()  # Another replica has the object now, or may have had it since.
        if event.moved and event.type == "deleted":
            return
        if worker is None or worker.final:
            worker = Worker(self._shared, event.key, uid, self._hold_key(event.object), worker)
            self._workers[uid or event.key] = worker
        worker.add(type, event.object)
        if worker.came_and_went and not self._member.owns(worker.hold_key):
            self._limit_unseen(worker)

    def _limit_unseen(self, worker: Worker) -> None:
        """A pause can last for ever, while objects go on being created and deleted."""
        self._unseen[worker] = None
        if len(self._unseen) > MAX_UNSEEN_OBJECTS:
            del self._unseen[oldest := next(iter(self._unseen))]
            if oldest.came_and_went:
                log.debug("Dropping the events of %r, which came and went during a pause", oldest.key)
                oldest.retire("RESOURCE_DELETED")

    def _hold_key(self, body: Mapping[str, Any]) -> str:
        return ring_key(body, by_uid=self._member.shard_by == "UID", with_owner=self._kind.events_only)

    @asynccontextmanager
    async def _turn(self, event: RawEvent) -> AsyncIterator[None]:
        await self._kind.ready_for(event.body)
        if event.type is None:
            async with self._resuming:
                await asyncio.sleep(0)
        async with self._slots:
            yield

    def _forget(self, worker: Worker) -> None:
        self._unseen.pop(worker, None)
        if self._workers.get(worker.uid or worker.key) is worker:
            del self._workers[worker.uid or worker.key]

    async def _close(self) -> None:
        workers = list(self._workers.values())
        for worker in workers:
            worker.retire("OPERATOR_EXITING")
        self._shared.report.close()
        self._shared.informer.close()
        if ended := [worker.ended for worker in workers]:
            try:
                await asyncio.wait(ended, timeout=self._kind.exit_timeout)
            finally:
                for worker in workers:
                    worker.cancel()
            await asyncio.wait(ended)


def _type_of(event: Event) -> EventType:
    if event.type == "deleted":
        return "DELETED"
    if event.type == "modified" or event.moved:
        return "MODIFIED"
    return None if event.initial else "ADDED"
