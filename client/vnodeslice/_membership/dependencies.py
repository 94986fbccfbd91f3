"""What each key of a controller read with `watch=True` in its latest reconcile."""

from collections.abc import Callable
from functools import partial

from vnodeslice._informer.cache import Revision
from vnodeslice._informer.dependency_watch import Dependency, DependencyWatch, Query
from vnodeslice._membership.actions import Notification, SliceReleased
from vnodeslice._membership.gate import Ownership
from vnodeslice._membership.work_queue import WorkItem, WorkQueue


class Dependencies:
    """They go with their slice. Its next owner makes them again, because it reconciles every key."""

    def __init__(self, queue: WorkQueue, on_queued: Callable[[], object] = lambda: None) -> None:
        self._queue = queue
        self._on_queued = on_queued
        self._by_slice: dict[Ownership, dict[tuple[str, int], list[Dependency]]] = {}

    def begin_read(self, item: WorkItem, watch: DependencyWatch, query: Query) -> Dependency:
        dependency = watch.begin_read(query, partial(self._wake, item.key, item.point))
        keys = self._by_slice.setdefault(item.ownership, {})
        keys.setdefault((item.key, item.point), []).append(dependency)
        return dependency

    def forget(self, item: WorkItem) -> None:
        """Call this when a reconcile begins, and when one of a deleted object ends."""
        _remove(self._by_slice.get(item.ownership, {}).pop((item.key, item.point), []))

    def observe(self, notification: Notification) -> None:
        if isinstance(notification, SliceReleased):
            for dependencies in self._by_slice.pop(notification.ownership, {}).values():
                _remove(dependencies)

    def _wake(self, key: str, point: int, cause: Revision | None) -> None:
        self._queue.add(key, point, low_priority=cause is None, cause=cause)
        self._on_queued()


def _remove(dependencies: list[Dependency]) -> None:
    for dependency in dependencies:
        dependency.watch.remove(dependency)
