"""An API server in memory. It has no schemas, admission or garbage collector."""

import base64
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import NamedTuple

from vnodeslice._api.merge_patch import merged
from vnodeslice._controller.backend import ObjectId, Read, Write
from vnodeslice._controller.objects import finalizers_of
from vnodeslice._controller.reader import namespace_needed
from vnodeslice._controller.writer import no_subresource
from vnodeslice._fake.discovery import FakeDiscovery, is_custom
from vnodeslice._fake.patches import applied, json_patched
from vnodeslice._fake.selection import Selection
from vnodeslice._informer.resource import Object
from vnodeslice._kube.errors import ApiError

_SUCCESS = {"apiVersion": "v1", "kind": "Status", "status": "Success"}
_SET_BY_SERVER = ("uid", "resourceVersion", "generation", "creationTimestamp", "deletionTimestamp")
_COLLECTIONS = ("annotations", "finalizers", "labels", "ownerReferences")
_PROPAGATION_FINALIZERS = {"Foreground": ["foregroundDeletion"], "Orphan": ["orphan"]}
_WITHOUT_STATUS = {"v1/configmaps", "v1/secrets", "v1/serviceaccounts"}


class Address(NamedTuple):
    resource: str
    namespace: str
    name: str

    @property
    def key(self) -> str:
        return f"{self.namespace}/{self.name}"


class FakeCluster:
    """A stored object is replaced and never changed, so a copy of `objects` is a snapshot."""

    def __init__(
        self, discovery: FakeDiscovery, complete: Iterable[str], without_status: Iterable[str]
    ) -> None:
        """The test has given all objects of the resources in `complete`."""
        self.discovery = discovery
        self.objects: dict[Address, Object] = {}
        self.deleted: set[Address] = set()
        self.strict = False
        """Otherwise a write is stored as it was sent, which the tests of release 0.1.0 rely on."""
        self._complete = set(complete)
        self._without_status = set(without_status)
        self._manifests: dict[Address, dict[tuple[str, str], Object]] = {}
        self._version = 1000

    def address(self, resource: str, namespace: str, name: str) -> Address:
        return Address(resource, namespace if self.discovery.is_namespaced(resource) else "", name)

    def address_of(self, target: ObjectId) -> Address:
        resource = self.discovery.resource_of(target.api_version, target.kind)
        return self.address(resource, target.namespace, target.name)

    def add(self, address: Address, value: Object) -> None:
        """Store an object that existed before the test began."""
        defaults = {"metadata": {"uid": f"fake-{address.key}", "resourceVersion": "1"}}
        self.objects[address] = _with_secret_data(address, _named(address, merged(defaults, value)))

    def replace(self, address: Address, value: Object) -> None:
        """Write the whole object with its status, as somebody else."""
        self._version += 1
        self._commit(address, _with_secret_data(address, value))

    def remove(self, address: Address) -> None:
        self._version += 1
        self._delete(address, self._existing(address), [])

    def read(self, read: Read) -> list[Object]:
        resource, namespace, name = self.address(read.resource.name, read.namespace, read.name)
        if name and not namespace and self.discovery.is_namespaced(resource):
            raise namespace_needed(resource)
        try:
            selection = Selection(read.resource)
        except ValueError as error:
            raise ApiError(400, "BadRequest", str(error)) from None
        found = (
            each
            for each in self.objects
            if each.resource == resource and namespace in ("", each.namespace) and name in ("", each.name)
        )
        values = (self.objects[each] for each in sorted(found, key=lambda each: each.key))
        return [selection.copy(value) for value in values if selection.matches(value)]

    def write(self, write: Write) -> Object:
        address = self.address_of(write._id)
        if self.strict and not address.namespace and self.discovery.is_namespaced(address.resource):
            raise ValueError(f"the {write.kind} to write needs metadata.namespace")
        if write.subresource == "status" and not self._has_status(address.resource):
            raise no_subresource(address.resource, "status")
        self._version += 1
        try:
            return self._dispatch(address, write)
        except ApiError:
            self._version -= 1
            raise

    def _dispatch(self, address: Address, write: Write) -> Object:
        if write.verb == "create" and not write.subresource:
            return self._create(address, write)
        if write.verb == "apply":
            return self._apply(address, write)
        old = self._existing(address) if self._knows(address) else _assumed(address, write)
        if write.verb == "patch":
            return self._patch(address, old, write)
        if write.verb == "delete":
            _check_preconditions(address, old, write.body.get("preconditions", {}))
            return self._delete(
                address, old, _PROPAGATION_FINALIZERS.get(write.body["propagationPolicy"], [])
            )
        if write.subresource == "eviction":
            self._delete(address, old, [])
        if write.subresource == "token":
            return {**write.body, "status": {"token": f"fake-token-{self._version}"}}
        return {**_SUCCESS, "code": 201} if write.subresource in ("binding", "eviction") else dict(write.body)

    def _create(self, address: Address, write: Write) -> Object:
        if not address.name:
            if not (prefix := write.body["metadata"].get("generateName")):
                raise ApiError(422, "Invalid", f"the {write.kind} needs a name or generateName")
            address = address._replace(name=f"{prefix}{self._version:05}")
        if address in self.objects:
            raise _error(409, "AlreadyExists", address, "already exists")
        return self._update(address, {}, merged({}, write.body), "")

    def _apply(self, address: Address, write: Write) -> Object:
        old = self.objects.get(address, {})
        demanded = {"resourceVersion": write._checked_version} if write._checked_version else {}
        if old:
            _check_preconditions(address, old, {**write.body["metadata"], **demanded})
        elif self._knows(address) and write.subresource:
            raise _error(404, "NotFound", address, "not found")
        elif write.body["metadata"].get("uid") and self._knows(address):
            raise _error(409, "Conflict", address, "does not exist, but the manifest has a uid")
        elif write.subresource or write.body["metadata"].get("uid"):
            old = _assumed(address, write)
        others = dict(self._manifests.get(address, {}))
        earlier = others.pop((write.field_manager, write.subresource), {})
        new = applied(old, write.body, earlier, list(others.values()))
        answer = self._update(address, old, new, write.subresource)
        if address in self.objects:
            self._manifests[address] = {**others, (write.field_manager, write.subresource): write.body}
        return answer

    def _patch(self, address: Address, old: Object, write: Write) -> Object:
        if write.patch_type != "json":
            new = merged(old, write.body)
        else:
            try:
                new = json_patched(old, write.body)
            except (LookupError, TypeError, ValueError) as error:
                if self.strict and self._knows(address):
                    raise _error(422, "Invalid", address, f"does not fit the JSON patch: {error!r}") from None
                new = old
        _check_preconditions(address, old, new.get("metadata", {}))
        return self._update(address, old, new, write.subresource)

    def _update(self, address: Address, old: Object, new: Object, subresource: str) -> Object:
        """Keep only what a write to this subresource can change."""
        if subresource == "status":
            new = _with_field("status", new, old)
        elif self.strict and self._has_status(address.resource):
            new = _with_field("status", old, new)
        if self.strict:
            empty = {field: None for field in _COLLECTIONS if not new.get("metadata", {}).get(field)}
            new = _with_secret_data(address, merged(new, {"metadata": empty}))
        if old and old["metadata"].get("deletionTimestamp") and {*finalizers_of(new)} - {*finalizers_of(old)}:
            raise _error(422, "Invalid", address, "is being deleted, so no finalizer can be added")
        if old:
            self.objects[address] = old
        answer = self._commit(address, new)
        return _scale_of(answer) if self.strict and subresource == "scale" else answer

    def _commit(self, address: Address, new: Object) -> Object:
        old = self.objects.get(address)
        fixed = self._new_metadata(address, new) if old is None else old["metadata"]
        new = _named(
            address, merged(new, {"metadata": {field: fixed.get(field) for field in _SET_BY_SERVER}})
        )
        if new == old:
            return new
        if fixed.get("deletionTimestamp") and old and finalizers_of(old) and not finalizers_of(new):
            self._forget(address)
            return new
        uncounted = {"metadata", "status"} if self._has_status(address.resource) else {"metadata"}
        changed = old and any(old.get(field) != new.get(field) for field in {*old, *new} - uncounted)
        return self._store(address, new, next_generation=bool(changed))

    def _delete(self, address: Address, old: Object, finalizers: list[str]) -> Object:
        if not (finalizers := list(dict.fromkeys([*finalizers_of(old), *finalizers]))):
            self._forget(address)
            return {**_SUCCESS, "details": {"name": address.name, "uid": old["metadata"]["uid"]}}
        since = old["metadata"].get("deletionTimestamp")
        new = merged(old, {"metadata": {"deletionTimestamp": since or _now(), "finalizers": finalizers}})
        return old if new == old else self._store(address, new, next_generation=not since)

    def _store(self, address: Address, value: Object, *, next_generation: bool) -> Object:
        metadata = {**value["metadata"], "resourceVersion": str(self._version)}
        if next_generation and metadata.get("generation"):
            metadata["generation"] += 1
        self.objects[address] = {**value, "metadata": metadata}
        return self.objects[address]

    def _forget(self, address: Address) -> None:
        self.objects.pop(address, None)
        self._manifests.pop(address, None)
        self.deleted.add(address)

    def _new_metadata(self, address: Address, value: Object) -> Object:
        uid = f"fake-{address.key}" + (f"-{self._version}" if address in self.deleted else "")
        counts = is_custom(address.resource) or ("spec" in value and value["apiVersion"] != "v1")
        return {"uid": uid, "creationTimestamp": _now(), "generation": 1 if counts else None}

    def _existing(self, address: Address) -> Object:
        if address not in self.objects:
            raise _error(404, "NotFound", address, "not found")
        return self.objects[address]

    def _knows(self, address: Address) -> bool:
        return address in self.objects or address in self.deleted or address.resource in self._complete

    def _has_status(self, resource: str) -> bool:
        return resource not in self._without_status and not (self.strict and resource in _WITHOUT_STATUS)


def _assumed(address: Address, write: Write) -> Object:
    """An object that the test has said nothing about exists, in the version that the write demands."""
    body = write.body if isinstance(write.body, dict) else {}
    if write.patch_type == "json":
        demanded = {
            str(step.get("path")).removeprefix("/metadata/"): step.get("value") for step in write.body
        }
    else:
        demanded = body.get("preconditions") or body.get("metadata") or {}
    defaults = {"uid": f"fake-{address.key}", "resourceVersion": "1"}
    metadata = {field: demanded.get(field) or default for field, default in defaults.items()}
    return _named(address, {"apiVersion": write.api_version, "kind": write.kind, "metadata": metadata})


def _check_preconditions(address: Address, stored: Object, demanded: Object) -> None:
    for field in ("uid", "resourceVersion"):
        if demanded.get(field) and demanded[field] != stored["metadata"][field]:
            raise _error(409, "Conflict", address, f"has been modified, and has another {field} now")


def _error(code: int, reason: str, address: Address, what: str) -> ApiError:
    plural = address.resource.rpartition("/")[2]
    details = {"name": address.name, "kind": plural}
    return ApiError(code, reason, f'{plural} "{address.name}" {what}', details=details)


def _named(address: Address, value: Object) -> Object:
    named: Object = merged(
        value, {"metadata": {"name": address.name, "namespace": address.namespace or None}}
    )
    return named


def _with_field(name: str, source: Object, target: Object) -> Object:
    """Return the target with the source's value of this field, or without the field."""
    result = {field: value for field, value in target.items() if field != name}
    return result | ({name: source[name]} if name in source else {})


def _with_secret_data(address: Address, value: Object) -> Object:
    if address.resource != "v1/secrets" or not value.get("stringData"):
        return value
    data = {name: base64.b64encode(text.encode()).decode() for name, text in value["stringData"].items()}
    encoded: Object = merged(value, {"data": data, "stringData": None})
    return encoded


def _scale_of(value: Object) -> Object:
    fields = ("name", "namespace", "uid", "resourceVersion")
    return {
        "apiVersion": "autoscaling/v1",
        "kind": "Scale",
        "metadata": {field: each for field, each in value["metadata"].items() if field in fields},
        **{part: {"replicas": value.get(part, {}).get("replicas", 0)} for part in ("spec", "status")},
    }


def _now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
