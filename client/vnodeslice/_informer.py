"""A cache of one resource, as users see it."""

import builtins
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, overload

import msgspec

from vnodeslice._api.kinds import ShardBy
from vnodeslice._arguments import check_function, object_key
from vnodeslice._core.cache import Change, Entry
from vnodeslice._core.codec import Parent, Placement
from vnodeslice._core.store import Store
from vnodeslice._kube.connection import Connection
from vnodeslice._kube.discovery import ApiResource, Discovery, Right, missing_rights
from vnodeslice._kube.errors import ApiError, ConfigurationError
from vnodeslice._reflector import Reflector
from vnodeslice._resource import Model, Object, Resource, to_model

log = logging.getLogger("vnodeslice")


@dataclass(frozen=True)
class Event:
    """A change in an informer's cache. The objects of a slice that has just opened are all `added`."""

    type: Literal["added", "modified", "deleted"]
    key: str
    object: Object
    """Its new state or, once deleted, its last known one."""
    old: Object | None = None


class Feed:
    """An informer's workings."""

    def __init__(
        self, resource: Resource, namespace: str, sharded: bool, owner: str, *, shard_selector: bool = False
    ) -> None:
        self.resource = resource
        self.namespace = namespace
        self.owner = owner  # the resource whose objects' keys ours take
        self.store = Store(
            sharded=sharded,
            auditable=resource.key is None or resource.metadata_only,
            # A server can hash only an object's own uid.
            selective=shard_selector and sharded and not owner and resource.key is None,
        )
        self.api: ApiResource | None = None
        self.reflector: Reflector | None = None
        self.informer = Informer(self)

    def decode(self, entry: Entry) -> Object:
        try:
            value: Object = msgspec.json.decode(entry.json)
        except (msgspec.MsgspecError, RecursionError):
            raise ValueError(f"{self.resource.name} {entry.key!r} is nested too deeply to decode") from None
        if self.api is not None:  # the items of a list lack these, and mere metadata has others
            value["apiVersion"], value["kind"] = self.api.api_version, self.api.kind
        return value

    async def connect(
        self,
        connection: Connection,
        discovery: Discovery,
        shard_by: Callable[[], ShardBy],
        wake: Callable[[], None],
    ) -> None:
        """Raises ConfigurationError for an unknown resource, a bad selector or too little RBAC."""
        name = self.resource.name
        api = await discovery.by_name(name)
        if not {"list", "watch"} <= set(api.verbs):
            raise ConfigurationError(f"{name} cannot be listed and watched")
        parent = None
        if self.owner:
            owner = await discovery.by_name(self.owner)
            if owner.namespaced and not api.namespaced and self.resource.key is None:
                raise ConfigurationError(
                    f"{self.owner} is namespaced, so it cannot own the cluster-scoped {name}; "
                    "give that a key="
                )
            parent = Parent(owner.group, owner.kind, owner.namespaced)
        namespace = self.namespace if api.namespaced else ""
        rights = [Right(verb, api.group, api.plural, namespace) for verb in ("list", "watch")]
        # A right to one name alone is enough for a selector on that name, and the list below will tell.
        by_name = "metadata.name=" in self.resource.field_selector
        if not by_name and (missing := await missing_rights(connection, rights)):
            where = f"in the namespace {namespace!r}" if namespace else "across the cluster"
            hint = (
                "" if namespace or not api.namespaced else ", or watch one namespace only (watch_namespace=)"
            )
            raise ConfigurationError(
                f"too little RBAC: {where} this account lacks {missing}. "
                f"Grant that with a {'Role' if namespace else 'ClusterRole'}{hint}"
            )

        def placement() -> Placement:
            key = self._key if self.resource.key is not None else None
            return Placement(shard_by() if self.store.sharded else None, parent, key)

        reflector = Reflector(
            connection,
            self.resource,
            api.path(namespace),
            self.store,
            placement,
            wake,
            probe_path=api.path(namespace or "default"),
        )
        try:
            await reflector.try_list()
        except ApiError as error:
            if error.code in (400, 422):
                raise ConfigurationError(f"a selector for {name} is refused: {error}") from None
            raise
        self.api, self.reflector = api, reflector

    def _key(self, value: Mapping[str, Any]) -> str | None:
        try:
            key = self.resource.key(value) if self.resource.key is not None else None
            if key is not None and not isinstance(key, str):
                raise TypeError(f"key= must return a string or None, not {key!r}")
        except Exception:
            log.exception("Ignoring %r of %s: key= failed", value["metadata"].get("name"), self.resource.name)
            return None
        return object_key(key) if key and self.owner else key


class Informer:
    """A cache of one resource, made by `Member.informer`. Every read returns a copy of its own.

    A sharded one shows only the objects of the slices that this member owns. Any thread may read it.
    """

    def __init__(self, feed: Feed) -> None:
        self._feed = feed

    @overload
    def get(self, key: str) -> Object | None: ...
    @overload
    def get(self, key: str, *, model: type[Model]) -> Model | None: ...
    def get(self, key: str, *, model: type[Model] | None = None) -> Object | Model | None:
        """The object `namespace/name`, or `name` if it is cluster-scoped."""
        entry = self._feed.store.cache.get(object_key(key))
        if entry is None:
            return None
        value = self._feed.decode(entry)
        return value if model is None else to_model(value, model)

    @overload
    def list(self) -> builtins.list[Object]: ...
    @overload
    def list(self, *, model: type[Model]) -> builtins.list[Model]: ...
    def list(self, *, model: type[Model] | None = None) -> builtins.list[Any]:
        """Every object, in no order."""
        values = []
        for entry in self._feed.store.cache.readable():
            try:
                values.append(self._feed.decode(entry))
            except ValueError as error:
                log.error("Leaving out an object: %s", error)
        return [value if model is None else to_model(value, model) for value in values]

    def on_event(self, callback: Callable[[Event], object]) -> None:
        """Call a plain function on the event loop for each change. It must not block, and is not gated."""
        check_function("callback", callback, "event", plain=True)
        decode = self._feed.decode

        def listener(change: Change) -> None:
            old, new, _ = change
            try:
                if new is not None:
                    before = None if old is None else decode(old)
                    callback(Event("added" if old is None else "modified", new.key, decode(new), before))
                elif old is not None:
                    callback(Event("deleted", old.key, decode(old)))
            except Exception:
                log.exception("An event callback for %s failed", self._feed.resource.name)

        self._feed.store.cache.subscribe(listener)
