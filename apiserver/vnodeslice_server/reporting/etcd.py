"""Metrics of our calls to etcd, and of each etcd member's space and alarms."""

import asyncio
import contextlib
import re
import ssl
from collections.abc import Callable

import aiohttp
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from vnodeslice_server.filters.recording import LATENCY_BUCKETS
from vnodeslice_server.storage.errors import StorageError
from vnodeslice_server.storage.etcd import OPERATIONS, Etcd

_POLL_SECONDS = 5.0
_POLLS_PER_QUOTA = 60
_QUOTA_SECONDS = 3.0
_ALARMS = ("NOSPACE", "CORRUPT")
_QUOTA = re.compile(rb"^etcd_server_quota_backend_bytes ([0-9.e+]+)$", re.MULTILINE)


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
                if answered % _POLLS_PER_QUOTA == 0:
                    await self._read_quota(address)
                answered += 1
                self._up.labels(address).set(1)
                self._size.labels(address).set(status.size_bytes)
                self._in_use.labels(address).set(status.in_use_bytes)
                for alarm in _ALARMS:
                    self._alarm.labels(address, alarm).set(any(alarm in error for error in status.errors))
            await asyncio.sleep(_POLL_SECONDS)

    async def _read_quota(self, address: str) -> None:
        """Before 3.6, etcd tells its quota only among its own metrics."""
        with contextlib.suppress(aiohttp.ClientError, OSError, ValueError):
            async with (
                asyncio.timeout(_QUOTA_SECONDS),
                aiohttp.ClientSession() as session,
                session.get(f"https://{address}/metrics", ssl=self._tls(), allow_redirects=False) as reply,
            ):
                if found := _QUOTA.search(await reply.read()):
                    self._quota.labels(address).set(float(found[1]))
