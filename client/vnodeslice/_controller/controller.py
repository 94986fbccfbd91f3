"""The Controller class, which runs a reconcile function for the keys that this member owns."""

import asyncio
import logging
import os
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any, TypedDict, TypeVar, Unpack

from vnodeslice._api.names import qualified_name_problems
from vnodeslice._arguments import (
    check_backoff,
    check_function,
    check_integer,
    check_seconds,
    check_text,
    object_key,
    takes,
)
from vnodeslice._controller.cache_reader import ControllerCaches
from vnodeslice._controller.daemon import Daemon
from vnodeslice._controller.dispatcher import Dispatcher, Predicate, Reconcile
from vnodeslice._controller.gated_backend import WorkOptions
from vnodeslice._controller.held import MAX_FIELD_MANAGER_LENGTH, BlockingHeld, Held
from vnodeslice._controller.member import Member
from vnodeslice._controller.request import BlockingRequest, Request
from vnodeslice._controller.signals import on_termination
from vnodeslice._controller.singleton import Singleton
from vnodeslice._informer.resource import Resource, as_resource
from vnodeslice._kube.errors import ConfigurationError
from vnodeslice._logging import log_to_stderr
from vnodeslice._membership.work_queue import FIRST_RETRY_SECONDS, MAX_RETRY_SECONDS

log = logging.getLogger("vnodeslice")

F = TypeVar("F", bound=Callable[[Request], Any] | Callable[[BlockingRequest], Any])

_MAX_FINALIZER_LENGTH = 317


class MemberOptions(TypedDict, total=False):
    namespace: str | None
    identity: str | None
    weight: int
    watch_namespace: str | Iterable[str] | None
    create_ring: bool
    shard_selector: bool
    shutdown_timeout: float
    health_port: int | None
    health_host: str | None
    kubeconfig: str | os.PathLike[str] | None
    context: str | None
    write_timeout: float | None


class Controller:
    """Calls `reconcile` for each object of `resource` that this replica owns, whenever it or a child changes.

    Give it a `ring` and any of Member's options, or a `member` to share with other controllers. It works
    whenever its member does, so running any one of a member's controllers runs them all.
    """

    def __init__(
        self,
        *,
        resource: str | Resource,
        reconcile: Reconcile,
        ring: str | None = None,
        member: Member | None = None,
        owns: Iterable[str | Resource] = (),
        workers: int = 8,
        resync: float | None = None,
        predicate: Predicate | None = None,
        name: str | None = None,
        finalizer: str | None = None,
        field_manager: str | None = None,
        backoff: tuple[float, float] = (FIRST_RETRY_SECONDS, MAX_RETRY_SECONDS),
        **options: Unpack[MemberOptions],
    ) -> None:
        if unknown := sorted(options.keys() - MemberOptions.__optional_keys__):
            raise TypeError(f"Controller() got an unexpected keyword argument {unknown[0]!r}")
        reconciled = as_resource(resource)
        if reconciled.key is not None:
            raise ValueError("the reconciled resource always uses its own key; key= is for those in owns=")
        if isinstance(owns, str | Resource):
            raise TypeError(f"owns must be a list, such as [{owns!r}]")
        if not isinstance(owns, Iterable):
            raise TypeError(f"owns must be a list of resources, not {owns!r}")
        children = [as_resource(child) for child in owns]
        if len({child.name for child in children}) < len(children):
            raise ValueError("owns names a resource twice")
        check_function("reconcile", reconcile, "request")
        check_integer("workers", workers, 1, 100_000)
        if resync is not None:
            check_seconds("resync", resync)
        if predicate is not None:
            check_function("predicate", predicate, "old", "new", plain=True)
        if name is not None:
            check_text("name", name, 253)
        if finalizer is not None:
            check_text("finalizer", finalizer, _MAX_FINALIZER_LENGTH)
            if qualified_name_problems(finalizer):
                raise ValueError(
                    f"finalizer must be a name such as example.com/cleanup, unlike {finalizer!r}"
                )
        if field_manager is not None:
            check_text("field_manager", field_manager, MAX_FIELD_MANAGER_LENGTH)
        check_backoff(backoff)

        self.member = member = _choose_member(ring, member, options)
        manager = self._manager = member._manager
        name = name or reconciled.name
        if name in manager.controllers:
            raise ValueError(f"this member already has a controller called {name!r}; give this one a name=")
        caches = ControllerCaches(
            name,
            manager.informers,
            member._group(reconciled, sharded=True, finalizer=finalizer or ""),
            [member._group(child, sharded=True, owner=reconciled.name) for child in children],
            lambda: manager.machine.slices.spec.shard_by,
        )
        self._options = WorkOptions(name, field_manager or "")
        self._dispatcher = Dispatcher(
            manager.services,
            caches,
            self._options,
            manager.list_priority,
            reconcile=reconcile,
            workers=workers,
            resync=resync,
            backoff=(backoff[0], backoff[1]),
            predicate=predicate,
        )
        manager.add_controller(self._dispatcher)

    def enqueue(self, key: str) -> None:
        """Reconcile `namespace/name` soon, if it is this member's. Any thread may call it."""
        key = object_key(key)
        self._manager.ticker.call_soon(lambda: self._dispatcher.enqueue(key))

    def enqueue_all(self) -> None:
        """Reconcile all of this member's objects soon. Any thread may call it."""
        self._manager.ticker.call_soon(self._dispatcher.enqueue_all)

    def singleton(
        self, name: str, function: Callable[[Held], Any] | Callable[[BlockingHeld], Any] | Callable[[], Any]
    ) -> None:
        """Run `function` on one member of the ring: the one that owns the slice of `name`.

        It is cancelled when that slice moves, and started again after a failure or on the next owner.
        """
        check_text("name", name, 253)
        check_function("function", function, *([] if callable(function) and takes(function, 0) else ["held"]))
        manager = self._manager
        if name in manager.singletons:
            raise ValueError(f"this member already has a singleton called {name!r}")
        manager.add_singleton(
            Singleton(manager.machine.slices, manager.services, self._options, name, function)
        )

    def daemon(self, function: F) -> F:
        """Run `function(request)` for each object, for as long as it exists and is this member's.

        It takes no worker. It is stopped and awaited before its slice moves, and before the object's
        deletion is reconciled. This returns the function, so it can be used as a decorator.
        """
        check_function("function", function, "request")
        manager, dispatcher = self._manager, self._dispatcher
        manager.check_on_loop()
        name = f"{dispatcher.name}:{getattr(function, '__name__', 'daemon')}"
        if any(each.name == name for each in dispatcher.daemons):
            name += f"-{len(dispatcher.daemons) + 1}"
        dispatcher.daemons.append(Daemon(manager.services, dispatcher.caches, self._options, name, function))
        manager.add_daemon(dispatcher.daemons[-1])
        return function

    async def serve(self, *, handle_signals: bool = True) -> None:
        """Work until the member has left. SIGTERM, SIGINT and cancellation leave through the barrier.

        Raises ConfigurationError.
        """
        manager = self._manager

        def leave(signal: str, repeated: bool) -> None:
            manager.driver.leave(at_once=repeated, why=f"the process received {signal}")

        def refusal() -> str:
            """A controller that was added to a running member fails here, and leaves the others running."""
            return next((group.refusal for group in self._dispatcher.caches.groups if group.refusal), "")

        with on_termination(leave) if handle_signals else nullcontext():
            async with self.member:
                await manager.ticker.until(refusal)
                if not manager.ticker.stopped:
                    raise ConfigurationError(refusal())
                await self.member.wait()

    def run(self) -> None:
        """Run `serve` in a new event loop, and exit with status 1 on a ConfigurationError.

        The log goes to stderr, unless logging has been set up already.
        """
        if not log.hasHandlers():
            log_to_stderr()
        try:
            asyncio.run(self.serve())
        except ConfigurationError as error:
            log.critical("Cannot run: %s", error)
            raise SystemExit(1) from None


def _choose_member(ring: str | None, member: Member | None, options: MemberOptions) -> Member:
    if member is None:
        if ring is None:
            raise TypeError("Controller() needs ring=, or a member= to share")
        return Member(ring, **options)
    if not isinstance(member, Member):
        raise TypeError(f"member must be a Member, not {member!r}")
    if ring is not None or options:
        raise TypeError(
            f"{'ring' if ring is not None else next(iter(options))}= belongs to the shared Member"
        )
    return member
