"""A member's Prometheus metrics."""

import collections
from collections.abc import Callable, Iterator
from functools import cache
from typing import cast

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from vnodeslice import _clock
from vnodeslice._informer.dependency_watch import DependencyWatch
from vnodeslice._informer.factory import InformerFactory
from vnodeslice._log_queue import STDERR, STDOUT
from vnodeslice._log_streams import dropped_lines
from vnodeslice._membership.actions import Notification, SliceOpened
from vnodeslice._membership.gate import Stage
from vnodeslice._membership.loop_monitor import LoopMonitor
from vnodeslice._membership.reported_queue import QueueStatus
from vnodeslice._membership.state_machine import MemberStateMachine

_PAUSE_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120)
_RECONCILE_BUCKETS = (0.001, 0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 30, 120)


class Metrics:
    def __init__(self, machine: MemberStateMachine, informers: InformerFactory, loop: LoopMonitor) -> None:
        self._loop = loop
        self._machine = machine
        self._informers = informers
        self._queues: dict[str, QueueStatus] = {}
        self.registry = registry = CollectorRegistry()
        self._reconciles = Counter(
            "vnodeslice_reconciles", "Reconciles, by result.", ["controller", "result"], registry=registry
        )
        self._durations = Histogram(
            "vnodeslice_reconcile_duration_seconds",
            "How long reconciles took.",
            ["controller"],
            buckets=_RECONCILE_BUCKETS,
            registry=registry,
        )
        self._pauses = Histogram(
            "vnodeslice_handoff_pause_seconds",
            "How long work paused on a slice that moved here, from its drain or grant to its opening.",
            buckets=_PAUSE_BUCKETS,
            registry=registry,
        )
        registry.register(self)

    def add_controller(self, name: str, queue: QueueStatus) -> Callable[[str, float], None]:
        """Return the function that records the result and the duration of each reconcile."""
        self._queues[name] = queue
        durations = self._durations.labels(name)
        counter_of = cache(lambda result: self._reconciles.labels(name, result))

        def record(result: str, seconds: float) -> None:
            counter_of(result).inc()
            durations.observe(seconds)

        return record

    def remove_controller(self, name: str) -> None:
        del self._queues[name]

    def observe(self, notification: Notification) -> None:
        if isinstance(notification, SliceOpened):
            self._pauses.observe(_clock.now() - notification.ownership.paused_since)

    def collect(self) -> Iterator[Metric]:
        machine, gate = self._machine, self._machine.gate
        slices = GaugeMetricFamily("vnodeslice_slices", "This member's slices, by stage.", labels=["stage"])
        slices.add_metric(["warming"], sum(vslice.targeted for vslice in machine.slices.observed.values()))
        for stage in (Stage.OPENING, Stage.OPEN, Stage.DRAINING):
            slices.add_metric([stage.value], sum(each.stage is stage for each in gate.owned.values()))
        yield slices
        yield GaugeMetricFamily(
            "vnodeslice_deadline_seconds",
            "Time left to the deadline, unless a heartbeat succeeds.",
            max(0.0, gate.lease.deadline - _clock.now()) if machine.registered else 0.0,
        )
        yield CounterMetricFamily(
            "vnodeslice_event_loop_blocked_seconds",
            "Time for which the event loop was blocked for seconds on end.",
            self._loop.blocked_seconds,
        )
        yield CounterMetricFamily(
            "vnodeslice_log_lines_dropped",
            "Log lines that could not be written.",
            dropped_lines(STDOUT) + dropped_lines(STDERR),
        )
        keys = GaugeMetricFamily("vnodeslice_queue_keys", "Keys, by state.", labels=["controller", "state"])
        failing = GaugeMetricFamily(
            "vnodeslice_failing_keys", "Keys that keep failing.", labels=["controller"]
        )
        for name, queue in self._queues.items():
            keys.add_metric([name, "queued"], queue.depth)
            keys.add_metric([name, "delayed"], queue.delayed)
            keys.add_metric([name, "running"], queue.running)
            failing.add_metric([name], sum(1 for _ in queue.failing(_clock.now())))
        yield keys
        yield failing
        objects = GaugeMetricFamily("vnodeslice_cached_objects", "Objects in caches.", labels=["resource"])
        lists = CounterMetricFamily("vnodeslice_lists", "Lists that informers began.", labels=["resource"])
        for name in dict.fromkeys(informer.resource.name for informer in self._informers):
            informers = [informer for informer in self._informers if informer.resource.name == name]
            objects.add_metric([name], sum(len(each.store.cache.entries) for each in informers))
            lists.add_metric([name], sum(each.reflector.lists for each in informers if each.reflector))
        dependencies = GaugeMetricFamily(
            "vnodeslice_dependencies", "Reads that wake a key when they change.", labels=["resource"]
        )
        counts: collections.Counter[str] = collections.Counter()
        for (name, _), watch in self._informers.dependency_watches.items():
            counts[name] += cast(DependencyWatch, watch.store).dependents
        for name, count in counts.items():
            dependencies.add_metric([name], count)
        yield dependencies
        yield objects
        yield lists
