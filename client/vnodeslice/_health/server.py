"""The HTTP server on the health port."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from itertools import islice

import msgspec
from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, REGISTRY, generate_latest

from vnodeslice import _clock
from vnodeslice._health.key_page import ControllerStatus, as_text, key_page
from vnodeslice._health.metrics import Metrics
from vnodeslice._informer.factory import InformerFactory
from vnodeslice._kube.errors import ConfigurationError
from vnodeslice._logging import RateLimitedWarning
from vnodeslice._membership.gate import LEASE_NOT_RENEWED
from vnodeslice._membership.health import HealthMonitor
from vnodeslice._membership.loop_monitor import LoopMonitor
from vnodeslice._membership.state_machine import MemberStateMachine

_HEADERS = {"X-Content-Type-Options": "nosniff", "Cache-Control": "no-store"}
_MAX_FAILING_KEYS = 10_000


class HealthServer:
    def __init__(
        self,
        machine: MemberStateMachine,
        informers: InformerFactory,
        monitor: HealthMonitor,
        loop_monitor: LoopMonitor,
        waiting: RateLimitedWarning,
        host: str | None,
        port: int,
    ) -> None:
        self.metrics = Metrics(machine, informers, loop_monitor)
        self._machine = machine
        self._informers = informers
        self._monitor = monitor
        self._waiting = waiting
        self._host = host
        self._port = port
        self._controllers: list[ControllerStatus] = []

    def add_controller(self, controller: ControllerStatus) -> Callable[[str, float], None]:
        self._controllers.append(controller)
        return self.metrics.add_controller(controller.name, controller.queue)

    def remove_controller(self, controller: ControllerStatus) -> None:
        self._controllers.remove(controller)
        self.metrics.remove_controller(controller.name)

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        app = web.Application()
        app.router.add_get("/livez", self._livez)
        app.router.add_get("/healthz", self._livez)
        app.router.add_get("/readyz", self._readyz)
        app.router.add_get("/metrics", self._metrics)
        app.router.add_get("/key", self._key)
        app.router.add_get("/failing", self._failing)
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
        """Any answer shows that the event loop runs. An outage of the API is no reason to restart the pod."""
        return _text("ok")

    async def _readyz(self, request: web.Request) -> web.Response:
        if self._machine.leaving:
            return _text("leaving the ring", 503)
        if not self._machine.registered:
            return _text(self._waiting.text or "joining the ring", 503)
        if not self._machine.gate.in_time(_clock.now()):
            return _text(LEASE_NOT_RENEWED, 503)
        if problem := self._monitor.problem:
            return _text(problem, 503)
        return _text("ok")

    async def _failing(self, request: web.Request) -> web.Response:
        failing = self._monitor.failing_keys(_clock.now())
        keys = list(islice(failing, _MAX_FAILING_KEYS))
        body = msgspec.json.encode({"count": len(keys) + sum(1 for _ in failing), "keys": keys})
        return web.Response(body=body, content_type="application/json", headers=_HEADERS)

    async def _metrics(self, request: web.Request) -> web.Response:
        """Serve the member's metrics and the default registry, which has the process's and the user's own."""
        body = generate_latest(self.metrics.registry) + generate_latest(REGISTRY)
        return web.Response(body=body, headers={**_HEADERS, "Content-Type": CONTENT_TYPE_LATEST})

    async def _key(self, request: web.Request) -> web.Response:
        if not (key := request.query.get("key")):
            return _text("name a key: /key?key=namespace/name", 400)
        page = key_page(
            self._machine, self._informers, self._controllers, key, self._waiting.text, _clock.now()
        )
        if request.query.get("format") == "json" or "application/json" in request.headers.get("Accept", ""):
            return web.Response(
                body=msgspec.json.encode(page), content_type="application/json", headers=_HEADERS
            )
        return _text(as_text(page))


def _text(text: str, status: int = 200) -> web.Response:
    return web.Response(text=f"{text}\n", status=status, headers=_HEADERS)
