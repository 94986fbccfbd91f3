"""The Member: one process's place in a ring."""

import asyncio
import os
import socket
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import TYPE_CHECKING, Self

from vnodeslice import _clock
from vnodeslice._api.kinds import MAX_RING_NAME_LENGTH, MemberSpec
from vnodeslice._arguments import check_flag, check_integer, check_label, check_seconds, check_text
from vnodeslice._core.gate import NotOwned, Stage
from vnodeslice._core.ranges import point_of_object
from vnodeslice._gated import Gated
from vnodeslice._held import Held
from vnodeslice._informer import Feed, Informer
from vnodeslice._resource import Resource, as_resource
from vnodeslice._runtime import Runtime, Settings

if TYPE_CHECKING:
    from vnodeslice._health import Health


class Member:
    """One run of one process in a ring. `async with` joins, and on the way out hands its slices over.

    Joining waits for the Ring and the API server, and raises ConfigurationError for what waiting cannot mend.
    A Member runs once; nested and concurrent `async with` blocks share that run.
    """

    def __init__(
        self,
        ring: str,
        *,
        namespace: str | None = None,
        identity: str | None = None,
        weight: int = 100,
        watch_namespace: str | None = None,
        create_ring: bool = False,
        shard_selector: bool = False,
        shutdown_timeout: float = 25.0,
        health_port: int | None = None,
        health_host: str | None = None,
        kubeconfig: str | os.PathLike[str] | None = None,
        context: str | None = None,
    ) -> None:
        check_label("ring", ring, MAX_RING_NAME_LENGTH)
        if namespace is not None:
            check_label("namespace", namespace)
        if watch_namespace not in (None, ""):
            check_label("watch_namespace", watch_namespace)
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
        spec = MemberSpec(ring=ring, identity=identity, weight=weight, address=address)
        self._runtime = Runtime(
            Settings(spec, namespace, create_ring, shutdown_timeout, kubeconfig, context, shard_selector)
        )
        self._watch_namespace = watch_namespace or ""
        self._health: Health | None = None
        if health_port is not None:
            from vnodeslice import _health  # it is slow to import

            self._health = _health.Health(self._runtime, health_host, health_port)
        self._task: asyncio.Task[None] | None = None
        self._users = 0

    @property
    def ring(self) -> str:
        return self._runtime.settings.spec.ring

    @property
    def identity(self) -> str:
        return self._runtime.settings.spec.identity

    @property
    def name(self) -> str:
        """Its Member object's name, which changes if it must register anew. Empty until it has joined."""
        return self._runtime.name

    @property
    def leaving(self) -> bool:
        """Whether it has been asked to leave, by `leave`, a signal, or the deletion of its Member or Ring."""
        return self._runtime.membership.leaving

    def informer(
        self, resource: str | Resource, *, sharded: bool = True, namespace: str | None = None
    ) -> Informer:
        """A cache of a resource, shared by all who ask for the same. No work begins until it has caught up.

        A sharded one holds only this member's objects. `namespace` overrides `watch_namespace`; "" means all.
        """
        check_flag("sharded", sharded)
        return self._feed(as_resource(resource), sharded=sharded, namespace=namespace).informer

    def owns(self, key: str) -> bool:
        """Whether `hold` would succeed at this moment. A hint: only a hold keeps it true."""
        return not self._runtime.gate.refusal(self._point(key), _clock.now())

    @asynccontextmanager
    async def hold(self, key: str) -> AsyncIterator[Held]:
        """Work on a key of the ring: `namespace/name`, or a uid if it is sharded by UID.

        Raises NotOwned if the key is not this member's now. The slice is not released until the block ends.
        A block that outlasts the lease or the drain timeout is cancelled, and raises NotOwned too.
        """
        runtime, task = self._runtime, asyncio.current_task()
        if task is None or not runtime.on_loop():
            raise RuntimeError("hold() works only inside `async with member`, on its event loop")
        if runtime.failure is not None:
            raise runtime.failure
        hold = runtime.gate.hold(self._point(key), _clock.now())
        hold.on_revoke = task.cancel
        cancelling = task.cancelling()
        cancelled = False
        gated = Gated(runtime, hold)
        try:
            try:
                yield Held(key, gated)
            finally:
                await gated.finish()
        except asyncio.CancelledError:
            cancelled = True
            raise
        finally:
            why = hold.why_over
            runtime.gate.end(hold, _clock.now())
            if hold.tenure.stage is Stage.DRAINING:
                runtime.wake()
            if why and task.uncancel() <= cancelling and cancelled:
                raise NotOwned(why) from None

    def leave(self) -> None:
        """Begin to hand the slices over, and return at once. Any thread may call it."""
        self._runtime.call_soon(self._runtime.leave)

    async def wait(self) -> None:
        """Return once the member has left."""
        if self._task is None:
            raise RuntimeError("wait() works only inside `async with member`")
        await asyncio.shield(self._task)

    async def __aenter__(self) -> Self:
        runtime = self._runtime
        if self._task is None:
            self._task = asyncio.create_task(self._run(), name=f"vnodeslice member of {self.ring}")
        elif self._task.done():
            raise RuntimeError("this Member has left its ring; make a new one to join again")
        task = self._task
        self._users += 1
        try:
            await runtime.until(lambda: runtime.started)
            if runtime.ended:
                await asyncio.shield(task)
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        self._users -= 1
        if self._users or self._task is None:
            return
        self._runtime.leave()
        try:
            await asyncio.shield(self._task)
        except asyncio.CancelledError:
            self._runtime.leave(at_once=True)
            with suppress(Exception):
                await asyncio.shield(self._task)
            raise

    async def _run(self) -> None:
        async with AsyncExitStack() as stack:
            stack.callback(self._runtime.end)
            if self._health is not None:
                await stack.enter_async_context(self._health.serving())
            await self._runtime.run()

    def _feed(
        self, resource: Resource, *, sharded: bool, namespace: str | None = None, owner: str = ""
    ) -> Feed:
        if namespace:
            check_label("namespace", namespace)
        if resource.key is not None and not sharded:
            raise ValueError("key= places objects in slices, so it means nothing to an unsharded informer")
        runtime = self._runtime
        if runtime.loop is not None and not runtime.on_loop():
            raise RuntimeError("once a member runs, informers and controllers must be made on its event loop")
        namespace = self._watch_namespace if namespace is None else namespace
        for feed in runtime.feeds:
            if (feed.resource, feed.namespace, feed.store.sharded, feed.owner) == (
                resource,
                namespace,
                sharded,
                owner,
            ):
                return feed
        feed = Feed(resource, namespace, sharded, owner, shard_selector=runtime.settings.shard_selector)
        runtime.add_feed(feed)
        return feed

    def _point(self, key: str) -> int:
        if not isinstance(key, str):
            raise TypeError(f"a key must be a string such as 'namespace/name', not {key!r}")
        return point_of_object(self._runtime.membership.spec.shard_by, key)


def _address(host: str | None, port: int) -> str:
    if host is not None:
        check_text("health_host", host, 253)
    if host in (None, "0.0.0.0", "::"):
        host = os.environ.get("POD_IP") or socket.gethostname()
    return f"[{host}]:{port}" if ":" in str(host) else f"{host}:{port}"
