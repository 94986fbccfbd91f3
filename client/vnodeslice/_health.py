"""The health port: probes, metrics, and a page on one key. Everything on it is read-only."""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from typing import Any

import msgspec
from aiohttp import web
from prometheus_client import (
    CONTENT_TYPE_LATEST,
    REGISTRY,
    CollectorRegistry,
    Counter,
    Histogram,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from vnodeslice import _clock
from vnodeslice._core.gate import Stage, Tenure
from vnodeslice._dispatcher import Dispatcher
from vnodeslice._explain import as_text, explain
from vnodeslice._kube.errors import ConfigurationError
from vnodeslice._runtime import Runtime

_PAUSE_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120)
_RECONCILE_BUCKETS = (0.001, 0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 30, 120)
_HEADERS = {"X-Content-Type-Options": "nosniff", "Cache-Control": "no-store"}


class Health:
    """A listener of the membership, and a Prometheus collector."""

    def __init__(self, runtime: Runtime, host: str | None, port: int) -> None:
        self._runtime = runtime
        self._host = host
        self._port = port
        self._dispatchers: list[Dispatcher] = []
        self._registry = registry = CollectorRegistry()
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
            "From seeing a slice drain towards this member, or else from its grant, to opening it.",
            buckets=_PAUSE_BUCKETS,
            registry=registry,
        )
        registry.register(self)
        runtime.membership.listeners.append(self)

    def watch(self, dispatcher: Dispatcher) -> None:
        durations = self._durations.labels(dispatcher.name)

        def observe(result: str, seconds: float) -> None:
            self._reconciles.labels(dispatcher.name, result).inc()
            durations.observe(seconds)

        dispatcher.observe = observe
        self._dispatchers.append(dispatcher)

    def opened(self, tenure: Tenure, now: float) -> None:
        self._pauses.observe(now - tenure.paused_since)

    def closed(self, tenure: Tenure, now: float) -> None:
        """The gauges are read when they are scraped."""

    def released(self, tenure: Tenure, now: float) -> None:
        """The gauges are read when they are scraped."""

    def collect(self) -> Iterator[Metric]:
        runtime, membership = self._runtime, self._runtime.membership
        slices = GaugeMetricFamily("vnodeslice_slices", "This member's slices, by stage.", labels=["stage"])
        slices.add_metric(["warming"], sum(view.targeted for view in membership.shown.values()))
        for stage in (Stage.OPENING, Stage.OPEN, Stage.DRAINING):
            slices.add_metric([stage.value], sum(t.stage is stage for t in membership.tenures.values()))
        yield slices
        yield GaugeMetricFamily(
            "vnodeslice_deadline_seconds",
            "Time left to the deadline, unless a heartbeat succeeds.",
            max(0.0, runtime.gate.lease.deadline - _clock.now()) if membership.uid else 0.0,
        )
        keys = GaugeMetricFamily("vnodeslice_queue_keys", "Keys, by state.", labels=["controller", "state"])
        for dispatcher in self._dispatchers:
            queue = dispatcher.queue
            for state, count in (
                ("queued", queue.depth),
                ("delayed", queue.delayed),
                ("running", queue.running),
            ):
                keys.add_metric([dispatcher.name, state], count)
        yield keys
        objects = GaugeMetricFamily("vnodeslice_cached_objects", "Objects in caches.", labels=["resource"])
        lists = CounterMetricFamily("vnodeslice_lists", "Lists that informers began.", labels=["resource"])
        for name in dict.fromkeys(feed.resource.name for feed in runtime.feeds):
            feeds = [feed for feed in runtime.feeds if feed.resource.name == name]
            objects.add_metric([name], sum(len(feed.store.cache.entries) for feed in feeds))
            lists.add_metric([name], sum(feed.reflector.lists for feed in feeds if feed.reflector))
        yield objects
        yield lists

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        app = web.Application()
        app.router.add_get("/livez", self._livez)
        app.router.add_get("/healthz", self._livez)
        app.router.add_get("/readyz", self._readyz)
        app.router.add_get("/metrics", self._metrics)
        app.router.add_get("/key", self._key)
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.5, keepalive_timeout=30)
        await runner.setup()
        try:
            try:
                await web.TCPSite(runner, self._host, self._port).start()
            except OSError as error:
                raise ConfigurationError(f"cannot listen on health_port {self._port}: {error}") from None
            yield
        finally:
            await runner.cleanup()

    async def _livez(self, request: web.Request) -> web.Response:
        """An answer shows that the event loop runs. An outage of the API is no reason for a restart."""
        return _text("ok")

    async def _readyz(self, request: web.Request) -> web.Response:
        runtime = self._runtime
        if runtime.membership.leaving:
            return _text("leaving the ring", 503)
        if not runtime.membership.uid:
            return _text(runtime.waiting.text or "joining the ring", 503)
        if not runtime.gate.in_time(_clock.now()):
            return _text("the lease has not been renewed in time", 503)
        return _text("ok")

    async def _metrics(self, request: web.Request) -> web.Response:
        """Ours, and those of the default registry, where the process's and the user's own are."""
        body = generate_latest(self._registry) + generate_latest(REGISTRY)
        return web.Response(body=body, headers={**_HEADERS, "Content-Type": CONTENT_TYPE_LATEST})

    async def _key(self, request: web.Request) -> web.Response:
        if not (key := request.query.get("key")):
            return _text("name a key: /key?key=namespace/name", 400)
        page: dict[str, Any] = explain(self._runtime, self._dispatchers, key, _clock.now())
        if request.query.get("format") == "json" or "application/json" in request.headers.get("Accept", ""):
            return web.Response(
                body=msgspec.json.encode(page), content_type="application/json", headers=_HEADERS
            )
        return _text(as_text(page))


def _text(text: str, status: int = 200) -> web.Response:
    return web.Response(text=f"{text}\n", status=status, headers=_HEADERS)
