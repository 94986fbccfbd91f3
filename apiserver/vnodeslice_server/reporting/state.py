"""Metrics of the cache and the rings, which are worked out when they are scraped."""

import time
from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from vnodeslice_server.balancer.plan.status import ring_status
from vnodeslice_server.reporting.chronicle import GRANT_CAUSES, MEMBER_CHANGES, Chronicle, Tally
from vnodeslice_server.storage.entries import Event
from vnodeslice_server.storage.store import Store

MAX_RINGS = 500
"""Users name rings, so only this many get series of their own."""
# Prometheus gives every series of a pod the label `namespace`.
_RING = ("ring_namespace", "ring")
_PHASE_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)


class CacheMetrics:
    """An observer of the cache."""

    def __init__(self, store: Store, registry: CollectorRegistry) -> None:
        def by_resource(name: str, text: str) -> Gauge:
            return Gauge(f"vnodeslice_cache_{name}", text, ["resource"], registry=registry)

        objects, watchers = (
            by_resource("objects", "Cached objects."),
            by_resource("watchers", "Open watches."),
        )
        events = Counter("vnodeslice_cache_events", "Changes taken in.", ["resource"], registry=registry)
        self._events = {each.kind.type: events.labels(each.kind.plural) for each in store.cache}
        for collection in store.cache:
            plural = collection.kind.plural
            objects.labels(plural).set_function(partial(getattr, collection, "count"))
            watchers.labels(plural).set_function(collection.watchers.__len__)
        self._reloads = Counter(
            "vnodeslice_cache_reloads", "Times that all was listed from etcd.", registry=registry
        )
        Gauge("vnodeslice_cache_revision", "The cache's etcd revision.", registry=registry).set_function(
            lambda: store.cache.revision
        )
        Gauge(
            "vnodeslice_cache_in_touch", "1 if the cache was lately level with etcd.", registry=registry
        ).set_function(lambda: store.feed.in_touch)

    def observe(self, event: Event[Any]) -> None:
        if entry := event.after or event.before:
            self._events[type(entry.obj)].inc()

    def restart(self, now: float) -> None:
        self._reloads.inc()


class RingMetrics:
    def __init__(self, chronicle: Chronicle, registry: CollectorRegistry) -> None:
        self._chronicle = chronicle
        phases = Histogram(
            "vnodeslice_handoff_phase_duration_seconds",
            "How long slices were Warming and Draining.",
            ["phase"],
            buckets=_PHASE_BUCKETS,
            registry=registry,
        )
        by_phase = {phase: phases.labels(phase) for phase in ("Warming", "Draining")}
        chronicle.on_phase_end = lambda phase, seconds: by_phase[phase].observe(seconds)
        registry.register(self)

    def collect(self) -> Iterator[Metric]:
        def gauge(name: str, text: str) -> GaugeMetricFamily:
            return GaugeMetricFamily(f"vnodeslice_ring_{name}", text, labels=_RING)

        def counter(name: str, text: str, label: str) -> CounterMetricFamily:
            return CounterMetricFamily(f"vnodeslice_ring_{name}", text, labels=[*_RING, label])

        slices = gauge("slices", "The slices that the ring is cut into.")
        unowned = gauge("unowned_slices", "Slices without a live owner.")
        moving = gauge("moving_slices", "Slices that are Warming or Draining.")
        oldest = gauge("oldest_move_seconds", "The longest that a slice has now been Warming or Draining.")
        members = gauge("members", "Registered members.")
        busy = gauge("busy_workers", "Busy workers of all members, if the ring balances by load.")
        utilization = gauge("utilization", "The share of workers that are busy, if it balances by load.")
        grants = counter("grants", "Slices given to an owner.", "cause")
        changes = counter("member_changes", "Members that came and went.", "change")
        now, chronicle = time.monotonic(), self._chronicle
        rings = [(key, view, view.ring.obj) for key, view in chronicle.views.rings.items() if view.ring]
        for key, view, ring in islice(rings, MAX_RINGS):
            status, counts = ring_status(view, ring, "", ""), chronicle.tallies.get(key, Tally()).counts
            slices.add_metric(key, ring.spec.slices)
            unowned.add_metric(key, status.pending_slices)
            moving.add_metric(key, status.moving_slices)
            oldest.add_metric(key, now - min(view.moving_since.values(), default=now))
            members.add_metric(key, status.members)
            loads = [load for member in view.members.values() if (load := member.obj.status.load)]
            if view.by_load and (workers := sum(load.workers for load in loads)):
                busy.add_metric(key, working := sum(load.busy for load in loads))
                utilization.add_metric(key, working / workers)
            for family, values in ((grants, GRANT_CAUSES), (changes, MEMBER_CHANGES)):
                for value in values:
                    family.add_metric([*key, value], counts[value])
        yield GaugeMetricFamily("vnodeslice_rings", "Rings in all namespaces.", len(rings))
        yield from (slices, unowned, moving, oldest, members, busy, utilization, grants, changes)
