"""API Priority and Fairness: a request goes on once it has seats at its priority level."""

import asyncio
import time
from functools import partial

from prometheus_client import CollectorRegistry
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from vnodeslice_server.endpoints.call import HUNG_UP_STATE_KEY, MAX_SECONDS, Call
from vnodeslice_server.filters.cluster import Cluster, Json
from vnodeslice_server.filters.flow_metrics import FlowMetrics, Meter
from vnodeslice_server.filters.work_estimator import Estimator
from vnodeslice_server.flowcontrol.borrowing import PERIOD_SECONDS
from vnodeslice_server.flowcontrol.policy import Policy
from vnodeslice_server.flowcontrol.queues import Level, Refusal, Ticket
from vnodeslice_server.flowcontrol.shuffle_sharding import flow_hash

_API = "/apis/flowcontrol.apiserver.k8s.io/v1"
_KINDS = ("flowschemas", "prioritylevelconfigurations")
_WAIT_SHARE = 0.25
"""Of a request's timeout."""
_REFUSAL_SECONDS = 1.0
"""A refusal is held so long. A client that ignores Retry-After would otherwise fill the loop with them."""


class Governor:
    """Keeps the policy equal to the cluster's. Until that is read, only the built-in levels exist."""

    def __init__(self, cluster: Cluster, total_seats: int, registry: CollectorRegistry) -> None:
        self.policy = Policy(total_seats, time.monotonic())
        self.metrics = FlowMetrics(self.policy, registry)
        self.loaded = asyncio.Event()
        self._cluster = cluster
        self._objects: dict[str, list[Json]] = {}

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for kind in _KINDS:
                tasks.create_task(self._cluster.follow(f"{_API}/{kind}", {}, partial(self._changed, kind)))
            while True:
                await asyncio.sleep(PERIOD_SECONDS)
                self.policy.end_period(time.monotonic())

    def _changed(self, kind: str, objects: list[Json]) -> None:
        self._objects[kind] = objects
        if len(self._objects) == len(_KINDS):
            schemas, levels = (self._objects[each] for each in _KINDS)
            self.policy.configure(schemas, levels, time.monotonic())
            self.metrics.forget_removed()
            self.loaded.set()


class _Seats:
    """Those of one request that has started."""

    def __init__(self, level: Level, ticket: Ticket, meter: Meter, arrived: float, started: float) -> None:
        self._level, self._ticket, self._meter, self._started = level, ticket, meter, started
        self._held = True
        meter.started(ticket.work.width, started - arrived)

    def release(self) -> None:
        if self._held:
            self._held = False
            if seconds := self._ticket.work.linger_seconds:
                asyncio.get_running_loop().call_later(seconds, self._leave)
            else:
                self._leave()

    def _leave(self) -> None:
        now = time.monotonic()
        self._meter.ended(self._ticket.work.width, now - self._started)
        self._level.leave(self._ticket, now)


class FlowControl:
    def __init__(self, app: ASGIApp, governor: Governor, estimator: Estimator) -> None:
        self._app = app
        self._governor = governor
        self._estimator = estimator

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        call, arrived = Call.of(scope), time.monotonic()
        schema, level = self._governor.policy.classify(call.user, call.info)
        named = level.configuration.metadata
        call.response_headers += [
            (b"x-kubernetes-pf-flowschema-uid", schema.metadata.uid.encode()),
            (b"x-kubernetes-pf-prioritylevel-uid", named.uid.encode()),
        ]
        meter = self._governor.metrics.of(named.name, schema.metadata.name)
        flow = flow_hash(schema.metadata.name, schema.distinguisher(call.user, call.info))
        outcome = level.arrive(flow, self._estimator.estimate(call, level.widest), arrived)
        if isinstance(outcome, Ticket) and outcome.started is None:
            outcome = await _wait(level, outcome, meter, scope)
        if isinstance(outcome, Refusal):
            now = time.monotonic()
            meter.refused(outcome, now - arrived)
            headers = {"Retry-After": str(level.retry_after.refuse(now))}
            refusal = PlainTextResponse("Too many requests, please try again later.\n", 429, headers)
            due = arrived + min(_REFUSAL_SECONDS, call.timeout_seconds * _WAIT_SHARE)
            await asyncio.wait([scope["state"][HUNG_UP_STATE_KEY]], timeout=max(0, due - now))
            await refusal(scope, receive, send)
            return
        seats = _Seats(level, outcome, meter, arrived, outcome.started or arrived)
        call.release_seats = seats.release
        try:
            if call.info.verb == "watch":
                await self._watch(call, scope, receive, send)
            else:
                await self._app(scope, receive, send)
        finally:
            seats.release()

    async def _watch(self, call: Call, scope: Scope, receive: Receive, send: Send) -> None:
        """It gives its seats up after its initial events, or when any other request would have timed out."""
        latest = asyncio.get_running_loop().call_later(MAX_SECONDS, call.release_seats)
        try:
            with self._estimator.watching(call):
                await self._app(scope, receive, send)
        finally:
            latest.cancel()


async def _wait(level: Level, ticket: Ticket, meter: Meter, scope: Scope) -> Ticket | Refusal:
    """Unless this returns the ticket, it has left the level."""
    turn: asyncio.Future[None] = asyncio.get_running_loop().create_future()
    hung_up: asyncio.Future[None] = scope["state"][HUNG_UP_STATE_KEY]
    ticket.on_start = partial(turn.set_result, None)
    meter.queued(1, ticket.work.width)
    admitted = False
    try:
        seconds = Call.of(scope).timeout_seconds * _WAIT_SHARE
        await asyncio.wait([turn, hung_up], timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        admitted = turn.done() and not hung_up.done()
    finally:
        meter.queued(-1, -ticket.work.width)
        if not admitted:
            level.leave(ticket, time.monotonic())
    return ticket if admitted else Refusal.CANCELLED if hung_up.done() else Refusal.TIME_OUT
