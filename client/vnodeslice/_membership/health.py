"""What is wrong with a member, as its heartbeats and its readiness probe report it."""

import math
from collections.abc import Callable, Iterable, Iterator
from itertools import islice

from msgspec.structs import replace

from vnodeslice._api.kinds import (
    MAX_LISTED_PROBLEMS,
    MAX_TEXT_LENGTH,
    FailingKey,
    FailingWatch,
    MemberHealth,
    UnopenedSlice,
)
from vnodeslice._informer.store import InformerStore
from vnodeslice._membership.reported_queue import QueueStatus
from vnodeslice._membership.state_machine import MemberStateMachine

GRACE_SECONDS = 10.0
"""A wait or a failure that ends sooner than this is normal, and is not reported."""
_BACKLOG_SECONDS = 60.0
_ASSESS_SECONDS = 1.0


class HealthMonitor:
    """The event loop calls `assess`, and the heartbeat thread calls `report`."""

    def __init__(self, machine: MemberStateMachine) -> None:
        self.queues: dict[str, QueueStatus] = {}
        self.failing_singletons: Callable[[float], Iterable[FailingKey]] = lambda now: ()
        self.dependency_watches: Callable[[], Iterable[InformerStore]] = tuple
        """This returns the watches on which some key depends."""
        self.culprit: Callable[[], str] = lambda: ""
        """This says what blocks the event loop, as the end of a sentence."""
        self.health = MemberHealth()
        self._machine = machine
        self._barrier = machine.slices.barrier
        self._assessed_at = -math.inf
        self._outage = math.inf, math.inf  # Between these times, no heartbeat was answered.
        self._blocked = math.inf, ""
        machine.report_health = self.report

    @property
    def problem(self) -> str:
        """Why some of the member's keys have no worker, or "". Failing keys do have one."""
        health = self.health
        if health.unopened:
            first = health.unopened[0]
            return f"{health.unopened_count} slices are not open, such as {first.slice}: {first.cause}"
        if health.failing_watches:
            return f"cannot read {health.failing_watches[0].resource}: {health.failing_watches[0].error}"
        return health.stalled

    def report(self, now: float) -> MemberHealth:
        if now - self._assessed_at < GRACE_SECONDS + _ASSESS_SECONDS:
            return self.health
        if self._blocked[0] != self._assessed_at:  # A report that kept changing would keep being stored.
            why = f"its event loop has been blocked for over {GRACE_SECONDS:.0f} s{self.culprit()}"
            self._blocked = self._assessed_at, why[:MAX_TEXT_LENGTH]
        return replace(self.health, stalled=self._blocked[1])

    def assess(self, now: float) -> None:
        if now - self._assessed_at < _ASSESS_SECONDS:
            return
        machine = self._machine
        if not machine.registered or machine.slice_watch.heartbeat_is_overdue(now):
            self._outage = machine.slice_watch.answered_at, now
        # A slice is released at the warm timeout, and its next owner counts from the start again.
        grace = min(GRACE_SECONDS, machine.slices.spec.warm_timeout_seconds / 2)
        unopened = dict(self._barrier.lagging(now - grace))
        failing = self.failing_keys(now)
        listed = list(islice(failing, MAX_LISTED_PROBLEMS))
        slice_watch_failing = self._has_lasted(now - machine.slice_watch_overdue(now), now)
        waits = [queue.longest_wait(now) for queue in self.queues.values()]
        health = MemberHealth(
            stalled="the watch on its slices is failing" if slice_watch_failing else "",
            unopened_count=len(unopened),
            unopened=[
                UnopenedSlice(slice=ownership.slice, epoch=ownership.epoch, cause=_cause(store))
                for ownership, store in islice(unopened.items(), MAX_LISTED_PROBLEMS)
            ],
            failing_watches=list(islice(self._failing_watches(now), MAX_LISTED_PROBLEMS)),
            failing_count=len(listed) + sum(1 for _ in failing),
            failing=listed,
            backlog=max(waits, default=0.0) >= _BACKLOG_SECONDS,
        )
        self.health = replace(
            health,
            queued=sum(queue.depth for queue in self.queues.values()) if health != MemberHealth() else 0,
            listing=machine.slices.is_warming_slowly(now),
            watches=machine.watches if machine.watches != machine.registered_watches else None,
        )
        self._assessed_at = now

    def failing_keys(self, now: float) -> Iterator[FailingKey]:
        yield from self.failing_singletons(now)
        # An informer that was added later leaves no key without a worker, but its readers get stale objects.
        for store in self._barrier.stores:
            if not store.status.needed and store.has_listed and (error := self._lasting_error(store, now)):
                yield FailingKey(key=store.status.name, controller="informer", error=error)
        for name, queue in self.queues.items():
            for item in queue.failing(now):
                yield FailingKey(key=item.key, controller=name, error=item.error[:MAX_TEXT_LENGTH])

    def _failing_watches(self, now: float) -> Iterator[FailingWatch]:
        for store in (*self._barrier.stores, *self.dependency_watches()):
            if store.status.needed and (error := self._lasting_error(store, now)):
                yield FailingWatch(resource=store.status.name, error=error)

    def _lasting_error(self, store: InformerStore, now: float) -> str:
        failure = store.status.failure
        return failure.message[:MAX_TEXT_LENGTH] if failure and self._has_lasted(failure.since, now) else ""

    def _has_lasted(self, since: float, now: float) -> bool:
        """An outage breaks every watch. A report of that would arrive only when it no longer holds."""
        began, ended = self._outage
        return now - (ended if began <= since <= ended else since) >= GRACE_SECONDS


def _cause(store: InformerStore) -> str:
    name, failure = store.status.name, store.status.failure
    cause = f"cannot read {name}: {failure.message}" if failure else f"the cache of {name} is still filling"
    return cause[:MAX_TEXT_LENGTH]
