"""Assembles the parts of a member and runs them. Only Member and Controller use the Manager."""

import asyncio
import os
from collections.abc import Iterator
from contextlib import AsyncExitStack
from dataclasses import dataclass
from random import SystemRandom
from typing import TYPE_CHECKING

from vnodeslice import _clock
from vnodeslice._api.kinds import MAX_TEXT_LENGTH, FailingKey
from vnodeslice._controller.daemon import Daemon
from vnodeslice._controller.dependency_watches import DependencyWatches
from vnodeslice._controller.dispatcher import Dispatcher
from vnodeslice._controller.event_recorder import EventRecorder
from vnodeslice._controller.forks import detaching_children
from vnodeslice._controller.gated_backend import Services
from vnodeslice._controller.late_informers import LateInformers
from vnodeslice._controller.queue_report import OwnLoop
from vnodeslice._controller.reader import ApiReader
from vnodeslice._controller.singleton import Singleton
from vnodeslice._controller.watches import watches_of
from vnodeslice._controller.write_log import WriteLog
from vnodeslice._controller.write_warnings import WriteWarnings
from vnodeslice._controller.writer import GatedWriter
from vnodeslice._informer.compaction import Compactor
from vnodeslice._informer.factory import InformerFactory
from vnodeslice._informer.group import InformerGroup, InformerSpec
from vnodeslice._informer.shared import SharedInformer
from vnodeslice._kube.connection import Connection
from vnodeslice._kube.credentials import Cancelled, Credentials
from vnodeslice._kube.discovery import Discovery
from vnodeslice._logging import LogStreams, RateLimitedWarning
from vnodeslice._membership.deadline_guard import DeadlineGuard
from vnodeslice._membership.driver import MemberDriver
from vnodeslice._membership.health import HealthMonitor
from vnodeslice._membership.heartbeat_thread import HeartbeatThread
from vnodeslice._membership.list_priority import ListPriority
from vnodeslice._membership.loop_monitor import LoopMonitor
from vnodeslice._membership.ring_client import RingClient
from vnodeslice._membership.state_machine import MemberConfig, MemberStateMachine
from vnodeslice._membership.status_log import StatusLog
from vnodeslice._membership.ticker import Ticker

if TYPE_CHECKING:
    from vnodeslice._health.server import HealthServer

# Members' names are drawn from this. A seeded generator would give a forked child its parent's names.
_RNG = SystemRandom()
_MAX_REFUSED_INFORMERS = 64  # The names may come from objects, so only so many failures are remembered.


@dataclass(frozen=True)
class Settings:
    member: MemberConfig
    namespace: str | None
    kubeconfig: str | os.PathLike[str] | None
    context: str | None
    health_host: str | None
    health_port: int | None
    all_namespaces: bool
    write_timeout: float | None


class Manager:
    """It is made before its event loop runs, and it runs once."""

    def __init__(self, settings: Settings) -> None:
        self.machine = machine = MemberStateMachine(settings.member, _RNG)
        self.ticker = ticker = Ticker()
        self.informers = InformerFactory(lambda: machine.slices.spec.shard_by, ticker.wake)
        self.driver = MemberDriver(machine, ticker, self.informers)
        self.list_priority = ListPriority()
        self._late = LateInformers(self.informers, ticker)
        self._guard = guard = DeadlineGuard(machine.gate)
        self._monitor = HealthMonitor(machine)
        self._monitor.failing_singletons = self._failing_singletons
        self._loop_monitor = LoopMonitor(guard.blocking_key)
        self._monitor.culprit = self._loop_monitor.culprit
        ticker.steps += [LogStreams().queue, self._loop_monitor.tick]
        ticker.steps += [self._monitor.assess, self._publish_watches]
        ticker.steps.append(Compactor(lambda: [each.store.cache for each in self.informers]).advance)
        self._dropped, self._dropped_warning = 0, RateLimitedWarning()
        ticker.steps.append(self._warn_of_dropped_deletions)
        self._watches_of: object = None
        self._settings = settings
        self.namespace = settings.namespace or ""
        self._groups: dict[InformerSpec, InformerGroup] = {}
        self.informers.on_redundant = self._remove_redundant
        watches = DependencyWatches(
            self.informers, self._late, ticker, all_namespaces=settings.all_namespaces
        )
        self._monitor.dependency_watches = watches.in_use
        ticker.steps.append(watches.close_idle)
        spec = settings.member.spec
        writer = GatedWriter(machine.gate, ticker, field_manager=spec.ring, timeout=settings.write_timeout)
        events = EventRecorder(spec.ring, spec.identity)
        self.services = Services(
            machine.gate,
            guard,
            ticker,
            self.informers,
            ApiReader(watches),
            writer,
            WriteLog(),
            WriteWarnings(),
            events,
        )
        self._status = StatusLog(machine)
        self.driver.observers.append(self._status.observe)
        ticker.steps.append(self._status.summarize)
        self.controllers: dict[str, Dispatcher] = {}
        self.singletons: dict[str, Singleton] = {}
        self._health: HealthServer | None = None
        if settings.health_port is not None:
            from vnodeslice._health import server  # This module is slow to import.

            address = settings.health_host, settings.health_port
            self._health = server.HealthServer(
                machine, self.informers, self._monitor, self._loop_monitor, self._status.waiting, *address
            )
            self.driver.observers.append(self._health.metrics.observe)

    def informer(self, spec: InformerSpec) -> InformerGroup:
        self.check_on_loop()
        if (group := self._groups.get(spec)) is None:
            refused = [each for each in self._groups.values() if each.refusal]
            for oldest in refused[:-_MAX_REFUSED_INFORMERS]:
                self.close_informer(oldest)
            group = InformerGroup(spec, shard_selector=self._settings.member.shard_selector)
            self._groups[spec] = group
            for informer in group:
                informer.late = self._late.discovery is not None
                informer.store.status.needed = not informer.late
                self.informers.add(informer)
                self.machine.slices.add_store(informer.store, _clock.now(), late=informer.late)
        self.connect_informer(group)
        return group

    def check_on_loop(self) -> None:
        if self.ticker.loop is not None and not self.ticker.on_loop():
            raise RuntimeError("once a member runs, informers and controllers must be made on its event loop")

    def connect_informer(self, group: InformerGroup) -> None:
        for informer in group:
            self._late.connect(informer)

    def expects_first_slices(self) -> bool:
        return self.machine.expects_first_slices(_clock.now())

    def close_informer(self, group: InformerGroup) -> None:
        if not group.first.used_by_controller and not group.first.closed:
            del self._groups[group.spec]
            for informer in group:
                self._remove(informer)
        self.ticker.wake()

    def add_controller(self, dispatcher: Dispatcher) -> None:
        if self.machine.has_joined:
            dispatcher.check_ring(self.machine.slices.spec)
        self.controllers[dispatcher.name] = dispatcher
        for informer in dispatcher.caches:
            informer.used_by_controller = informer.store.status.needed = True
        self.machine.slices.deletion_checks.append(dispatcher.queue.has_deletions)
        self.driver.ring_checks.append(dispatcher.check_ring)
        self.driver.observers.append(dispatcher.dependencies.observe)
        self.ticker.steps.append(lambda now: dispatcher.start_work())
        self._add_queue(dispatcher)

    def add_daemon(self, daemon: Daemon) -> None:
        self.ticker.steps.append(daemon.start_work)
        self._add_queue(daemon)

    def add_own_loop(self, loop: OwnLoop) -> None:
        self.check_on_loop()
        if loop.name in self._monitor.queues:
            raise ValueError(f"this member already has a controller called {loop.name!r}")
        for informer in loop.caches:
            informer.store.status.needed = True
        self._monitor.queues[loop.name] = loop.queue
        self.machine.gate.meter.add_workers(loop.workers)
        if self._health is not None:
            loop.on_reconciled = self._health.add_controller(loop)

    def remove_own_loop(self, loop: OwnLoop) -> None:
        if self._monitor.queues.get(loop.name) is loop.queue:
            del self._monitor.queues[loop.name]
            self.machine.gate.meter.add_workers(-loop.workers)
            if self._health is not None:
                self._health.remove_controller(loop)

    def add_singleton(self, singleton: Singleton) -> None:
        self.singletons[singleton.name] = singleton
        self.ticker.steps.append(lambda now: singleton.start_if_owned())
        self.ticker.call_soon(self.ticker.wake)

    async def run(self) -> None:
        """Run until the member has left. Raises ConfigurationError."""
        settings, machine, driver = self._settings, self.machine, self.driver
        async with AsyncExitStack() as stack:
            stack.callback(self.ticker.stop)
            stack.enter_context(detaching_children())
            if self._health is not None:
                await stack.enter_async_context(self._health.serving())
            self.ticker.start()
            try:
                credentials = await asyncio.to_thread(
                    Credentials.load,
                    settings.kubeconfig,
                    settings.context,
                    cancelled=lambda: self.ticker.stopped or (machine.leaving and not machine.has_joined),
                )
            except Cancelled:  # The member was told to leave while an exec plugin waited for a sign-in.
                return
            namespace = self.namespace = settings.namespace or credentials.namespace
            connection = await stack.enter_async_context(Connection(credentials))
            stack.push_async_callback(self.informers.close)
            stack.push_async_callback(self.ticker.close)
            discovery = Discovery(connection)
            self.services.writer.connect(connection, discovery)
            self.services.reader.connect(connection, discovery)
            await stack.enter_async_context(self.services.events.sending(connection))
            guard = self._guard
            guard.start()
            stack.callback(guard.stop_if_idle)
            stack.enter_context(self._loop_monitor.running())
            heartbeats = await stack.enter_async_context(
                HeartbeatThread(
                    credentials,
                    namespace,
                    machine.why_suspend_heartbeats,
                    guard.update,
                    driver.heartbeat_answered,
                )
            )
            client = RingClient(connection, namespace, machine)

            async def check_access() -> None:
                await client.check_access()
                await self.informers.connect_all(discovery)
                self._late.discovery = discovery
                self._publish_watches(_clock.now())

            await driver.run(client, check_access, heartbeats.perform)

    def _add_queue(self, runner: Dispatcher | Daemon) -> None:
        self._monitor.queues[runner.name] = runner.queue
        self.driver.observers.append(runner.queue.observe)
        if self._health is not None:
            runner.on_reconciled = self._health.add_controller(runner)
        runner.start()

    def _remove(self, informer: SharedInformer) -> None:
        self.machine.slices.barrier.remove_store(informer.store)
        self.informers.remove(informer)

    def _remove_redundant(self, informer: SharedInformer) -> None:
        for group in self._groups.values():
            group.discard(informer)
        self._remove(informer)

    def _publish_watches(self, now: float) -> None:
        parts = [(each, each.api, each.store.status.needed) for each in self.informers], len(self.singletons)
        if parts != self._watches_of:
            self._watches_of, self.machine.watches = parts, watches_of(self.informers, self.singletons)

    def _warn_of_dropped_deletions(self, now: float) -> None:
        dropped = sum(each.store.cache.dropped_tombstones for each in self.informers)
        dropped += sum(each.queue.dropped_keys for each in self.controllers.values())
        if dropped > self._dropped:
            self._dropped_warning.warn(
                "So many objects were both created and deleted while this member could not work on them "
                "that it will not report the oldest of those deletions"
            )
        self._dropped = dropped

    def _failing_singletons(self, now: float) -> Iterator[FailingKey]:
        for name, singleton in self.singletons.items():
            if error := singleton.error:
                yield FailingKey(key=name, controller="singleton", error=error[:MAX_TEXT_LENGTH])
