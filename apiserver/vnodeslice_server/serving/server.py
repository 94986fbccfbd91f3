"""Wires the server's parts together, starts them, and shuts them down."""

import asyncio
import contextlib
import gc
import logging
import os
import resource
import signal
import socket
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

from prometheus_client import Gauge
from starlette.types import ASGIApp

from vnodeslice._kube.connection import Connection
from vnodeslice._kube.credentials import Credentials
from vnodeslice._kube.errors import ConfigurationError
from vnodeslice_certs import PairFiles
from vnodeslice_server.balancer.election import Election
from vnodeslice_server.balancer.heartbeat.steps import HEARTBEATS
from vnodeslice_server.balancer.heartbeat_handler import HeartbeatHandler
from vnodeslice_server.endpoints.router import router
from vnodeslice_server.endpoints.watch_budget import WatchBudget
from vnodeslice_server.filters.authentication import Authentication, Authenticator
from vnodeslice_server.filters.authorization import Authorization, Authorizer
from vnodeslice_server.filters.flow_control import ConfigController, FlowControl
from vnodeslice_server.filters.instrumentation import Instrumentation
from vnodeslice_server.filters.kube_api import KubeApiClient
from vnodeslice_server.filters.load_shedding import LoadShedding
from vnodeslice_server.filters.recovery import Recovery
from vnodeslice_server.filters.request_bodies import RequestBodies
from vnodeslice_server.filters.request_info import RequestInfoFilter
from vnodeslice_server.filters.request_timeout import RequestTimeout
from vnodeslice_server.filters.shutdown import ShutdownGate
from vnodeslice_server.filters.work_estimator import WorkEstimator
from vnodeslice_server.registry.budgets import Budgets
from vnodeslice_server.registry.members import MEMBERS
from vnodeslice_server.registry.object_budgets import ObjectBudgets
from vnodeslice_server.registry.registry import Registry
from vnodeslice_server.registry.rings import RINGS
from vnodeslice_server.registry.slices import SLICES
from vnodeslice_server.registry.strategy import Strategy
from vnodeslice_server.reporting.budget_metrics import BudgetMetrics
from vnodeslice_server.reporting.cache_metrics import CacheMetrics
from vnodeslice_server.reporting.etcd_metrics import EtcdMetrics
from vnodeslice_server.reporting.event_recorder import EventRecorder
from vnodeslice_server.reporting.ring_metrics import RingMetrics
from vnodeslice_server.reporting.ring_observer import RingObserver
from vnodeslice_server.serving.etcd_credentials import EtcdCredentials
from vnodeslice_server.serving.health import health_routes
from vnodeslice_server.serving.monitoring import Monitoring
from vnodeslice_server.serving.options import Options
from vnodeslice_server.storage.store import Store
from vnodeslice_server.transport import python_gc
from vnodeslice_server.transport.listener import Listener
from vnodeslice_server.transport.tls import ServingTls

log = logging.getLogger(__name__)

STRATEGIES: tuple[Strategy[Any], ...] = (RINGS, MEMBERS, SLICES)
BackgroundTask = Callable[[], Coroutine[Any, Any, None]]
_FLOW_CONTROL_LOAD_SECONDS = 3.0
_DRAIN_SECONDS = 10.0
_END_WATCHES_SECONDS = 10.0
_END_WATCHES_STEP_SECONDS = 0.05
_MIN_WATCHES_ENDED_PER_SECOND = 200
_RESERVED_FILES = 128
_OBJECTS_PER_CONNECTION = 20
"""How many cached objects take about as much memory as one connection."""


async def run(options: Options) -> None:
    """Serve until SIGTERM or SIGINT."""
    tls = ServingTls(PairFiles(options.tls_cert_file, options.tls_private_key_file))
    credentials = EtcdCredentials(options)
    store = Store.connect(credentials.options, [strategy.stored for strategy in STRATEGIES])
    try:
        async with Connection(
            Credentials.load(options.kubeconfig, options.context), user_agent="vnodeslice-server"
        ) as connection:
            await Server(options, tls, credentials, store, KubeApiClient(connection)).run()
    finally:
        await store.close()


class Server:
    def __init__(
        self,
        options: Options,
        tls: ServingTls,
        credentials: EtcdCredentials,
        store: Store,
        kube_api: KubeApiClient,
    ) -> None:
        self._options, self._tls, self._kube_api = options, tls, kube_api
        self._identity = f"{socket.gethostname()}/{os.getpid()}"
        self._store = store
        self._authenticator = Authenticator(kube_api, tls.set_client_cas)
        self._election = Election(self._store, self._identity)
        self._monitoring = Monitoring(
            lambda: {**tls.expiries(), **credentials.expiries(), **self._authenticator.info.expiries}
        )
        self._background_tasks: list[BackgroundTask] = [self._authenticator.run, tls.run, store.run]
        self._background_tasks += [partial(credentials.run, store.reconnect), *self._reporters()]
        self._stopping = asyncio.Event()
        self._config_controller: ConfigController | None = None
        self._creating: Callable[[Any], contextlib.AbstractContextManager[object]] = contextlib.nullcontext
        if options.flow_control:
            self._config_controller = ConfigController(
                kube_api, options.flow_control_seats, self._monitoring.registry
            )
            shedding = LoadShedding(kube_api.connection, store.cache, self._monitoring.registry)
            self._creating = shedding.creating
            self._background_tasks += [self._config_controller.run, shedding.run]
        connections = _raise_file_limit(options.max_connections)
        self._listener: Listener = Listener(self._app(), self._ready, connections, self._monitoring.registry)
        self._background_tasks += [self._listener.run, partial(python_gc.collect, self._load)]

    def _load(self) -> int:
        """Return how much this replica holds, in units of one cached object.

        The event history is left out. It comes and goes, and its peak would hide later connections.
        """
        cached = sum(collection.count for collection in self._store.cache)
        return _OBJECTS_PER_CONNECTION * self._listener.connections + cached

    def _ready(self) -> bool:
        return self._store.in_sync and not self._stopping.is_set()

    def _reporters(self) -> list[BackgroundTask]:
        store, registry = self._store, self._monitoring.registry
        rings = RingObserver(store.cache)
        store.add_observer(rings)
        store.add_observer(CacheMetrics(store, registry))
        EtcdMetrics(store, registry)
        RingMetrics(rings, registry)
        planner = Gauge("vnodeslice_planner", "1 on the replica that plans.", registry=registry)
        planner.set_function(lambda: self._election.leading)
        events = EventRecorder(
            self._kube_api.connection, lambda: self._election.leading, self._identity, registry
        )
        rings.on_ring_event = events.record
        return [self._monitoring.run, events.run]

    def _budgets(self) -> tuple[ObjectBudgets, WatchBudget]:
        store, budgets = self._store, Budgets(self._options.limits)
        objects, watches = ObjectBudgets(store.cache, budgets), WatchBudget(store.cache, budgets.watches)
        store.add_observer(objects)
        store.add_observer(watches)
        BudgetMetrics(budgets, objects, self._monitoring.registry)
        return objects, watches

    def _app(self) -> ASGIApp:
        store, authorize = self._store, Authorizer(self._kube_api).authorize
        health = health_routes(
            live={"ping": lambda: True},
            ready={"etcd": lambda: store.in_sync, "shutdown": lambda: not self._stopping.is_set()},
        )
        objects, watches = self._budgets()
        registries = [
            Registry(each, store, self._kube_api.namespace_phase, objects, self._creating)
            for each in STRATEGIES
        ]
        app: ASGIApp = router(
            registries,
            HeartbeatHandler(store, objects.has_spare_bytes),
            authorize,
            watches,
            [*health, *self._monitoring.routes],
        )
        resources = [HEARTBEATS.plural, *(strategy.info.plural for strategy in STRATEGIES)]
        in_request_order: list[Callable[[ASGIApp], ASGIApp]] = [
            partial(Instrumentation, resources=resources, registry=self._monitoring.registry),
            Recovery,
            RequestInfoFilter,
            partial(ShutdownGate, stopped=lambda: self._listener.stopped),
            RequestTimeout,
            partial(Authentication, authenticator=self._authenticator),
            self._with_flow_control,
            partial(Authorization, authorize=authorize),
        ]
        for wrap in reversed(in_request_order):
            app = wrap(app)
        return app

    def _with_flow_control(self, app: ASGIApp) -> ASGIApp:
        if self._config_controller is None:
            return app
        cache = self._store.cache
        return RequestBodies(FlowControl(app, self._config_controller, WorkEstimator(cache)), cache)

    async def run(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._stopping.set)
        async with asyncio.TaskGroup() as tasks:
            background = [tasks.create_task(run()) for run in self._background_tasks]
            planning = tasks.create_task(self._listen_and_run_election())
            await self._stopping.wait()
            log.info("shutting down")
            planning.cancel()  # This comes first, so that another replica plans while this one drains.
            await asyncio.sleep(self._options.shutdown_delay_seconds)
            await self._listener.stop()
            await self._end_watches()
            await self._listener.drain(_DRAIN_SECONDS)
            for task in background:
                task.cancel()

    async def _end_watches(self) -> None:
        """End the watches a few at a time, since each client reconnects to another replica at once."""
        watchers = [watcher for collection in self._store.cache for watcher in collection.watchers]
        rate = max(_MIN_WATCHES_ENDED_PER_SECOND, len(watchers) / _END_WATCHES_SECONDS)
        for number, watcher in enumerate(watchers, 1):
            watcher.close()
            if number % int(rate * _END_WATCHES_STEP_SECONDS) == 0:
                await asyncio.sleep(_END_WATCHES_STEP_SECONDS)
        self._store.stop_watches()

    async def _listen_and_run_election(self) -> None:
        """Listen only once requests can be served, so that none fails for arriving during start-up."""
        await self._store.loaded.wait()
        await self._authenticator.loaded.wait()
        if self._config_controller:
            # Serving with only the built-in priority levels is better than not serving.
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._config_controller.loaded.wait(), _FLOW_CONTROL_LOAD_SECONDS)
        gc.freeze()  # The objects from start-up are long-lived, so later collections can skip them.
        address, port = self._options.bind_address, self._options.secure_port
        try:
            self._listener.open(address, port, self._tls.context)
        except OSError as error:
            raise ConfigurationError(f"cannot listen on {address}:{port}: {error}") from None
        log.info("serving on %s:%d", address, port)
        await self._election.run()


def _raise_file_limit(connections: int) -> int:
    """Return how many connections fit the raised limit, after reserving files for etcd and the cluster."""
    files, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = connections + _RESERVED_FILES
    if files == resource.RLIM_INFINITY or files >= wanted:
        return connections
    with contextlib.suppress(OSError, ValueError):
        raised = wanted if most == resource.RLIM_INFINITY else min(wanted, most)
        resource.setrlimit(resource.RLIMIT_NOFILE, (raised, most))
        files = raised
    room = max(1, files - _RESERVED_FILES)
    if room < connections:
        log.info("the limit of %d open files leaves room for %d connections", files, room)
    return room
