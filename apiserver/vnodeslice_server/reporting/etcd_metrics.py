"""Metrics of the server's requests to etcd, and of each etcd member's size and alarms."""

import time
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric
from prometheus_client.core import GaugeMetricFamily, HistogramMetricFamily

from vnodeslice_server.filters.instrumentation import LATENCY_BUCKETS
from vnodeslice_server.storage.store import Store

_OPERATIONS = ("range", "txn", "grant", "renew")
_ALARMS = ("NOSPACE", "CORRUPT")


class EtcdMetrics:
    def __init__(self, store: Store, registry: CollectorRegistry) -> None:
        self._store = store
        Gauge(
            "vnodeslice_etcd_expiries_in_doubt",
            "1 while failover takes one lease longer, because a deposed etcd leader may revoke leases early.",
            registry=registry,
        ).set_function(lambda: time.monotonic() < store.doubt_until)
        durations = Histogram(
            "vnodeslice_etcd_request_duration_seconds",
            "How long requests to etcd took, including their retries.",
            ["operation"],
            buckets=LATENCY_BUCKETS,
            registry=registry,
        )
        failures = Counter(
            "vnodeslice_etcd_request_errors", "Failed requests to etcd.", ["operation"], registry=registry
        )
        self._by_operation = {name: (durations.labels(name), failures.labels(name)) for name in _OPERATIONS}
        store.on_etcd_request(self._record_request)
        registry.register(self)

    def _record_request(self, operation: str, seconds: float, failed: bool) -> None:
        duration, failures = self._by_operation[operation]
        duration.observe(seconds)
        if failed:
            failures.inc()

    def collect(self) -> Iterator[Metric]:
        def gauge(name: str, text: str, *labels: str) -> GaugeMetricFamily:
            return GaugeMetricFamily(f"vnodeslice_etcd_{name}", text, labels=["member", *labels])

        up = gauge("up", "1 if the etcd member answers.")
        info = gauge("info", "The etcd member's version.", "version")
        size = gauge("db_size_bytes", "The size of the etcd database, which counts against the quota.")
        in_use = gauge("db_size_in_use_bytes", "The size that the etcd database would have if defragmented.")
        quota = gauge("quota_bytes", "The database size at which the etcd member raises NOSPACE.")
        alarms = gauge("alarm", "1 while the etcd member reports this alarm.", "alarm")
        fsyncs = HistogramMetricFamily(
            "vnodeslice_etcd_wal_fsync_duration_seconds",
            "How long the etcd member's WAL fsyncs took, by its own measure.",
            labels=["member"],
        )
        for address, member in self._store.etcd_members.items():
            up.add_metric([address], member.up)
            if status := member.status:
                info.add_metric([address, status.version], 1)
                size.add_metric([address], status.size_bytes)
                in_use.add_metric([address], status.in_use_bytes)
                for alarm in _ALARMS:
                    alarms.add_metric([address, alarm], any(alarm in error for error in status.errors))
            if member.quota_bytes is not None:
                quota.add_metric([address], member.quota_bytes)
            if member.fsync_histogram:
                fsyncs.add_metric([address], *member.fsync_histogram)
        yield from (up, info, size, in_use, quota, alarms, fsyncs)
