"""The Member class, which makes a process a member of a ring."""

import asyncio
import os
import socket
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress
from typing import Self

from vnodeslice import _clock
from vnodeslice._api.kinds import MAX_RING_NAME_LENGTH, MemberSpec
from vnodeslice._api.ranges import point_of_object
from vnodeslice._arguments import (
    check_flag,
    check_integer,
    check_label,
    check_seconds,
    check_text,
    namespaces,
)
from vnodeslice._controller.cache_reader import ControllerCaches
from vnodeslice._controller.gated_backend import GatedBackend, WorkOptions, current_backend, wait_on_thread
from vnodeslice._controller.held import Held
from vnodeslice._controller.informer import Informer
from vnodeslice._controller.manager import Manager, Settings
from vnodeslice._controller.queue_report import OwnLoop, QueueReport
from vnodeslice._informer.group import InformerGroup, InformerSpec
from vnodeslice._informer.resource import Resource, as_resource
from vnodeslice._membership.gate import Hold, NotOwned
from vnodeslice._membership.state_machine import MemberConfig


class Member:
    """A process's membership of a ring. `async with` joins the ring, and hands the slices over on exit.

    Joining waits for the Ring and the API server, and raises ConfigurationError for what waiting cannot fix.
    A Member runs only once. Nested and concurrent `async with` blocks share that run.
    """

    def __init__(
        self,
        ring: str,
        *,
        namespace: str | None = None,
        identity: str | None = None,
        weight: int = 100,
        watch_namespace: str | Iterable[str] | None = None,
        create_ring: bool = False,
        shard_selector: bool = False,
        shutdown_timeout: float = 25.0,
        health_port: int | None = None,
        health_host: str | None = None,
        kubeconfig: str | os.PathLike[str] | None = None,
        context: str | None = None,
        write_timeout: float | None = None,
    ) -> None:
        check_label("ring", ring, MAX_RING_NAME_LENGTH)
        if namespace is not None:
            check_label("namespace", namespace)
        self._watch_namespaces = namespaces(
            "watch_namespace", "" if watch_namespace is None else watch_namespace
        )
        if write_timeout is not None:
            check_seconds("write_timeout", write_timeout)
        check_flag("create_ring", create_ring)
        check_flag("shard_selector", shard_selector)
        if not isinstance(kubeconfig, str | os.PathLike | None):
            raise TypeError(f"kubeconfig must be the path of a file, not a {type(kubeconfig).__name__}")
        if context is not None:
            check_text("context", context, 4096)
        if identity is None:
            identity = os.environ.get("POD_NAME") or socket.gethostname()
        check_text("identity", identity, 253)
        check_integer("weight", weight, 0, 1_000_000)
        check_seconds("shutdown_timeout", shutdown_timeout)
        address = ""
        if health_port is not None:
            check_integer("health_port", health_port, 1, 65_535)
            address = _address(health_host, health_port)
        spec = MemberSpec(ring=ring, identity=identity, weight=weight, address=address, defers_moves=True)
        config = MemberConfig(spec, shutdown_timeout, shard_selector, create_ring)
        everywhere = self._watch_namespaces == ("",)
        self._manager = Manager(
            Settings(
                config, namespace, kubeconfig, context, health_host, health_port, everywhere, write_timeout
            )
        )
        self._machine, self._ticker = self._manager.machine, self._manager.ticker
        self._informers: dict[InformerGroup, Informer] = {}
        self._task: asyncio.Task[None] | None = None
        self._users = 0

    @property
    def ring(self) -> str:
        return self._machine.config.spec.ring

    @property
    def identity(self) -> str:
        return self._machine.config.spec.identity

    @property
    def name(self) -> str:
        """The name of the Member object. It is empty before joining, and changes on joining again."""
        return self._machine.member.name

    @property
    def namespace(self) -> str:
        """The Ring's namespace. It may be empty before joining."""
        return self._manager.namespace

    @property
    def shard_by(self) -> str:
        """The Ring's `shardBy`, which says what a key is. It may be wrong before joining."""
        return self._machine.slices.spec.shard_by

    @property
    def leaving(self) -> bool:
        """Whether it has been asked to leave, by `leave`, a signal, or the deletion of its Member or Ring."""
        return self._machine.leaving

    def informer(
        self, resource: str | Resource, *, sharded: bool = True, namespace: str | Iterable[str] | None = None
    ) -> Informer:
        """Return a cache of a resource. Equal calls share one. Any thread may call it.

        No work begins until the informers from before joining have filled. A later one holds up nothing:
        await its `ready()`. A sharded informer holds only this member's objects. `namespace` overrides
        `watch_namespace`, and "" means all namespaces.
        """
        check_flag("sharded", sharded)
        wanted, loop = as_resource(resource), self._ticker.loop
        if loop is None or self._ticker.on_loop():
            return self._informer(wanted, sharded, namespace)

        async def on_loop() -> Informer:
            return self._informer(wanted, sharded, namespace)

        return wait_on_thread(on_loop(), loop)

    def report_queue(self, name: str, informer: Informer, *, workers: int = 1) -> QueueReport:
        """Have a loop of your own over the informer's objects reported like a controller of this name."""
        check_text("name", name, 253)
        check_integer("workers", workers, 1, 100_000)
        if not isinstance(informer, Informer) or informer not in self._informers.values():
            raise TypeError(f"informer must be one of this member's informers, not {informer!r}")
        manager, slices = self._manager, self._machine.slices
        caches = ControllerCaches(name, manager.informers, informer._group, [], lambda: slices.spec.shard_by)
        loop = OwnLoop(caches, workers)
        manager.add_own_loop(loop)
        return QueueReport(loop, manager.remove_own_loop)

    def owns(self, key: str) -> bool:
        """Whether `hold` would succeed now. This is only a hint, since only a hold keeps the key owned."""
        return not self._machine.gate.refusal(self._point(key), _clock.now())

    @asynccontextmanager
    async def hold(
        self, key: str, *, wait: bool = False, daemon: bool = False, graceful: bool = False
    ) -> AsyncIterator[Held]:
        """Work on a key of the ring: `namespace/name`, or a uid if it is sharded by UID.

        Raises NotOwned if the key is not this member's now. With `wait` it waits for the key instead, and
        raises only once the member leaves. The slice is not released until the block ends. A block that
        outlasts the lease, or the drain timeout of a leaving member, is cancelled and raises NotOwned too.
        A `daemon` block may run for ever: it is not counted as load, and is also cancelled for a move.
        If it is `graceful` too, it may still write after that cancellation, and the move waits for it.
        """
        check_flag("wait", wait)
        check_flag("daemon", daemon)
        check_flag("graceful", graceful)
        gate, task = self._machine.gate, asyncio.current_task()
        if task is None or not self._ticker.on_loop():
            raise RuntimeError("hold() works only inside `async with member`, on its event loop")
        hold = await self._take_hold(key, wait, daemon)
        hold.heeds_draining, hold.graceful = daemon, graceful
        cancelling = task.cancelling()
        cancelled = False
        backend = GatedBackend(self._manager.services, key, hold, None, WorkOptions())
        backend.cancel_through(task)
        held = Held(key, backend)
        outer = current_backend.get()
        try:
            try:
                current_backend.set(backend)
                with backend.running(task):
                    yield held
                held._unawaited.check()
            finally:
                current_backend.set(outer)
                await backend.finish()
        except asyncio.CancelledError:
            cancelled = True
            raise
        finally:
            reasons = [why for why in (hold.revoked_because, hold.stopped_because) if why]
            gate.end(hold, _clock.now())
            if hold.ownership.draining:
                self._ticker.wake()
            for _ in reasons:
                task.uncancel()
            if reasons and task.cancelling() <= cancelling and cancelled:
                raise NotOwned(reasons[0]) from None

    def leave(self) -> None:
        """Begin to hand the slices over, and return at once. Any thread may call it."""
        self._ticker.call_soon(self._manager.driver.leave)

    async def wait(self) -> None:
        """Return once the member has left."""
        if self._task is None:
            raise RuntimeError("wait() works only inside `async with member`")
        await asyncio.shield(self._task)

    async def __aenter__(self) -> Self:
        if self._task is None:
            self._task = asyncio.create_task(self._manager.run(), name=f"vnodeslice member of {self.ring}")
        elif self._task.done():
            raise RuntimeError("this Member has left its ring; make a new one to join again")
        task = self._task
        self._users += 1
        try:
            await self._ticker.until(lambda: self._machine.has_joined)
            with suppress(TimeoutError):
                async with asyncio.timeout(self._machine.slices.spec.warm_timeout_seconds):
                    await self._ticker.until(self._unsharded_informers_have_listed)
            if self._ticker.stopped:
                await asyncio.shield(task)
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        self._users -= 1
        if self._users or self._task is None:
            return
        self._manager.driver.leave()
        try:
            await asyncio.shield(self._task)
        except asyncio.CancelledError:
            self._manager.driver.leave(at_once=True)
            with suppress(Exception):
                await asyncio.shield(self._task)
            raise

    async def _take_hold(self, key: str, wait: bool, daemon: bool) -> Hold:
        """Even without `wait`, this waits out the short pause in which a slice tries to move."""
        gate = self._machine.gate

        def decided() -> bool:
            point = self._point(key)
            ownership = gate.ownerships.at(point)
            if ownership is None or self.leaving:
                return self.leaving or not wait
            if wait:  # A block that heeds `draining` would only end again at once.
                return not ownership.asks_work_to_stop and not gate.refusal(point, _clock.now())
            return not ownership.paused

        if wait:
            await asyncio.sleep(0)  # A loop around a block that ends at once must not block the event loop.
        while True:
            await self._ticker.until(decided)
            try:
                return gate.hold(self._point(key), _clock.now(), daemon=daemon)
            except NotOwned:
                if not wait or self.leaving or self._ticker.stopped:
                    raise

    def _unsharded_informers_have_listed(self) -> bool:
        """The body of `async with` may read these at once, unless they are refused."""
        return self.leaving or all(
            i.late or i.refusal or i.store.is_filled() for i in self._manager.informers
        )

    def _informer(self, resource: Resource, sharded: bool, namespace: str | Iterable[str] | None) -> Informer:
        group = self._group(resource, sharded=sharded, namespace=namespace)
        if group not in self._informers or self._informers[group]._closed:
            self._informers = {
                each: known for each, known in self._informers.items() if not each.first.closed
            }
            self._informers[group] = Informer(group, self._manager)
        return self._informers[group]

    def _group(
        self,
        resource: Resource,
        *,
        sharded: bool,
        namespace: str | Iterable[str] | None = None,
        owner: str = "",
        finalizer: str = "",
    ) -> InformerGroup:
        if resource.key is not None and not sharded:
            raise ValueError("key= places objects in slices, so it means nothing to an unsharded informer")
        scope = self._watch_namespaces if namespace is None else namespaces("namespace", namespace)
        return self._manager.informer(InformerSpec(resource, scope, sharded, owner, finalizer))

    def _point(self, key: str) -> int:
        if not isinstance(key, str):
            raise TypeError(f"a key must be a string such as 'namespace/name', not {key!r}")
        return point_of_object(self._machine.slices.spec.shard_by, key)


def _address(host: str | None, port: int) -> str:
    if host is not None:
        check_text("health_host", host, 253)
    if host in (None, "0.0.0.0", "::"):
        host = os.environ.get("POD_IP") or socket.gethostname()
    return f"[{host}]:{port}" if ":" in str(host) else f"{host}:{port}"
