"""Metrics of our calls to etcd, and of each etcd member's space and alarms."""

import asyncio
import contextlib
import re
import ssl
import time
from collections.abc import Callable, Iterator

import aiohttp
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric
from prometheus_client.core import GaugeMetricFamily, HistogramMetricFamily

from vnodeslice_server.filters.recording import LATENCY_BUCKETS
from vnodeslice_server.storage.errors import StorageError
from vnodeslice_server.storage.etcd import OPERATIONS, Etcd

_POLL_SECONDS = 5.0
_POLLS_PER_SCRAPE = 6
_SCRAPE_SECONDS = 3.0
_ALARMS = ("NOSPACE", "CORRUPT")
_QUOTA = re.compile(r"^etcd_server_quota_backend_bytes ([0-9.e+]+)$", re.MULTILINE)
_FSYNC_BUCKET = re.compile(r'^etcd_disk_wal_fsync_duration_seconds_bucket{le="([^"]+)"} (\S+)$', re.MULTILINE)
_FSYNC_SUM = re.compile(r"^etcd_disk_wal_fsync_duration_seconds_sum (\S+)$", re.MULTILINE)


class EtcdMetrics:
    def __init__(self, etcd: Etcd, tls: Callable[[], ssl.SSLContext], registry: CollectorRegistry) -> None:
        def gauge(name: str, text: str, *labels: str) -> Gauge:
            return Gauge(f"vnodeslice_etcd_{name}", text, ["member", *labels], registry=registry)

        self._etcd, self._tls = etcd, tls
        self._up = gauge("up", "1 if the etcd member answers.")
        self._size = gauge("db_size_bytes", "The size of its database, which counts against the quota.")
        self._in_use = gauge("db_size_in_use_bytes", "What would be left of that after defragmenting.")
        self._quota = gauge("quota_bytes", "The size at which it raises NOSPACE.")
        self._alarm = gauge("alarm", "1 while it reports this alarm.", "alarm")
        Gauge(
            "vnodeslice_etcd_expiries_in_doubt",
            "1 while failover takes a lease longer, since a deposed etcd leader may revoke leases early.",
            registry=registry,
        ).set_function(lambda: time.monotonic() < etcd.leadership.doubt_until)
        durations = Histogram(
            "vnodeslice_etcd_request_duration_seconds",
            "How long calls to etcd took, with their retries.",
            ["operation"],
            buckets=LATENCY_BUCKETS,
            registry=registry,
        )
        failures = Counter(
            "vnodeslice_etcd_request_errors", "Calls to etcd that failed.", ["operation"], registry=registry
        )
        self._calls = {name: (durations.labels(name), failures.labels(name)) for name in OPERATIONS}
        etcd.on_call = self._called
        self._versions: dict[str, str] = {}
        self._fsyncs: dict[str, tuple[list[tuple[str, float]], float]] = {}
        registry.register(self)

    def collect(self) -> Iterator[Metric]:
        info = GaugeMetricFamily("vnodeslice_etcd_info", "Its version.", labels=["member", "version"])
        for member in self._versions.items():
            info.add_metric(member, 1)
        fsyncs = HistogramMetricFamily(
            "vnodeslice_etcd_wal_fsync_duration_seconds", "As etcd measures it.", labels=["member"]
        )
        for address, (buckets, seconds) in self._fsyncs.items():
            fsyncs.add_metric([address], buckets, seconds)
        yield from (info, fsyncs)

    async def run(self) -> None:
        await asyncio.gather(*map(self._poll, self._etcd.addresses))

    def _called(self, operation: str, seconds: float, failed: bool) -> None:
        duration, failures = self._calls[operation]
        duration.observe(seconds)
        if failed:
            failures.inc()

    async def _poll(self, address: str) -> None:
        answered = 0
        while True:
            try:
                status = await self._etcd.status(address)
            except StorageError:
                self._up.labels(address).set(0)
                answered = 0
            else:
                if answered % _POLLS_PER_SCRAPE == 0:
                    await self._scrape(address)
                answered += 1
                self._up.labels(address).set(1)
                self._versions[address] = status.version
                self._size.labels(address).set(status.size_bytes)
                self._in_use.labels(address).set(status.in_use_bytes)
                for alarm in _ALARMS:
                    self._alarm.labels(address, alarm).set(any(alarm in error for error in status.errors))
            await asyncio.sleep(_POLL_SECONDS)

    async def _scrape(self, address: str) -> None:
        """etcd tells these only among its own metrics, which are read at its client address."""
        with contextlib.suppress(aiohttp.ClientError, OSError, ValueError):
            async with (
                asyncio.timeout(_SCRAPE_SECONDS),
                aiohttp.ClientSession() as session,
                session.get(f"https://{address}/metrics", ssl=self._tls(), allow_redirects=False) as reply,
            ):
                text = await reply.text()
            if found := _QUOTA.search(text):
                self._quota.labels(address).set(float(found[1]))
            buckets = [(bound, float(count)) for bound, count in _FSYNC_BUCKET.findall(text)]
            if buckets and (found := _FSYNC_SUM.search(text)):
                self._fsyncs[address] = buckets, float(found[1])
