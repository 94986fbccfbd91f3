"""The store and reflector of one resource, shared by everything in a member that watches it."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from vnodeslice._api.hashing import ShardBy
from vnodeslice._arguments import object_key
from vnodeslice._informer.cache import Entry
from vnodeslice._informer.codec import Parent, Placement
from vnodeslice._informer.reflector import ListTarget, Reflector
from vnodeslice._informer.resource import Object, Resource
from vnodeslice._informer.store import InformerStore
from vnodeslice._kube.discovery import ApiResource, Discovery, Permission, missing_permissions
from vnodeslice._kube.errors import ApiError, ConfigurationError

log = logging.getLogger("vnodeslice")


class SharedInformer:
    def __init__(
        self, resource: Resource, namespace: str, sharded: bool, owner: str, *, shard_selector: bool = False
    ) -> None:
        self.resource = resource
        self.namespace = namespace
        self.owner = owner  # If set, each object is placed in the slice of its controller of this resource.
        self.store = InformerStore(
            sharded=sharded,
            auditable=resource.key is None or resource.metadata_only,
            # A server can filter only by the hash of an object's own uid.
            server_filters=shard_selector and sharded and not owner and resource.key is None,
        )
        self.api: ApiResource | None = None
        self.reflector: Reflector | None = None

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
        self, discovery: Discovery, shard_by: Callable[[], ShardBy], wake: Callable[[], None]
    ) -> None:
        """Raise ConfigurationError for an unknown resource, a bad selector or too little RBAC."""
        resource, name = self.resource, self.resource.name
        api = await discovery.by_name(name)
        if not {"list", "watch"} <= set(api.verbs):
            raise ConfigurationError(f"{name} cannot be listed and watched")
        parent = None
        if self.owner:
            owner = await discovery.by_name(self.owner)
            if owner.namespaced and not api.namespaced and resource.key is None:
                raise ConfigurationError(
                    f"{self.owner} is namespaced, so it cannot own the cluster-scoped {name}; "
                    "give that a key="
                )
            parent = Parent(owner.group, owner.kind, owner.namespaced)
        namespace = self.namespace if api.namespaced else ""
        needed = [Permission(verb, api.group, api.plural, namespace) for verb in ("list", "watch")]
        # With a selector on one name, permission for that name is enough. The trial list below checks it.
        by_name = "metadata.name=" in resource.field_selector
        if not by_name and (missing := await missing_permissions(discovery.transport, needed)):
            where = f"in the namespace {namespace!r}" if namespace else "across the cluster"
            hint = (
                "" if namespace or not api.namespaced else ", or watch one namespace only (watch_namespace=)"
            )
            raise ConfigurationError(
                f"too little RBAC: {where} this account lacks {missing}. "
                f"Grant that with a {'Role' if namespace else 'ClusterRole'}{hint}"
            )

        def placement() -> Placement:
            key = self._key if resource.key is not None else None
            return Placement(shard_by() if self.store.sharded else None, parent, key)

        target = ListTarget(
            name,
            api.path(namespace),
            resource.label_selector,
            resource.field_selector,
            resource.metadata_only,
            probe_path=api.path(namespace or "default"),
        )
        reflector = Reflector(discovery.transport, target, self.store, placement, wake)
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
