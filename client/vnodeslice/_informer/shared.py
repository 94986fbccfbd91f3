"""The store and reflector of one resource, shared by everything in a member that watches it."""

import asyncio
import logging
import math
from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from vnodeslice._api.hashing import ShardBy
from vnodeslice._api.labels import LabelSelector
from vnodeslice._arguments import object_key
from vnodeslice._informer.cache import Entry
from vnodeslice._informer.codec import FinalizerView, Parent, Placement, decode_selection
from vnodeslice._informer.collection_reader import ListTarget
from vnodeslice._informer.reflector import Reflector
from vnodeslice._informer.resource import Object, Resource
from vnodeslice._informer.store import InformerStore
from vnodeslice._kube.discovery import ApiResource, Discovery, Permission, missing_permissions
from vnodeslice._kube.errors import ApiError, ConfigurationError, printable

log = logging.getLogger("vnodeslice")


async def missing_to_watch(discovery: Discovery, api: ApiResource, namespace: str) -> str:
    """Describe the permissions that a watch needs and the account lacks, or return ""."""
    needed = [Permission(verb, api.group, api.plural, namespace) for verb in ("list", "watch")]
    return await missing_permissions(discovery.transport, needed)


class SharedInformer:
    def __init__(
        self,
        resource: Resource,
        namespace: str,
        sharded: bool,
        owner: str,
        *,
        shard_selector: bool = False,
        finalizer: str = "",
        namespaces: tuple[str, ...] = (),
        store: InformerStore | None = None,
    ) -> None:
        """`namespaces` are those of all informers in its group."""
        self.resource = resource
        self.namespace = namespace
        self.owner = owner  # If set, each object is placed in the slice of its controller of this resource.
        self.view: FinalizerView | None = None
        if finalizer and resource.label_selector:
            self.view = FinalizerView(LabelSelector.parse(resource.label_selector), finalizer)
        self.redundant = False  # The resource is cluster-scoped, and the first of its group watches it.
        self._namespaces = namespaces or (namespace,)
        self.store = store or InformerStore(
            resource.name,
            sharded=sharded,
            auditable=resource.key is None or resource.metadata_only,
            # A server can filter only by the hash of an object's own uid.
            server_filters=shard_selector and sharded and not owner and resource.key is None,
        )
        self.api: ApiResource | None = None
        self.parent: Parent | None = None
        self.reflector: Reflector | None = None
        self._shard_by: Callable[[], ShardBy] = lambda: "Name"
        self.late = False  # It was added after start-up.
        self.closed = False
        self.used_by_controller = False
        self.connecting: asyncio.Task[None] | None = None  # This task connects an informer added at run time.
        self.refused_at = -math.inf

    @property
    def refusal(self) -> str:
        """Why the informer cannot read its resource until somebody fixes that, or ""."""
        failure = self.store.status.failure
        return f"cannot watch {self.resource.name}: {failure.message}" if failure and failure.refused else ""

    def has_been_refused_since(self, time: float) -> bool:
        failure = self.store.status.failure
        return failure is not None and failure.refused and failure.since <= time

    def is_filled(self, point: int | None = None) -> bool:
        return self.reflector is not None and self.store.is_filled(point)

    def serves(self, api_version: str, kind: str) -> bool:
        return self.api is not None and (self.api.api_version, self.api.kind) == (api_version, kind)

    def covers(self, namespace: str) -> bool:
        return not namespace or self.namespace in ("", namespace)

    def scope(self, namespace: str) -> str:
        """Return the namespace that an object of this resource has in its key."""
        return namespace if self.api is None or self.api.namespaced else ""

    def is_deleting(self, entry: Entry) -> bool:
        selection = decode_selection(entry.json)
        unselected = self.view is not None and not self.view.selects(selection.labels)
        return bool(selection.deletion_timestamp) or unselected

    def decode_readable(self) -> dict[str, Object]:
        values = {}
        for entry in self.store.cache.readable():
            try:
                values[entry.key] = self.decode(entry)
            except ValueError as error:
                log.error("Leaving out an object: %s", error)
        return values

    def point_of(self, entry: Entry) -> int:
        """Return the hash that this informer would give to another informer's object."""
        return self._placement().entry(msgspec.Raw(bytes(entry.json))).point

    def decode(self, entry: Entry) -> Object:
        try:
            value: Object = msgspec.json.decode(entry.json)
        except (msgspec.MsgspecError, RecursionError):
            raise ValueError(f"{self.resource.name} {entry.key!r} is nested too deeply to decode") from None
        # The items of a list lack these two fields, and a PartialObjectMetadata has other values in them.
        if self.api is not None:
            value["apiVersion"], value["kind"] = self.api.api_version, self.api.kind
        return value

    async def connect(
        self,
        discovery: Discovery,
        shard_by: Callable[[], ShardBy],
        wake: Callable[[], None],
        on_changed: Callable[[str], None],
    ) -> None:
        """Raise ConfigurationError for an unknown resource, a bad selector or too little RBAC.

        `on_changed` is given the resource's name if it later comes back with another kind or scope.
        """
        resource, name = self.resource, self.resource.name
        api, self.parent = await self._discover(discovery)
        namespace = self.namespace if api.namespaced else ""
        if not api.namespaced and self.namespace != self._namespaces[0]:
            self.redundant = True
            return
        # With a selector on one name, permission for that name is enough. The trial list below checks it.
        by_name = "metadata.name=" in resource.field_selector
        if not by_name and (missing := await missing_to_watch(discovery, api, namespace)):
            where = f"in the namespace {namespace!r}" if namespace else "across the cluster"
            hint = "" if namespace or not api.namespaced else ", or name the namespaces (watch_namespace=)"
            raise ConfigurationError(
                f"too little RBAC: {where} this account lacks {missing}. "
                f"Grant that with a {'Role' if namespace else 'ClusterRole'}{hint}"
            )

        async def rediscover() -> ListTarget:
            discovery.forget(name.rpartition("/")[0])
            found, self.parent = await self._discover(discovery)
            if len(self._namespaces) > 1 and found.namespaced != api.namespaced:
                raise ConfigurationError(f"{name} has come back with another scope; restart this member")
            old, self.api = self.api, found
            if old is not None and (old.kind, old.namespaced) != (found.kind, found.namespaced):
                scope = "namespaced" if found.namespaced else "cluster-scoped"
                log.warning("%s has changed: it is now the %s kind %s", name, scope, printable(found.kind))
                on_changed(name)
            return self._target(found)

        self._shard_by, target = shard_by, self._target(api)
        reflector = Reflector(
            discovery.transport, target, self.store, self._placement, wake, rediscover=rediscover
        )
        try:
            await reflector.reader.try_list(
                **({"labelSelector": resource.label_selector} if self.view else {})
            )
        except ApiError as error:
            if error.code in (400, 422):
                raise ConfigurationError(f"a selector for {name} is refused: {error}") from None
            raise
        self.api, self.reflector = api, reflector

    def stop(self) -> None:
        self.closed = True
        if self.connecting is not None:
            self.connecting.cancel()
        if self.reflector is not None:
            self.reflector.stop()
        self.store.cache.clear()

    async def _discover(self, discovery: Discovery) -> tuple[ApiResource, Parent | None]:
        name = self.resource.name
        api = await discovery.by_name(name)
        if not {"list", "watch"} <= set(api.verbs):
            raise ConfigurationError(f"{name} cannot be listed and watched")
        if not self.owner:
            return api, None
        try:
            owner = await discovery.by_name(self.owner)
        except ConfigurationError:
            if self.api is None:
                raise
            return api, self.parent  # The owner's own informer says that the owner is gone.
        if owner.namespaced and not api.namespaced and self.resource.key is None:
            raise ConfigurationError(
                f"{self.owner} is namespaced, so it cannot own the cluster-scoped {name}; give that a key="
            )
        return api, Parent(owner.group, owner.kind, owner.namespaced)

    def _placement(self) -> Placement:
        key = self._key if self.resource.key is not None else None
        return Placement(self._shard_by() if self.store.sharded else None, self.parent, key, self.view)

    def _target(self, api: ApiResource) -> ListTarget:
        resource = self.resource
        return ListTarget(
            resource.name,
            api.path(self.namespace),
            "" if self.view else resource.label_selector,
            resource.field_selector,
            resource.metadata_only,
            probe_path=api.path(self.namespace or "default"),
        )

    def _key(self, value: Mapping[str, Any]) -> str | None:
        try:
            key = self.resource.key(value) if self.resource.key is not None else None
            if key is not None and not isinstance(key, str):
                raise TypeError(f"key= must return a string or None, not {key!r}")
        except Exception:
            log.exception("Ignoring %r of %s: key= failed", value["metadata"].get("name"), self.resource.name)
            return None
        return object_key(key) if key and self.owner else key
