"""Metrics of the watch cache."""

from functools import partial
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge

from vnodeslice_server.storage.entries import CacheEvent
from vnodeslice_server.storage.store import Store


class CacheMetrics:
    """An observer of the cache."""

    def __init__(self, store: Store, registry: CollectorRegistry) -> None:
        def gauge(name: str, text: str, *labels: str) -> Gauge:
            return Gauge(f"vnodeslice_cache_{name}", text, labels, registry=registry)

        objects = gauge("objects", "Cached objects.", "resource")
        watchers = gauge("watchers", "Open watches.", "resource")
        events = Counter("vnodeslice_cache_events", "Changes from etcd.", ["resource"], registry=registry)
        self._events = {each.kind.type: events.labels(each.kind.plural) for each in store.cache}
        for collection in store.cache:
            plural = collection.kind.plural
            objects.labels(plural).set_function(partial(getattr, collection, "count"))
            watchers.labels(plural).set_function(collection.watchers.__len__)
        self._reloads = Counter(
            "vnodeslice_cache_reloads", "How often the whole cache was listed from etcd.", registry=registry
        )
        gauge("revision", "The cache's etcd revision.").set_function(lambda: store.cache.revision)
        gauge("in_touch", "1 if the cache was recently in sync.").set_function(lambda: store.in_sync)

    def observe(self, event: CacheEvent[Any]) -> None:
        if entry := event.after or event.before:
            self._events[type(entry.obj)].inc()

    def restart(self, now: float) -> None:
        self._reloads.inc()
