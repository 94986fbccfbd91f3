"""The Request that a reconcile function is given, and the results that it may return or raise."""

from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from typing import Any, Literal, Protocol, overload

from vnodeslice._arguments import check_seconds
from vnodeslice._controller.held import Backend, Held, Write, async_or_blocking
from vnodeslice._informer.resource import Model, Object, Resource, as_resource, to_model


@dataclass(frozen=True)
class Requeue:
    """Return this to reconcile the key again after so many seconds, or sooner if something changes."""

    after: float = 0.0

    def __post_init__(self) -> None:
        check_seconds("after", self.after, zero=True)


class PermanentError(Exception):
    """Raise this when no retry can help. The key is next reconciled when it changes, or at its resync."""


class CacheReader(Protocol):
    """The caches as one key may see them. Every call returns a new copy."""

    def uid(self) -> str: ...

    def own(self) -> Object | None: ...

    def cached(self, resource: str | Resource, namespace: str, name: str) -> Object | None: ...

    def cached_version(self, api_version: str, kind: str, key: str) -> tuple[str, str] | None: ...

    def children(self, resource: str) -> list[Object]: ...


class Request(Held):
    """One key to reconcile: `namespace/name`, or `/name` if it is cluster-scoped."""

    def __init__(self, key: str, backend: Backend, reader: CacheReader) -> None:
        super().__init__(key, backend)
        self.namespace, _, self.name = key.partition("/")
        self._reader = reader

    @cached_property
    def object(self) -> Object | None:
        """A copy of the cached object, or None if it is deleted. A write through this request updates it."""
        return self._reader.own()

    @property
    def uid(self) -> str:
        """The object's uid, even if it is deleted. It is empty if this member never saw the object."""
        return self._reader.uid()

    @property
    def deleting(self) -> bool:
        """Whether the object is waiting for its finalizers."""
        return self._stored is not None and bool(self._stored["metadata"].get("deletionTimestamp"))

    def model(self, model: type[Model]) -> Model | None:
        """The object as a class of `kubernetes.client`, such as `V1ConfigMap`."""
        return None if self.object is None else to_model(self.object, model)

    @overload
    def cached(self, resource: str | Resource, name: str) -> Object | None: ...
    @overload
    def cached(self, resource: str | Resource, name: str, *, model: type[Model]) -> Model | None: ...
    def cached(
        self, resource: str | Resource, name: str, *, model: type[Model] | None = None
    ) -> Object | Model | None:
        """Read one of this object's own children, or any object of an unsharded informer.

        Any other object reads as None, even if it exists. `name` is a name in this request's namespace, or
        `namespace/name`. If several informers watch the resource, pass the Resource of the one to read.
        """
        namespace, slash, name = name.rpartition("/")
        as_resource(resource)  # This checks the name.
        value = self._reader.cached(resource, namespace if slash else self.namespace, name)
        return value if value is None or model is None else to_model(value, model)

    @overload
    def children(self, resource: str | Resource) -> list[Object]: ...
    @overload
    def children(self, resource: str | Resource, *, model: type[Model]) -> list[Model]: ...
    def children(self, resource: str | Resource, *, model: type[Model] | None = None) -> list[Any]:
        """The cached objects of a resource in `owns` that this object controls, in order of name."""
        values = self._reader.children(as_resource(resource).name)
        return [value if model is None else to_model(value, model) for value in values]

    @async_or_blocking
    async def add_finalizer(self, name: str) -> Object:
        """Add the finalizer, unless it is already there or the object is being deleted."""
        stored = self._target(None)
        finalizers = stored["metadata"].get("finalizers") or []
        if name in finalizers or self.deleting:
            return self.object or stored
        return await self._patch({"metadata": {"finalizers": [*finalizers, name]}}, None, "", False, True)

    @async_or_blocking
    async def remove_finalizer(self, name: str) -> Object:
        stored = self._target(None)
        finalizers = stored["metadata"].get("finalizers") or []
        if name not in finalizers:
            return self.object or stored
        others = [other for other in finalizers if other != name]
        return await self._patch({"metadata": {"finalizers": others}}, None, "", False, True)

    @async_or_blocking
    async def set_condition(
        self, type: str, status: bool | Literal["Unknown"], *, reason: str, message: str = ""
    ) -> Object:
        """Set one of `status.conditions` through the status subresource, unless it is already so."""
        if str(status) not in ("True", "False", "Unknown"):
            raise ValueError(f"a condition's status must be True, False or 'Unknown', not {status!r}")
        stored = self._target(None)
        conditions = (stored.get("status") or {}).get("conditions") or []
        old: Object = next((condition for condition in conditions if condition.get("type") == type), {})
        new: Object = {"type": type, "status": str(status), "reason": reason, "message": message}
        if generation := stored["metadata"].get("generation"):
            new["observedGeneration"] = generation
        if all(old.get(field, "") == value for field, value in new.items()):
            return self.object or stored
        since = old.get("lastTransitionTime") if old.get("status") == new["status"] else None
        new["lastTransitionTime"] = since or datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        merged = [new if condition is old else condition for condition in conditions] + ([] if old else [new])
        return await self._patch({"status": {"conditions": merged}}, None, "status", False, True)

    @cached_property
    def _stored(self) -> Object | None:
        """The object as the server had it, whatever the handler has done to its own copy."""
        return self._reader.own()

    def _target(self, of: Any) -> Object:
        if of is not None:
            return super()._target(of)
        if self._stored is None:
            raise ValueError(f"{self.key!r} is deleted: look at request.object before writing to it")
        return self._stored

    def _is_own(self, api_version: str, kind: str, namespace: str, name: str) -> bool:
        stored = self._stored
        same_kind = stored is not None and (stored["apiVersion"], stored["kind"]) == (api_version, kind)
        return same_kind and f"{namespace}/{name}" == self.key

    def _known_version(
        self, api_version: str, kind: str, namespace: str, name: str
    ) -> tuple[str, str] | None:
        """For the request's own object, use the version that the handler saw. The cache may have moved on."""
        if self._stored is not None and self._is_own(api_version, kind, namespace, name):
            return self._stored["metadata"]["uid"], self._stored["metadata"]["resourceVersion"]
        return self._reader.cached_version(api_version, kind, f"{namespace}/{name}")

    async def _send(self, write: Write, based_on: str | None) -> Object:
        answer = await super()._send(write, based_on)
        own = self._is_own(write.api_version, write.kind, write.namespace, write.name)
        if own and answer.get("kind") == write.kind:
            self._stored, self.object = super()._target(answer), answer
        return answer

    async def _complete(self, manifest: Any, owned: bool) -> Object:
        body = await super()._complete(manifest, owned)
        api_version, kind, metadata = body["apiVersion"], body["kind"], body["metadata"]
        if not metadata.get("namespace") and await self._backend.is_namespaced(api_version, kind):
            metadata["namespace"] = self.namespace
        namespace = metadata.get("namespace", "")
        if not owned or self._is_own(api_version, kind, namespace, metadata.get("name", "")):
            return body
        if self._stored is None:
            raise ValueError(f"{self.key!r} is deleted, so it can own no {kind}; pass owned=False")
        if self.namespace and namespace != self.namespace:
            raise ValueError(f"{self.key!r} can own no {kind} outside its namespace; pass owned=False")
        uid = self._stored["metadata"]["uid"]
        reference = {
            "apiVersion": self._stored["apiVersion"],
            "kind": self._stored["kind"],
            "name": self.name,
            "uid": uid,
            "controller": True,
            "blockOwnerDeletion": True,
        }
        others = [other for other in metadata.get("ownerReferences") or [] if other.get("uid") != uid]
        metadata["ownerReferences"] = [*others, reference]
        return body
