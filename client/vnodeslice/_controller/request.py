"""The Request that a reconcile function is given."""

import builtins
from collections.abc import Callable
from dataclasses import replace
from datetime import UTC, datetime
from functools import cached_property
from typing import Any, Literal, overload

from vnodeslice._api.merge_patch import merged
from vnodeslice._controller.backend import ABSENT, Backend, CacheReader, ObjectId, RecordedEvent, Write
from vnodeslice._controller.calls import gated_write
from vnodeslice._controller.held import BlockingHeld, Held
from vnodeslice._controller.objects import (
    as_object,
    condition_of,
    controller_of,
    dropped_fields,
    finalizers_of,
    identify,
    is_built_in,
    refers_to,
    replaced_by,
    version_of,
    with_condition,
)
from vnodeslice._controller.results import AlreadyOwned
from vnodeslice._informer.models import Model, to_model
from vnodeslice._informer.plain import copy_of
from vnodeslice._informer.resource import Object, Resource, as_resource
from vnodeslice._kube.errors import ApiError, ConfigurationError

_ATTEMPTS = 8  # A helper that keeps meeting conflicts writes so many times before it gives up.


class Request(Held):
    """One key to reconcile: `namespace/name`, or `/name` if it is cluster-scoped."""

    def __init__(self, key: str, backend: Backend, reader: CacheReader) -> None:
        super().__init__(key, backend)
        self.namespace, _, self.name = key.partition("/")
        self._default_namespace = self.namespace
        self._reader = reader
        # This is the newest whole version that the server has shown. The handler may not have seen all of it.
        self._latest: Object | None = None
        self._status_written: Object = {}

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
        """Whether the object is waiting for its finalizers, or is in view only because of `finalizer=`."""
        return self._stored is not None and self._is_deleting(self._stored)

    def model(self, model: type[Model]) -> Model | None:
        """The object as a class of `kubernetes.client`, such as `V1ConfigMap`."""
        value = self.object
        return None if value is None else to_model(value, model)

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
        self._read_nothing |= value is None
        return value if value is None or model is None else to_model(value, model)

    @overload
    def cached_list(self, resource: str | Resource) -> builtins.list[Object]: ...
    @overload
    def cached_list(self, resource: str | Resource, *, model: type[Model]) -> builtins.list[Model]: ...
    def cached_list(
        self, resource: str | Resource, *, model: type[Model] | None = None
    ) -> builtins.list[Any]:
        """All objects of an unsharded informer, in order of key."""
        as_resource(resource)  # This checks the name.
        values = self._reader.cached_list(resource)
        return [value if model is None else to_model(value, model) for value in values]

    @overload
    def children(self, resource: str | Resource) -> builtins.list[Object]: ...
    @overload
    def children(self, resource: str | Resource, *, model: type[Model]) -> builtins.list[Model]: ...
    def children(self, resource: str | Resource, *, model: type[Model] | None = None) -> builtins.list[Any]:
        """The cached objects of a resource in `owns` that this object controls, in order of key."""
        values = self._reader.children(as_resource(resource).name)
        return [value if model is None else to_model(value, model) for value in values]

    def event(self, reason: str, message: str, warning: bool = False) -> None:
        """Record a Kubernetes Event about the object. It is sent in the background, and this never raises."""
        event = RecordedEvent(str(reason), str(message), bool(warning))
        self._backend.record_event(self._reader.own_id(), self.uid, event)

    @gated_write
    async def add_finalizer(self, name: str, *, timeout: float | None = None) -> Object:
        """Add the finalizer, unless it is already there or the object is being deleted."""

        def patch(current: Object) -> Object | None:
            if name in finalizers_of(current) or self._is_deleting(current):
                return None
            return {"metadata": {"finalizers": [*finalizers_of(current), name]}}

        answer = await self._update(patch, "", timeout)
        if patch(answer) is not None:
            raise self._not_kept(f"the finalizer {name!r}", "Does a webhook remove it?")
        return answer

    @gated_write
    async def remove_finalizer(self, name: str, *, timeout: float | None = None) -> Object:
        def patch(current: Object) -> Object | None:
            others = [other for other in finalizers_of(current) if other != name]
            return None if name not in finalizers_of(current) else {"metadata": {"finalizers": others}}

        answer = await self._update(patch, "", timeout)
        # The answer to a write that lets a deletion finish may show the object as it was last stored.
        if patch(answer) is not None and not answer["metadata"].get("deletionTimestamp"):
            raise self._not_kept(f"the removal of the finalizer {name!r}", "Does a webhook put it back?")
        return answer

    @gated_write
    async def set_condition(
        self,
        type: str,
        status: bool | Literal["Unknown"],
        *,
        reason: str,
        message: str = "",
        timeout: float | None = None,
    ) -> Object:
        """Set one of `status.conditions` through the status subresource, unless it is already so."""
        if str(status) not in ("True", "False", "Unknown"):
            raise ValueError(f"a condition's status must be True, False or 'Unknown', not {status!r}")
        condition: Object = {"type": type, "status": str(status), "reason": reason, "message": message}

        def patch(current: Object) -> Object | None:
            conditions = with_condition(current, condition, datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ"))
            return None if conditions is None else {"status": {"conditions": conditions}}

        answer = await self._update(patch, "status", timeout)
        if not (kept := condition_of(answer, type)):
            raise self._not_kept(f"the condition {type!r} in status.conditions")
        if lost := [field for field, value in condition.items() if kept.get(field, "") != value]:
            raise self._not_kept(f"the {' and '.join(lost)} of the condition {type!r}")
        return answer

    @gated_write
    async def patch_status(self, patch: Any, *, timeout: float | None = None) -> Object:
        """Merge these fields into `status` through the status subresource, unless they are already so."""
        fields, seen = as_object(patch), self._target(None)
        if fields.keys() == {"status"} and isinstance(fields["status"], dict):
            raise ValueError(
                'patch_status takes the fields of the status, without {"status": ...} around them'
            )
        expected = replaced_by(fields, merged(seen.get("status"), self._status_written))

        def status_patch(current: Object) -> Object | None:
            status = current.get("status") or {}
            if merged(status, fields) == status:
                return None
            unseen = version_of(current) != version_of(seen) and not self._reader.metadata_only
            if unseen and replaced_by(fields, status) != expected:
                raise self._changed("in the very fields of its status that were to be written")
            return {"status": fields}

        answer = await self._update(status_patch, "status", timeout)
        self._status_written = merged(self._status_written, fields)
        omits_empty = is_built_in(seen["apiVersion"])
        if lost := [*dropped_fields(fields, answer.get("status"), "status", omits_empty=omits_empty)]:
            raise self._not_kept(", ".join(lost[:5]))
        return answer

    @cached_property
    def _stored(self) -> Object | None:
        """The object as the handler saw it, whatever the handler has done to its own copy."""
        return self._reader.own()

    def _is_deleting(self, own: Object) -> bool:
        return bool(own["metadata"].get("deletionTimestamp")) or not self._reader.is_selected(own)

    async def _update(
        self, patch_for: Callable[[Object], Object | None], subresource: str, timeout: float | None
    ) -> Object:
        """Patch the newest version of the object, for as long as it asks for what the handler saw."""
        seen = self._target(None)
        current, conflict = self._latest or seen, None
        if self._latest is None and (
            self._reader.is_behind() or (subresource and self._reader.metadata_only)
        ):
            current = await self._read_again(seen, subresource)
        for _ in range(_ATTEMPTS):
            if (patch := patch_for(current)) is None:
                return copy_of(current)
            version = version_of(current)
            preconditions = {"uid": current["metadata"]["uid"], "resourceVersion": version}
            patch["metadata"] = {**patch.get("metadata", {}), **preconditions}
            write = Write("patch", *identify(seen), patch, subresource, "merge", timeout=timeout)
            try:
                answer = await self._send(write, current, version)
            except ApiError as error:
                if error.reason != "Conflict":
                    raise
                current, conflict = await self._read_again(seen, subresource), error
                if version_of(current) == version:
                    raise
            else:
                if version != version_of(seen):
                    self._stored = seen  # A later `patch` must still conflict with what the handler missed.
                return answer
        raise conflict or self._changed("again and again")

    async def _read_again(self, seen: Object, subresource: str) -> Object:
        current = await self._backend.read_before_write(identify(seen), subresource)
        if current is None:
            raise ApiError(404, "NotFound", f"{identify(seen)} has been deleted")
        fields = ("uid", "generation")
        if any(current["metadata"].get(field) != seen["metadata"].get(field) for field in fields):
            raise self._changed("in its uid or generation")
        if self._is_deleting(current) != self._is_deleting(seen):
            raise self._changed("in whether it is being deleted")
        self._latest = current
        return current

    def _changed(self, how: str) -> ApiError:
        return ApiError(409, "Conflict", f"since it was read, {self._reader.own_id()} has changed {how}")

    def _not_kept(self, what: str, hint: str = "") -> ConfigurationError:
        own = self._reader.own_id()
        schema = "its kind" if is_built_in(own.api_version) else "its CustomResourceDefinition's schema"
        hint = hint or f"Does {schema} have such a field, or does a webhook remove it?"
        return ConfigurationError(
            f"the API server accepted a write to {own}, but did not keep {what}. {hint}"
        )

    def _target(self, of: Any) -> Object:
        if of is not None:
            return super()._target(of)
        if self._stored is None:
            raise ValueError(f"{self.key!r} is deleted: look at request.object before writing to it")
        return self._stored

    def _is_own(self, target: ObjectId) -> bool:
        return self._stored is not None and identify(self._stored) == target

    def _known_version(self, target: ObjectId) -> tuple[str, str] | None:
        """For the request's own object, use the version that the handler saw. The cache may have moved on."""
        if self._is_own(target):
            own = self._target(None)
            return own["metadata"]["uid"], version_of(own)
        return self._reader.cached_version(target.api_version, target.kind, target.key)

    async def _apply(self, write: Write, *, owned: bool, adopt: bool) -> Object:
        """Check the child's owner, and write only to the version that was checked."""
        child, demanded = write._id, write.body["metadata"].get("resourceVersion")
        if not owned or write.subresource or self._is_own(child):
            return await super()._apply(write, owned=owned, adopt=adopt)
        if demanded and self._reader.is_child(child):
            return await self._send(write, write.body, demanded)
        checked = await self._check_owner(child, adopt)
        for attempts_left in reversed(range(_ATTEMPTS)):
            try:
                pinned = write if demanded else replace(write, _checked_version=checked)
                return await self._send(pinned, write.body, demanded or checked)
            except ApiError as error:
                if demanded or not attempts_left or error.reason not in ("Conflict", "AlreadyExists"):
                    raise
                earlier, checked = checked, await self._check_owner(child, adopt)
                if checked == earlier:
                    raise
        raise AssertionError("the last attempt returns or raises")

    async def _check_owner(self, child: ObjectId, adopt: bool) -> str:
        """Return the child's version, if this request may have the child."""
        if (current := await self._backend.read_before_write(child, "")) is None:
            return ABSENT
        owner, own = controller_of(current), self._reader.own_id()
        if owner is None and not adopt:
            raise AlreadyOwned(f"{child} exists and has no controller, and {own} may not adopt it")
        if owner is not None and not refers_to(owner, own):
            other = f"the {owner.get('kind')} {owner.get('name')!r}"
            raise AlreadyOwned(f"{child} is controlled by {other}, so {own} cannot own it", owner=owner)
        return version_of(current)

    async def _send(self, write: Write, target: Object, based_on: str | None = None) -> Object:
        if not write.namespace and await self._backend.is_namespaced(write.api_version, write.kind):
            write = replace(write, namespace=self.namespace)
        answer = await super()._send(write, target, based_on)
        if self._is_own(write._id) and answer.get("kind") == write.kind:
            self._stored = self._latest = copy_of(answer)
            self._reader.note_own_write(version_of(answer))
            self._show(answer)
        return answer

    def _show(self, written: Object) -> None:
        self.object = written

    async def _complete(self, manifest: Any, owned: bool) -> Object:
        body = await super()._complete(manifest, owned)
        api_version, kind, metadata = body["apiVersion"], body["kind"], body["metadata"]
        if not metadata.get("namespace") and await self._backend.is_namespaced(api_version, kind):
            metadata["namespace"] = self.namespace
        if not owned or self._is_own(identify(body, named=False)):
            return body
        if self._stored is None:
            raise ValueError(f"{self.key!r} is deleted, so it can own no {kind}; pass owned=False")
        if self.namespace and metadata.get("namespace", "") != self.namespace:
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


class BlockingRequest(Request, BlockingHeld):
    """The Request of a plain `def`, whose calls block instead of being awaited."""
