"""Between informers, queue and handler: changes in, reconciles out."""

import asyncio
import logging
import math
import reprlib
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from random import Random

from vnodeslice import _clock
from vnodeslice._api.kinds import RingSpec
from vnodeslice._core.cache import Change, Entry
from vnodeslice._core.gate import Hold, NotOwned, Stage
from vnodeslice._core.queue import Work, WorkQueue
from vnodeslice._core.ranges import point_of
from vnodeslice._gated import Gated, call_handler
from vnodeslice._informer import Feed
from vnodeslice._kube.errors import ApiError, ConfigurationError, Unreachable, printable
from vnodeslice._request import PermanentError, Request, Requeue
from vnodeslice._resource import Object
from vnodeslice._runtime import Runtime

log = logging.getLogger("vnodeslice")

Reconcile = Callable[[Request], Awaitable[Requeue | None] | Requeue | None]
Predicate = Callable[[Object | None, Object | None], bool]

_QUIET_CONFLICTS = 6  # a key that meets more in a row has some other trouble
_MAX_ERROR_LENGTH = 500


class Dispatcher:
    """A service of the runtime."""

    def __init__(
        self,
        runtime: Runtime,
        name: str,
        feed: Feed,
        owned: list[Feed],
        reconcile: Reconcile,
        *,
        workers: int,
        resync: float | None,
        predicate: Predicate | None,
    ) -> None:
        self.name = name
        self.runtime = runtime
        self.feed = feed
        self.owned = owned
        self.queue = WorkQueue(runtime.gate, Random(), resync=resync)
        self.observe: Callable[[str, float], None] | None = None  # each reconcile's result and seconds
        self._reconcile = reconcile
        self._workers = workers
        self._predicate = predicate
        # A handler that needs threads of its own takes them from here too, so leave room.
        self._executor = ThreadPoolExecutor(max(32, 2 * workers), thread_name_prefix="vnodeslice-worker")
        self._timer: asyncio.Handle | None = None
        self._timer_at = math.inf

    def start(self) -> None:
        runtime = self.runtime
        runtime.membership.listeners.append(self.queue)
        runtime.services.append(self)
        runtime.gate.meter.workers += self._workers
        self.feed.store.cache.subscribe(self._object_changed)
        for feed in self.owned:
            feed.store.cache.subscribe(self._child_changed)

    def check(self, spec: RingSpec) -> None:
        for feed in self.owned:
            if feed.resource.key is not None and spec.shard_by == "UID":
                raise ConfigurationError(
                    f"key= for {feed.resource.name} gives a name, but the Ring is sharded by UID; "
                    "use controller references, or a Ring sharded by Name"
                )

    def point(self, key: str) -> int | None:
        """Where an object of the reconciled kind lies, if that can be told."""
        shard_by = self.runtime.membership.spec.shard_by
        if shard_by != "UID":
            return point_of(shard_by, key)
        entry = self.feed.store.cache.entries.get(key)
        return None if entry is None else entry.point

    def enqueue(self, key: str) -> None:
        if (point := self.point(key)) is not None:
            self.queue.add(key, point)
            self._pump_at(-math.inf)

    def enqueue_all(self) -> None:
        for entry in self.feed.store.cache.readable():
            self.queue.add(entry.key, entry.point, routine=True)
        self._pump_at(-math.inf)

    def pump(self) -> None:
        queue, now = self.queue, _clock.now()
        while queue.running < self._workers:
            taken = queue.take(now)
            if taken is None:
                if self.runtime.gate.admits(now):
                    self._pump_at(queue.wake_at())
                return
            self._begin(*taken)

    def _pump_at(self, time: float) -> None:
        loop = self.runtime.loop
        if time < self._timer_at and loop is not None and not self.runtime.ended:
            if self._timer is not None:
                self._timer.cancel()
            self._timer_at = time
            delay = time - _clock.now()
            self._timer = loop.call_soon(self._ring) if delay <= 0 else loop.call_later(delay, self._ring)

    def _ring(self) -> None:
        self._timer, self._timer_at = None, math.inf
        self.pump()

    def _object_changed(self, change: Change) -> None:
        entry = change.new or change.old
        if entry is not None and (self._predicate is None or self._matters(self._predicate, change)):
            self.queue.add(entry.key, entry.point, routine=change.routine, deleted=change.new is None)
            self._pump_at(-math.inf)

    def _child_changed(self, change: Change) -> None:
        for entry in (change.old, change.new):
            if entry is not None:
                self.queue.add(entry.parent, entry.point, routine=change.routine)
        self._pump_at(-math.inf)

    def _matters(self, predicate: Predicate, change: Change) -> bool:
        try:
            old, new = (None if entry is None else self.feed.decode(entry) for entry in change[:2])
            return bool(predicate(old, new))
        except Exception:
            log.exception("The predicate of %s failed, so the change counts", self.name)
            return True

    def _begin(self, work: Work, hold: Hold) -> None:
        view = _View(self, work)
        gated = Gated(self.runtime, hold, self._executor)
        began = _clock.now()
        task = asyncio.create_task(self._attempt(Request(work.key, gated, view), gated, view))
        hold.on_revoke = task.cancel  # which also keeps the task alive

        def ended(_: object) -> None:
            now = _clock.now()
            outcome = _outcome(task)
            result = self._settle(work, hold, outcome, view.entry is not None, now)
            if self.observe is not None:
                self.observe(result, now - began)
            if hold.tenure.stage is not Stage.OPEN:
                self.runtime.wake()
            self.pump()

        task.add_done_callback(ended)

    async def _attempt(self, request: Request, gated: Gated, view: "_View") -> object:
        """The handler's answer, or its exception: a SystemExit that left the task would stop the loop."""
        view.pin()
        try:
            return await call_handler(self._reconcile, request, gated)
        except SystemExit as error:
            return error

    def _settle(self, work: Work, hold: Hold, outcome: object, exists: bool, now: float) -> str:
        queue = self.queue
        if outcome is None and not hold.why_over:
            queue.done(work, now, exists=exists)
            return "success"
        what = f"{self.name} {work.key!r}"
        if hold.why_over or (isinstance(outcome, NotOwned) and self._in_doubt(hold, now)):
            log.debug("Stopped reconciling %s: %s", what, hold.why_over or outcome)
            queue.interrupted(work, now)
            return "interrupted"
        if isinstance(outcome, Requeue):
            queue.done(work, now, exists=exists, after=outcome.after)
            return "requeue"
        if not isinstance(outcome, BaseException):
            outcome = TypeError(f"reconcile must return None or a Requeue, not {reprlib.repr(outcome)}")
        error = _describe(outcome)
        if isinstance(outcome, PermanentError):
            log.error("Reconciling %s failed for good: %s", what, error)
            queue.done(work, now, exists=exists, error=error)
            return "permanent_error"
        delay = queue.failed(work, now, error, outcome.retry_after if isinstance(outcome, ApiError) else None)
        raced = isinstance(outcome, ApiError) and outcome.reason in ("Conflict", "AlreadyExists", "NotFound")
        level = logging.DEBUG if raced and work.failures <= _QUIET_CONFLICTS else logging.ERROR
        expected = isinstance(outcome, ApiError | Unreachable | NotOwned)
        trace = None if expected else (type(outcome), outcome, outcome.__traceback__)
        log.log(level, "Reconciling %s failed, retrying in %.3g s: %s", what, delay, error, exc_info=trace)
        return "conflict" if raced else "error"

    def _in_doubt(self, hold: Hold, now: float) -> bool:
        """Whether a NotOwned was about this key, and not about another that the handler tried to hold."""
        return hold.tenure.stage is not Stage.OPEN or not self.runtime.gate.in_time(now)


def _outcome(task: asyncio.Task[object]) -> object:
    """The result or the exception, which may be false."""
    if task.cancelled():
        return asyncio.CancelledError()
    error = task.exception()
    return task.result() if error is None else error


def _describe(error: BaseException) -> str:
    """It must not fail, or the key would stay held."""
    try:
        text = str(error)
    except Exception:
        text = "its message cannot be shown"
    return printable(f"{type(error).__name__}: {text}"[:_MAX_ERROR_LENGTH])


class _View:
    """The caches as one reconcile sees them.

    Of sharded objects it shows only those that always lie with the key, so that a handler which works
    on one member works on ten.
    """

    def __init__(self, dispatcher: Dispatcher, work: Work) -> None:
        self._dispatcher = dispatcher
        self._work = work
        self.entry: Entry | None = None

    def pin(self) -> None:
        entry = self._dispatcher.feed.store.cache.entries.get(self._work.key)
        self.entry = entry if entry is not None and entry.point == self._work.point else None

    def own(self) -> Object | None:
        return None if self.entry is None else self._dispatcher.feed.decode(self.entry)

    def cached(self, resource: str, namespace: str, name: str) -> Object | None:
        feeds = [feed for feed in self._dispatcher.runtime.feeds if feed.resource.name == resource]
        if not feeds:
            raise LookupError(
                f"{resource!r} is not cached: add it to owns=, "
                f"or call member.informer({resource!r}, sharded=False)"
            )
        for feed in feeds:
            scope = namespace if feed.api is not None and feed.api.namespaced else ""
            entry = feed.store.cache.get(f"{scope}/{name}")
            if entry is not None and (not feed.store.sharded or entry.point == self._work.point):
                return feed.decode(entry)
        return None

    def children(self, resource: str) -> list[Object]:
        feed = next((feed for feed in self._dispatcher.owned if feed.resource.name == resource), None)
        if feed is None:
            raise LookupError(f"{resource!r} is not in this controller's owns=")
        entries = feed.store.cache.children(self._work.key)
        children = [feed.decode(entry) for entry in entries if entry.point == self._work.point]
        if self.entry is None or feed.resource.key is not None:
            return children
        uid = self.entry.uid  # those of an earlier object of this name are the garbage collector's
        return [c for c in children if any(owner["uid"] == uid for owner in c["metadata"]["ownerReferences"])]
