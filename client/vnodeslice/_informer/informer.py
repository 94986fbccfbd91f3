"""The Informer and Event classes, through which users read a cache."""

import builtins
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, overload

from vnodeslice._arguments import check_function, object_key
from vnodeslice._informer.cache import Change
from vnodeslice._informer.resource import Model, Object, to_model
from vnodeslice._informer.shared import SharedInformer

log = logging.getLogger("vnodeslice")


@dataclass(frozen=True)
class Event:
    """A change in an informer's cache. The objects of a slice that has just opened are all `added`."""

    type: Literal["added", "modified", "deleted"]
    key: str
    object: Object
    """This is the object's new state or, if it was deleted, its last known state."""
    old: Object | None = None


class Informer:
    """A cache of one resource, made by `Member.informer`. Every read returns a new copy.

    A sharded informer shows only the objects in this member's slices. Any thread may read it.
    """

    def __init__(self, shared: SharedInformer) -> None:
        self._shared = shared

    @overload
    def get(self, key: str) -> Object | None: ...
    @overload
    def get(self, key: str, *, model: type[Model]) -> Model | None: ...
    def get(self, key: str, *, model: type[Model] | None = None) -> Object | Model | None:
        """Return the cached object `namespace/name`, or `name` if it is cluster-scoped."""
        entry = self._shared.store.cache.get(object_key(key))
        if entry is None:
            return None
        value = self._shared.decode(entry)
        return value if model is None else to_model(value, model)

    @overload
    def list(self) -> builtins.list[Object]: ...
    @overload
    def list(self, *, model: type[Model]) -> builtins.list[Model]: ...
    def list(self, *, model: type[Model] | None = None) -> builtins.list[Any]:
        """Return every cached object, in no particular order."""
        values = []
        for entry in self._shared.store.cache.readable():
            try:
                values.append(self._shared.decode(entry))
            except ValueError as error:
                log.error("Leaving out an object: %s", error)
        return [value if model is None else to_model(value, model) for value in values]

    def on_event(self, callback: Callable[[Event], object]) -> None:
        """Call a plain function on the event loop for each change. It must not block, and is not gated."""
        check_function("callback", callback, "event", plain=True)
        decode = self._shared.decode

        def listener(change: Change) -> None:
            old, new, _ = change
            try:
                if new is not None:
                    before = None if old is None else decode(old)
                    callback(Event("added" if old is None else "modified", new.key, decode(new), before))
                elif old is not None:
                    callback(Event("deleted", old.key, decode(old)))
            except Exception:
                log.exception("An event callback for %s failed", self._shared.resource.name)

        self._shared.store.cache.subscribe(listener)
