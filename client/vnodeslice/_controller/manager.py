"""Assembles the parts of a member and runs them. Only Member and Controller use the Manager."""

import asyncio
import logging
import os
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial
from itertools import count
from random import SystemRandom
from typing import TYPE_CHECKING

from vnodeslice import _clock
from vnodeslice._controller.dispatcher import Dispatcher
from vnodeslice._controller.gated_backend import GatedBackend
from vnodeslice._controller.singleton import Singleton
from vnodeslice._controller.writer import GatedWriter
from vnodeslice._informer.factory import InformerFactory
from vnodeslice._informer.resource import Resource
from vnodeslice._informer.shared import SharedInformer
from vnodeslice._kube.connection import Connection
from vnodeslice._kube.credentials import Credentials
from vnodeslice._kube.discovery import Discovery, retry_once_ready
from vnodeslice._membership.deadline_guard import DeadlineGuard
from vnodeslice._membership.driver import MemberDriver
from vnodeslice._membership.heartbeat_thread import HeartbeatThread
from vnodeslice._membership.join_retry import fatal_error, retry_delay, waiting_message
from vnodeslice._membership.ring_client import RingClient
from vnodeslice._membership.state_machine import MemberConfig, MemberStateMachine
from vnodeslice._membership.status_log import StatusLog
from vnodeslice._membership.ticker import Ticker

if TYPE_CHECKING:
    from vnodeslice._health.server import HealthServer

log = logging.getLogger("vnodeslice")

# Members' names are drawn from this. A seeded generator would give a forked child its parent's names.
_RNG = SystemRandom()


@dataclass(frozen=True)
class Settings:
    member: MemberConfig
    namespace: str | None
    kubeconfig: str | os.PathLike[str] | None
    context: str | None
    health_host: str | None
    health_port: int | None


class Manager:
    """It is made before its event loop runs, and it runs once."""

    def __init__(self, settings: Settings) -> None:
        self.machine = machine = MemberStateMachine(settings.member, _RNG)
        self.ticker = ticker = Ticker()
        self.informers = InformerFactory(lambda: machine.slices.spec.shard_by, ticker.wake)
        self.driver = MemberDriver(machine, ticker, self.informers)
        self.informer_error: Exception | None = None
        """An informer that was added after start-up could not connect, which ends the member."""
        self._settings = settings
        self._writer = GatedWriter(machine.gate, ticker, field_manager=settings.member.spec.ring)
        self.new_backend = partial(GatedBackend, machine.gate, ticker, self.informers, self._writer)
        self._status = StatusLog(machine, self.informers)
        self.driver.observers.append(self._status.observe)
        ticker.steps.append(self._status.summarize)
        self.controllers: dict[str, Dispatcher] = {}
        self.singletons: dict[str, Singleton] = {}
        self._discovery: Discovery | None = None  # This is set once start-up has connected the informers.
        self._health: HealthServer | None = None
        if settings.health_port is not None:
            from vnodeslice._health import server  # This module is slow to import.

            address = settings.health_host, settings.health_port
            self._health = server.HealthServer(machine, self.informers, self._status.waiting, *address)
            self.driver.observers.append(self._health.metrics.observe)

    def informer(self, resource: Resource, namespace: str, *, sharded: bool, owner: str) -> SharedInformer:
        if self.ticker.loop is not None and not self.ticker.on_loop():
            raise RuntimeError("once a member runs, informers and controllers must be made on its event loop")
        if informer := self.informers.find(resource, namespace, sharded, owner):
            return informer
        shard_selector = self._settings.member.shard_selector
        informer = SharedInformer(resource, namespace, sharded, owner, shard_selector=shard_selector)
        self.informers.add(informer)
        self.machine.slices.add_store(informer.store, _clock.now())
        if self._discovery is not None and not self.ticker.stopped:
            self.ticker.spawn(self._connect_late(informer, self._discovery))
        return informer

    def add_controller(self, dispatcher: Dispatcher) -> None:
        if self.machine.has_joined:
            dispatcher.check_ring(self.machine.slices.spec)
        self.controllers[dispatcher.name] = dispatcher
        self.driver.ring_checks.append(dispatcher.check_ring)
        self.driver.observers.append(dispatcher.queue.observe)
        self.ticker.steps.append(lambda now: dispatcher.start_work())
        if self._health is not None:
            dispatcher.on_reconciled = self._health.add_controller(dispatcher)
        dispatcher.start()

    def add_singleton(self, singleton: Singleton) -> None:
        self.singletons[singleton.name] = singleton
        self.driver.observers.append(singleton.observe)
        self.ticker.steps.append(lambda now: singleton.start_if_owned())
        self.ticker.call_soon(self.ticker.wake)

    async def run(self) -> None:
        """Run until the member has left. Raises ConfigurationError."""
        settings, machine, driver = self._settings, self.machine, self.driver
        async with AsyncExitStack() as stack:
            stack.callback(self.ticker.stop)
            if self._health is not None:
                await stack.enter_async_context(self._health.serving())
            self.ticker.start()
            credentials = await asyncio.to_thread(Credentials.load, settings.kubeconfig, settings.context)
            namespace = settings.namespace or credentials.namespace
            connection = await stack.enter_async_context(Connection(credentials))
            stack.push_async_callback(self.informers.close)
            stack.push_async_callback(self.ticker.close)
            discovery = Discovery(connection)
            self._writer.connect(connection, discovery)
            guard = DeadlineGuard(machine.gate)
            guard.start()
            stack.callback(guard.stop_if_idle)
            heartbeats = await stack.enter_async_context(
                HeartbeatThread(
                    credentials, namespace, machine.why_suspend_heartbeats, driver.heartbeat_answered
                )
            )
            client = RingClient(connection, namespace, settings.member)

            async def check_access() -> None:
                await client.check_access()
                await self.informers.connect_all(discovery)
                self._discovery = discovery

            await driver.run(client, check_access, heartbeats.perform)
        if self.informer_error is not None:
            raise self.informer_error

    async def _connect_late(self, informer: SharedInformer, discovery: Discovery) -> None:
        for failures in count(1):
            try:
                await retry_once_ready(
                    discovery.transport, lambda: self.informers.connect(informer, discovery)
                )
            except Exception as error:
                if self.machine.leaving:
                    return
                if fatal := fatal_error(error, starting=True):
                    log.error("Cannot watch %s: %s", informer.resource.name, fatal)
                    self.informer_error = fatal
                    self.driver.leave()
                    return
                self._status.waiting.warn(waiting_message(error))
                await asyncio.sleep(retry_delay(error, failures, _RNG))
            else:
                self._status.waiting.clear()
                return
