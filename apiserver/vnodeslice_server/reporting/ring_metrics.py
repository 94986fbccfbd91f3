"""Metrics of the rings, which are computed at each scrape."""

import time
from collections.abc import Iterator
from itertools import islice

from prometheus_client import CollectorRegistry, Histogram, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from vnodeslice_server.balancer.plan.status import ring_status
from vnodeslice_server.reporting.ring_observer import GRANT_CAUSES, MEMBER_CHANGES, RingCounters, RingObserver

MAX_RINGS = 500
"""Users choose the names of rings, so this limit bounds the number of series."""
# The label cannot be called `namespace`, because Prometheus adds that label to every series of a pod.
_RING_LABELS = ("ring_namespace", "ring")
_PHASE_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)


class RingMetrics:
    def __init__(self, observer: RingObserver, registry: CollectorRegistry) -> None:
        self._observer = observer
        phases = Histogram(
            "vnodeslice_handoff_phase_duration_seconds",
            "How long slices were Warming and Draining.",
            ["phase"],
            buckets=_PHASE_BUCKETS,
            registry=registry,
        )
        by_phase = {phase: phases.labels(phase) for phase in ("Warming", "Draining")}
        observer.on_phase_end = lambda phase, seconds: by_phase[phase].observe(seconds)
        registry.register(self)

    def collect(self) -> Iterator[Metric]:
        def gauge(name: str, text: str) -> GaugeMetricFamily:
            return GaugeMetricFamily(f"vnodeslice_ring_{name}", text, labels=_RING_LABELS)

        def counter(name: str, text: str, label: str) -> CounterMetricFamily:
            return CounterMetricFamily(f"vnodeslice_ring_{name}", text, labels=[*_RING_LABELS, label])

        slices = gauge("slices", "The number of slices in the ring.")
        unowned = gauge("unowned_slices", "Slices without a live owner.")
        moving = gauge("moving_slices", "Slices that are Warming or Draining.")
        oldest = gauge(
            "oldest_move_seconds", "The age of the oldest Warming or Draining phase that is not deferrable."
        )
        deferred = gauge("deferred_slices", "Draining slices whose move may wait for running work.")
        unopened = gauge("unopened_slices", "Slices whose live owner reports that it does not work on them.")
        held_back = gauge("held_back_slices", "Slices that get no owner because their owners kept dying.")
        failing_watches = gauge("failing_watches", "Watches that fail, on all members that own slices.")
        failing_keys = gauge("failing_keys", "Keys whose handlers keep failing.")
        queued = gauge("queued_keys", "Keys that wait for a worker, on the members that report a problem.")
        backlogged = gauge("backlogged_members", "Members on which a key has waited over a minute.")
        differ = gauge("members_differ", "1 if the members watch different things.")
        members = gauge("members", "Registered members.")
        busy = gauge("busy_workers", "Busy workers of all members, if the ring balances by load.")
        utilization = gauge("utilization", "The fraction of busy workers, if the ring balances by load.")
        grants = counter("grants", "Slices granted to an owner.", "cause")
        changes = counter("member_changes", "Members that joined or were removed.", "change")
        now, observer = time.monotonic(), self._observer
        rings = [(key, view, view.ring.obj) for key, view in observer.views.rings.items() if view.ring]
        for key, view, ring in islice(rings, MAX_RINGS):
            status = ring_status(view, ring, "", now, "")
            counts = observer.counters.get(key, RingCounters()).counts
            slices.add_metric(key, ring.spec.slices)
            unowned.add_metric(key, status.pending_slices)
            moving.add_metric(key, status.moving_slices)
            timed = [
                view.moving_since[i] for i, each in view.moving.items() if not each.obj.status.deferrable
            ]
            oldest.add_metric(key, now - min(timed, default=now))
            deferred.add_metric(key, len(view.moving) - len(timed))
            unopened.add_metric(key, status.unopened_slices)
            held_back.add_metric(key, len(view.withheld()))
            failing_watches.add_metric(key, sum(map(len, view.problems().failing_watches.values())))
            failing_keys.add_metric(key, status.failing_keys)
            queued.add_metric(key, status.queued_keys)
            backlogged.add_metric(key, len(view.problems().backlogged))
            differ.add_metric(key, len(view.health.by_fingerprint) > 1)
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
        yield from (deferred, unopened, held_back, failing_watches, failing_keys, queued, backlogged, differ)
