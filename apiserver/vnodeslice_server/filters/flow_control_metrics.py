"""The metrics of flow control, under kube-apiserver's names, so that its dashboards work for us too."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric
from prometheus_client.core import GaugeMetricFamily

from vnodeslice_server.flowcontrol.policy import Policy
from vnodeslice_server.flowcontrol.queue_set import RejectReason

_PREFIX = "apiserver_flowcontrol_"
_LABELS = ("priority_level", "flow_schema")
_SECONDS = (0, 0.005, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30)
_SEATS = (1, 2, 4, 10)


class FlowControlMetrics:
    def __init__(self, policy: Policy, registry: CollectorRegistry) -> None:
        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(_PREFIX + name, text, [*_LABELS, *labels], registry=registry)

        def gauge(name: str, text: str) -> Gauge:
            return Gauge(_PREFIX + name, text, _LABELS, registry=registry)

        def histogram(name: str, text: str, buckets: tuple[float, ...], *labels: str) -> Histogram:
            return Histogram(_PREFIX + name, text, [*_LABELS, *labels], buckets=buckets, registry=registry)

        self.dispatched = counter("dispatched_requests", "Requests that began executing.")
        self.rejected = counter("rejected_requests", "Requests that were rejected.", "reason")
        self.waiting = gauge("current_inqueue_requests", "Requests that are queued.")
        self.waiting_seats = gauge("current_inqueue_seats", "Seats that queued requests wait for.")
        self.running = gauge("current_executing_requests", "Requests that hold seats.")
        self.running_seats = gauge("current_executing_seats", "Seats that executing requests hold.")
        self.waits = histogram("request_wait_duration_seconds", "Time spent in a queue.", _SECONDS, "execute")
        self.runs = histogram("request_execution_seconds", "Time spent holding seats.", _SECONDS)
        self.widths = histogram("work_estimated_seats", "Seats charged to a request.", _SEATS)
        self._policy = policy
        self._by_schema: dict[tuple[str, str], SchemaMetrics] = {}
        registry.register(self)

    def for_schema(self, level: str, schema: str) -> "SchemaMetrics":
        key = (level, schema)
        return self._by_schema.get(key) or self._by_schema.setdefault(key, SchemaMetrics(self, *key))

    def remove_stale_series(self) -> None:
        """Remove the series of each FlowSchema that no longer applies."""
        routes = self._policy.routes
        current = {(level.configuration.metadata.name, schema.metadata.name) for schema, level in routes}
        gauges = (self.waiting, self.waiting_seats, self.running, self.running_seats)
        for key in self._by_schema.keys() - current:
            del self._by_schema[key]
            for metric in (self.dispatched, *gauges, self.runs, self.widths):
                metric.remove(*key)
            for reason in RejectReason:
                self.rejected.remove(*key, reason)
            for execute in ("true", "false"):
                self.waits.remove(*key, execute)

    def collect(self) -> Iterator[Metric]:
        texts = {
            "nominal": "The seats that a priority level's concurrency shares give it.",
            "lower": "The seats that a priority level never lends.",
            "upper": "The most seats that a priority level may have by borrowing.",
            "current": "The seats that a priority level has now.",
        }
        for name, text in texts.items():
            family = GaugeMetricFamily(f"{_PREFIX}{name}_limit_seats", text, labels=["priority_level"])
            for label, level in self._policy.levels.items():
                family.add_metric([label], level.limit if name == "current" else getattr(level.bounds, name))
            yield family


class SchemaMetrics:
    """The series of one FlowSchema. They are looked up once, to save that work on each request."""

    def __init__(self, metrics: FlowControlMetrics, *labels: str) -> None:
        self._dispatched = metrics.dispatched.labels(*labels)
        self._rejected = {reason: metrics.rejected.labels(*labels, reason) for reason in RejectReason}
        self._waiting = metrics.waiting.labels(*labels), metrics.waiting_seats.labels(*labels)
        # Every request changes these twice, and a plain integer is much cheaper to change than a Gauge.
        self._running = self._running_seats = 0
        metrics.running.labels(*labels).set_function(lambda: self._running)
        metrics.running_seats.labels(*labels).set_function(lambda: self._running_seats)
        self._wait = metrics.waits.labels(*labels, "true")
        self._rejected_wait = metrics.waits.labels(*labels, "false")
        self._run, self._width = metrics.runs.labels(*labels), metrics.widths.labels(*labels)

    def queued(self, requests: int, seats: int) -> None:
        self._waiting[0].inc(requests)
        self._waiting[1].inc(seats)

    def rejected(self, reason: RejectReason, waited: float) -> None:
        self._rejected[reason].inc()
        self._rejected_wait.observe(waited)

    def started(self, seats: int, waited: float) -> None:
        self._dispatched.inc()
        self._wait.observe(waited)
        self._width.observe(seats)
        self._running += 1
        self._running_seats += seats

    def ended(self, seats: int, executed: float) -> None:
        self._run.observe(executed)
        self._running -= 1
        self._running_seats -= seats
