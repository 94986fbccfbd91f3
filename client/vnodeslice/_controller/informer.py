"""The Informer and Event classes, through which users read a cache."""

import builtins
import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, Protocol, overload

from vnodeslice import _clock
from vnodeslice._arguments import check_function, object_key
from vnodeslice._controller.gated_backend import current_backend, wait_on_thread
from vnodeslice._informer.cache import Change
from vnodeslice._informer.group import InformerGroup
from vnodeslice._informer.models import Model, to_model
from vnodeslice._informer.resource import Object
from vnodeslice._informer.shared import SharedInformer
from vnodeslice._kube.errors import ConfigurationError
from vnodeslice._membership import health
from vnodeslice._membership.gate import NotOwned
from vnodeslice._membership.ticker import Ticker

log = logging.getLogger("vnodeslice")


class NotReady(NotOwned):
    """An informer cannot tell whether an object exists, because its cache has not filled yet."""


def check_filled(informer: SharedInformer, point: int | None = None) -> None:
    """Raise an error unless a miss in the informer's cache means that the object is not there."""
    name = informer.resource.name
    if informer.closed:
        raise RuntimeError(f"this informer of {name} is closed")
    if not informer.is_filled(point):
        if informer.refusal:
            raise ConfigurationError(informer.refusal)
        raise NotReady(f"the cache of {name} has not filled yet; await the informer's ready() first")


@dataclass(frozen=True)
class Event:
    """A change in an informer's cache. The objects of a slice that has just opened are all `added`."""

    type: Literal["added", "modified", "deleted"]
    key: str
    object: Object
    """This is the object's new state or, if it was deleted, its last known state."""
    old: Object | None = None
    initial: bool = False
    """An `added` object is only seen for the first time. It may have existed for long."""
    moved: bool = False
    """The object was neither created nor deleted, but is now placed with another key."""


class InformerOwner(Protocol):
    """What an Informer needs from its member."""

    ticker: Ticker

    def connect_informer(self, group: InformerGroup) -> None: ...

    def close_informer(self, group: InformerGroup) -> None: ...

    def expects_first_slices(self) -> bool: ...


class Informer:
    """A cache of one resource, made by `Member.informer`. Every read returns a new copy.

    A sharded informer shows only the objects in this member's slices. Any thread may read it. A read
    raises NotReady rather than leave out an object that the cache has not received yet.
    """

    def __init__(self, group: InformerGroup, owner: InformerOwner) -> None:
        self._group = group
        self._owner = owner
        self._ticker = owner.ticker
        self._closed = False
        self._listeners: builtins.list[Callable[[Change], None]] = []

    def ready(self) -> Any:
        """Wait until the cache has filled. Await it on the event loop; on a thread it blocks.

        Raises ConfigurationError if the resource does not exist or may not be read.
        """
        loop = self._ticker.loop
        if loop is None or self._ticker.on_loop():
            return self._wait_until_ready()
        return wait_on_thread(self._wait_until_ready(), loop)

    def close(self) -> None:
        """Stop the callbacks and, unless a controller uses it, the watch. Any thread may call it."""
        if not self._closed:
            self._closed = True
            self._ticker.call_soon(self._detach)

    @overload
    def get(self, key: str) -> Object | None: ...
    @overload
    def get(self, key: str, *, model: type[Model]) -> Model | None: ...
    def get(self, key: str, *, model: type[Model] | None = None) -> Object | Model | None:
        """Return the cached object `namespace/name`, or `name` if it is cluster-scoped."""
        key = object_key(key)
        shared = self._group.of(key)
        if (entry := shared.store.cache.get(key)) is None or self._closed:
            self._check_filled([shared])
            # On a thread, the cache may have filled since the first look.
            if (entry := shared.store.cache.get(key)) is None:
                return None
        value = shared.decode(entry)
        return value if model is None else to_model(value, model)

    @overload
    def list(self) -> builtins.list[Object]: ...
    @overload
    def list(self, *, model: type[Model]) -> builtins.list[Model]: ...
    def list(self, *, model: type[Model] | None = None) -> builtins.list[Any]:
        """Return every cached object, in no particular order."""
        self._check_filled(self._group)
        values = [value for shared in self._group for value in shared.decode_readable().values()]
        return [value if model is None else to_model(value, model) for value in values]

    def on_event(self, callback: Callable[[Event], object]) -> None:
        """Call a plain function on the event loop for each change. It must not block, and is not gated."""
        check_function("callback", callback, "event", plain=True)
        self._check_filled(())

        def listener(change: Change) -> None:
            try:
                if not self._closed:
                    callback(self._event(change))
            except Exception:
                log.exception("An event callback for %s failed", self._group.resource.name)

        self._listeners.append(listener)
        self._ticker.call_soon(partial(self._group.subscribe, listener))

    def _event(self, change: Change) -> Event:
        key, decode = change.entry.key, self._group.of(change.entry.key).decode
        if change.new is None:
            return Event("deleted", key, decode(change.entry), moved=change.moved)
        if change.old is None:
            return Event("added", key, decode(change.new), initial=not change.created, moved=change.moved)
        return Event("modified", key, decode(change.new), decode(change.old))

    def _check_filled(self, parts: Iterable[SharedInformer]) -> None:
        if self._closed:
            raise RuntimeError(f"this informer of {self._group.resource.name} is closed")
        for shared in parts:
            # Until a sharded informer from start-up has connected no slice is open, so it is rightly empty.
            if shared.reflector is not None or shared.late or not shared.store.sharded:
                check_filled(shared)

    async def _wait_until_ready(self) -> None:
        group, owner = self._group, self._owner
        # Work needs only the slices that are open, and must not wait for others to pass the barrier.
        in_work = current_backend.get() is not None

        def slices_arriving(shared: SharedInformer) -> bool:
            return (
                shared.store.sharded
                and not in_work
                and (shared.store.awaited or owner.expects_first_slices())
            )

        def decided(shared: SharedInformer) -> bool:
            refused = shared.refusal and (shared.connecting is None or shared.used_by_controller)
            return bool(refused or (shared.is_filled() and not slices_arriving(shared)))

        owner.connect_informer(group)
        await self._ticker.until(lambda: self._closed or all(map(decided, group)))
        self._check_filled(group)
        for shared in group:
            # A restarting kube-apiserver refuses requests for a moment, which is no reason to fail.
            if shared.has_been_refused_since(_clock.now() - health.GRACE_SECONDS) or (
                shared.refusal and slices_arriving(shared)
            ):
                raise ConfigurationError(shared.refusal)
            check_filled(shared)

    def _detach(self) -> None:
        for cache in (shared.store.cache for shared in self._group):
            cache.listeners = [each for each in cache.listeners if each not in self._listeners]
        self._owner.close_informer(self._group)
