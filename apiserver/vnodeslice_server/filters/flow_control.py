"""The API Priority and Fairness filter. A request proceeds once it has seats at its priority level."""

import asyncio
import time
from functools import partial

from prometheus_client import CollectorRegistry
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from vnodeslice_server.endpoints.request_context import MAX_SECONDS, Call
from vnodeslice_server.filters.flow_control_metrics import FlowControlMetrics, SchemaMetrics
from vnodeslice_server.filters.kube_api import Json, KubeApiClient
from vnodeslice_server.filters.work_estimator import WorkEstimator
from vnodeslice_server.flowcontrol.borrowing import PERIOD_SECONDS
from vnodeslice_server.flowcontrol.policy import Policy
from vnodeslice_server.flowcontrol.queue_set import FlowRequest, QueueSet, RejectReason
from vnodeslice_server.flowcontrol.shuffle_sharding import flow_hash

_API = "/apis/flowcontrol.apiserver.k8s.io/v1"
_KINDS = ("flowschemas", "prioritylevelconfigurations")
_WAIT_SHARE = 0.25
"""The share of its timeout that a request may spend in a queue."""
_REJECTION_DELAY_SECONDS = 1.0
"""A 429 is delayed by this long. Otherwise a client that ignores Retry-After would fill the event loop."""


class ConfigController:
    """Watches the cluster's flow control objects. Until they have loaded, only the built-in levels exist."""

    def __init__(self, kube_api: KubeApiClient, total_seats: int, registry: CollectorRegistry) -> None:
        self.policy = Policy(total_seats, time.monotonic())
        self.metrics = FlowControlMetrics(self.policy, registry)
        self.loaded = asyncio.Event()
        self._kube_api = kube_api
        self._objects: dict[str, list[Json]] = {}

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for kind in _KINDS:
                tasks.create_task(self._kube_api.follow(f"{_API}/{kind}", {}, partial(self._changed, kind)))
            while True:
                await asyncio.sleep(PERIOD_SECONDS)
                self.policy.end_period(time.monotonic())

    def _changed(self, kind: str, objects: list[Json]) -> None:
        self._objects[kind] = objects
        if len(self._objects) == len(_KINDS):
            schemas, levels = (self._objects[each] for each in _KINDS)
            self.policy.configure(schemas, levels, time.monotonic())
            self.metrics.remove_stale_series()
            self.loaded.set()


class _HeldSeats:
    """The seats of one executing request."""

    def __init__(
        self, level: QueueSet, request: FlowRequest, metrics: SchemaMetrics, arrived: float, started: float
    ) -> None:
        self._level, self._request, self._metrics, self._started = level, request, metrics, started
        self._held = True
        metrics.started(request.work.width, started - arrived)

    def release(self) -> None:
        if self._held:
            self._held = False
            if seconds := self._request.work.additional_latency:
                asyncio.get_running_loop().call_later(seconds, self._finish)
            else:
                self._finish()

    def _finish(self) -> None:
        now = time.monotonic()
        self._metrics.ended(self._request.work.width, now - self._started)
        self._level.finish_request(self._request, now)


class FlowControl:
    def __init__(self, app: ASGIApp, config_controller: ConfigController, estimator: WorkEstimator) -> None:
        self._app = app
        self._config_controller = config_controller
        self._estimator = estimator

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        call, arrived = Call.of(scope), time.monotonic()
        schema, level = self._config_controller.policy.classify(call.user, call.info)
        level_metadata = level.configuration.metadata
        call.response_headers += [
            (b"x-kubernetes-pf-flowschema-uid", schema.metadata.uid.encode()),
            (b"x-kubernetes-pf-prioritylevel-uid", level_metadata.uid.encode()),
        ]
        metrics = self._config_controller.metrics.for_schema(level_metadata.name, schema.metadata.name)
        flow = flow_hash(schema.metadata.name, schema.distinguisher(call.user, call.info))
        outcome = level.start_request(flow, self._estimator.estimate(call, level.max_seats), arrived)
        if isinstance(outcome, FlowRequest) and outcome.started is None:
            outcome = await _wait(level, outcome, metrics, scope)
        if isinstance(outcome, RejectReason):
            now = time.monotonic()
            metrics.rejected(outcome, now - arrived)
            headers = {"Retry-After": str(level.retry_after.record_rejection(now))}
            rejection = PlainTextResponse("Too many requests, please try again later.\n", 429, headers)
            due = arrived + min(_REJECTION_DELAY_SECONDS, call.timeout_seconds * _WAIT_SHARE)
            await asyncio.sleep(max(0, due - now))
            await rejection(scope, receive, send)
            return
        seats = _HeldSeats(level, outcome, metrics, arrived, outcome.started or arrived)
        call.release_seats = seats.release
        try:
            if call.info.verb == "watch":
                await self._watch(call, scope, receive, send)
            else:
                await self._app(scope, receive, send)
        finally:
            seats.release()

    async def _watch(self, call: Call, scope: Scope, receive: Receive, send: Send) -> None:
        """A watch releases its seats after its initial events, or at the longest request timeout."""
        timer = asyncio.get_running_loop().call_later(MAX_SECONDS, call.release_seats)
        try:
            with self._estimator.watching(call):
                await self._app(scope, receive, send)
        finally:
            timer.cancel()


async def _wait(
    level: QueueSet, request: FlowRequest, metrics: SchemaMetrics, scope: Scope
) -> FlowRequest | RejectReason:
    """Wait in the queue. If this raises or returns a RejectReason, the request has left the queue."""
    dispatched: asyncio.Future[None] = asyncio.get_running_loop().create_future()
    request.on_start = partial(dispatched.set_result, None)
    metrics.queued(1, request.work.width)
    admitted, began = False, time.monotonic()
    try:
        seconds = Call.of(scope).timeout_seconds * _WAIT_SHARE
        await asyncio.wait([dispatched], timeout=seconds)
        admitted = dispatched.done()
    except asyncio.CancelledError:  # The client has disconnected.
        metrics.rejected(RejectReason.CANCELLED, time.monotonic() - began)
        raise
    finally:
        metrics.queued(-1, -request.work.width)
        if not admitted:
            level.finish_request(request, time.monotonic())
    return request if admitted else RejectReason.TIME_OUT
