"""Puts the server together, starts it, and shuts it down."""

import asyncio
import gc
import logging
import os
import signal
import socket
from collections.abc import Callable
from functools import partial
from typing import Any

from starlette.types import ASGIApp

from vnodeslice._kube.connection import Connection
from vnodeslice._kube.credentials import Credentials
from vnodeslice._kube.errors import ConfigurationError
from vnodeslice_certs import PairFiles, encode_certificates, parse_certificates, read_file
from vnodeslice_server.balancer.election import Election
from vnodeslice_server.balancer.heartbeats import Heartbeats
from vnodeslice_server.endpoints.router import router
from vnodeslice_server.filters.authentication import Authentication, Authenticator
from vnodeslice_server.filters.authorization import Authorization, Authorizer
from vnodeslice_server.filters.cluster import Cluster
from vnodeslice_server.filters.deadline import Deadline
from vnodeslice_server.filters.recovery import Recovery
from vnodeslice_server.filters.request_info import RequestInfoFilter
from vnodeslice_server.registry.members import MEMBERS
from vnodeslice_server.registry.registry import Registry
from vnodeslice_server.registry.rings import RINGS
from vnodeslice_server.registry.slices import SLICES
from vnodeslice_server.registry.strategy import Strategy
from vnodeslice_server.serving.health import health_routes
from vnodeslice_server.serving.listener import Listener
from vnodeslice_server.serving.options import Options
from vnodeslice_server.serving.tls import Tls, read_chain
from vnodeslice_server.storage.errors import StorageError, UnknownFormat
from vnodeslice_server.storage.etcd import Etcd, EtcdOptions
from vnodeslice_server.storage.store import Store

log = logging.getLogger(__name__)

STRATEGIES: tuple[Strategy[Any], ...] = (RINGS, MEMBERS, SLICES)
_LOAD_RETRY_SECONDS = 0.5
_DRAIN_SECONDS = 10.0


async def run(options: Options) -> None:
    """Serve until SIGTERM or SIGINT."""
    tls = Tls(PairFiles(options.tls_cert_file, options.tls_private_key_file))
    etcd = Etcd(_etcd_options(options))
    try:
        async with Connection(
            Credentials.load(options.kubeconfig), user_agent="vnodeslice-server"
        ) as connection:
            await Server(options, tls, etcd, Cluster(connection)).run()
    finally:
        await etcd.close()


class Server:
    def __init__(self, options: Options, tls: Tls, etcd: Etcd, cluster: Cluster) -> None:
        self._options, self._tls, self._cluster = options, tls, cluster
        self._store = Store(etcd, [strategy.stored for strategy in STRATEGIES])
        self._authenticator = Authenticator(cluster, tls.trust)
        self._election = Election(self._store, f"{socket.gethostname()}/{os.getpid()}")
        self._stopping = asyncio.Event()
        self._listener = Listener(self._app())

    def _app(self) -> ASGIApp:
        store, authorize = self._store, Authorizer(self._cluster).authorize
        health = health_routes(
            live={"ping": lambda: True},
            ready={"etcd": lambda: store.feed.in_touch, "shutdown": lambda: not self._stopping.is_set()},
        )
        registries = [Registry(strategy, store, self._cluster.namespace_phase) for strategy in STRATEGIES]
        app: ASGIApp = router(registries, Heartbeats(store), authorize, health)
        in_request_order: list[Callable[[ASGIApp], ASGIApp]] = [
            Recovery,
            RequestInfoFilter,
            Deadline,
            partial(Authentication, authenticator=self._authenticator),
            partial(Authorization, authorize=authorize),
        ]
        for wrap in reversed(in_request_order):
            app = wrap(app)
        return app

    async def run(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._stopping.set)
        async with asyncio.TaskGroup() as tasks:
            chores = [tasks.create_task(self._authenticator.run()), tasks.create_task(self._tls.run())]
            chores.append(tasks.create_task(self._follow_etcd()))
            planning = tasks.create_task(self._open_and_plan())
            await self._stopping.wait()
            log.info("shutting down")
            planning.cancel()  # first, so that another replica takes over while this one drains
            self._listener.closing = True
            await asyncio.sleep(self._options.shutdown_delay_seconds)
            self._store.stop_watches()
            await self._listener.close(_DRAIN_SECONDS)
            for chore in chores:
                chore.cancel()

    async def _follow_etcd(self) -> None:
        complaint = ""
        while not self._store.feed.loaded.is_set():
            try:
                await self._store.feed.load()
            except UnknownFormat:
                raise
            except StorageError as error:
                if complaint != (complaint := str(error)):
                    log.warning("waiting for etcd: %s", complaint)
                await asyncio.sleep(_LOAD_RETRY_SECONDS)
        await self._store.feed.run()

    async def _open_and_plan(self) -> None:
        """Nothing listens until it can answer, so a connection is never refused a request for being early."""
        await self._store.feed.loaded.wait()
        await self._authenticator.loaded.wait()
        gc.freeze()  # what has been made so far stays, and need not lengthen any later collection
        address, port = self._options.bind_address, self._options.secure_port
        try:
            await self._listener.open(address, port, self._tls.context)
        except OSError as error:
            raise ConfigurationError(f"cannot listen on {address}:{port}: {error}") from None
        log.info("serving on %s:%d", address, port)
        await self._election.run()


def _etcd_options(options: Options) -> EtcdOptions:
    certificate, key = read_chain(PairFiles(options.etcd_certfile, options.etcd_keyfile))
    authorities = parse_certificates(read_file(options.etcd_cafile), str(options.etcd_cafile))
    return EtcdOptions(
        options.etcd_endpoints(), options.etcd_prefix, encode_certificates(authorities), certificate, key
    )
