"""Serves /metrics, and collects the metrics of the process itself."""

import asyncio
import time
from collections.abc import Callable, Iterator, Mapping

from prometheus_client import CollectorRegistry, Histogram, Metric, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.metrics import disable_created_metrics
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from vnodeslice._api.kinds import API_VERSION
from vnodeslice._log_queue import STDERR, STDOUT
from vnodeslice._log_streams import dropped_lines
from vnodeslice_server.filters.instrumentation import LATENCY_BUCKETS

_TEXT_FORMAT = "text/plain; version=0.0.4; charset=utf-8"
_LAG_SECONDS = 0.025
"""The sampling interval. A pause can exceed the lag by this much: lag under 75 ms means none over 100 ms."""


class Monitoring:
    def __init__(self, expiries: Callable[[], Mapping[str, float]]) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = CollectorRegistry()
        # kube-apiserver proxies only the second path. It is authorized as a list of the resource `metrics`.
        self.routes = [Route(path, self._serve) for path in ("/metrics", f"/apis/{API_VERSION}/metrics")]
        self._expiries = expiries
        self._lag = Histogram(
            "vnodeslice_event_loop_lag_seconds",
            "How late the event loop ran a timer. Every step of every request waits as long.",
            buckets=sorted({*LATENCY_BUCKETS, 0.075}),
            registry=self.registry,
        )
        ProcessCollector(registry=self.registry)
        self.registry.register(self)

    async def run(self) -> None:
        while True:
            due = time.monotonic() + _LAG_SECONDS
            await asyncio.sleep(_LAG_SECONDS)
            self._lag.observe(max(0, time.monotonic() - due))

    def collect(self) -> Iterator[Metric]:
        expiry = GaugeMetricFamily(
            "vnodeslice_certificate_expiration_timestamp_seconds",
            "When a certificate that is in use expires.",
            labels=["certificate"],
        )
        for name, seconds in self._expiries().items():
            expiry.add_metric([name], seconds)
        yield expiry
        yield CounterMetricFamily(
            "vnodeslice_log_lines_dropped", "Log lines that could not be written.", dropped_lines(STDERR)
        )
        yield CounterMetricFamily(
            "vnodeslice_audit_lines_dropped", "Audit lines that could not be written.", dropped_lines(STDOUT)
        )

    async def _serve(self, request: Request) -> Response:
        return Response(generate_latest(self.registry), media_type=_TEXT_FORMAT)
