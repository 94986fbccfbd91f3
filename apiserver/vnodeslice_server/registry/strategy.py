"""The hooks by which a kind extends the life cycle. A new kind needs a type and a Strategy subclass."""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, ClassVar, Generic, NamedTuple

import msgspec

from vnodeslice._api.kinds import GROUP, RING_LABEL, VERSION
from vnodeslice._api.meta import Object
from vnodeslice._api.names import dns_subdomain_problems
from vnodeslice_server.machinery.errors import FieldError, ResourceOrKind
from vnodeslice_server.machinery.resources import ResourceInfo
from vnodeslice_server.storage.cache import CacheView
from vnodeslice_server.storage.entries import StoredKind
from vnodeslice_server.storage.records import Guard, ObjectT, with_metadata
from vnodeslice_server.storage.store import Store

HANDOVER_FINALIZER = f"{GROUP}/handover"
"""This finalizer shows why a deleted object still exists. Only the server adds and removes it."""

ALL_VERBS = ("create", "delete", "deletecollection", "get", "list", "patch", "update", "watch")


class Column(NamedTuple):
    name: str
    description: str
    type: str = "string"
    wide: bool = False


@dataclass(frozen=True)
class Caller:
    """The user behind a write request, with the request's fieldManager and dryRun."""

    user: str
    manager: str = ""
    dry_run: bool = False


class Admitted(NamedTuple, Generic[ObjectT]):
    """A new object that is ready to be stored, with the guards of its write and its etcd lease."""

    obj: ObjectT
    guards: tuple[Guard, ...] = ()
    lease: int = 0


class Strategy(Generic[ObjectT]):
    info: ResourceInfo
    stored: StoredKind[ObjectT]
    columns: ClassVar[tuple[Column, ...]] = ()
    """The table's columns, besides Name and Age."""
    immutable: ClassVar[tuple[str, ...]] = ()
    """The attributes of the spec that no update may change."""
    max_name_prefix: ClassVar[int] = 58
    """A generateName is truncated to this length, to leave room for its five-character suffix."""
    hands_over: ClassVar[bool] = False
    """Whether a deleted object stays, under HANDOVER_FINALIZER, until the balancer removes it."""
    finalizers_refused: ClassVar[str] = ""
    """If this is set, users may not add finalizers, and the error gives this text as the reason."""

    @property
    def resource(self) -> ResourceOrKind:
        return ResourceOrKind(self.info.group, self.info.plural)

    @property
    def kind(self) -> ResourceOrKind:
        return ResourceOrKind(self.info.group, self.info.kind)

    def name_problems(self, name: str) -> list[str]:
        return dns_subdomain_problems(name)

    def validate(self, obj: ObjectT) -> list[FieldError]:
        """Check the rules that the type's annotations cannot express."""
        return []

    async def admit(self, obj: ObjectT, caller: Caller, store: Store) -> Admitted[ObjectT]:
        """Prepare a valid new object for storage. This is called again if a returned guard fails."""
        return Admitted(obj)

    def prepare_update(self, new: ObjectT, old: ObjectT) -> ObjectT:
        """Restore the server-owned fields other than the status."""
        return new

    def on_delete(self, obj: ObjectT) -> ObjectT:
        """Make any further changes to an object that has just been given its deletionTimestamp."""
        return obj

    def cells(self, obj: ObjectT, cache: CacheView) -> list[Any]:
        """Return one value for each of `columns`."""
        return []


def describe(
    stored: StoredKind[Any], verbs: tuple[str, ...] = ALL_VERBS, short_names: tuple[str, ...] = ()
) -> ResourceInfo:
    return ResourceInfo(GROUP, VERSION, stored.plural, stored.type, verbs, short_names, tuple(stored.fields))


def with_ring_label(obj: ObjectT, ring: str) -> ObjectT:
    return with_metadata(obj, labels={**obj.metadata.labels, RING_LABEL: ring})


def marked_deleted(strategy: Strategy[ObjectT], obj: ObjectT, now: str) -> ObjectT:
    """Return the object marked for deletion, with a deletionTimestamp."""
    meta = obj.metadata
    if meta.deletion_timestamp:
        return obj
    marked = with_metadata(
        obj,
        deletion_timestamp=now,
        deletion_grace_period_seconds=0,
        generation=meta.generation + 1,
        finalizers=[*meta.finalizers, HANDOVER_FINALIZER] if strategy.hands_over else meta.finalizers,
    )
    return strategy.on_delete(marked)


def as_document(obj: Object) -> dict[str, Any]:
    document: dict[str, Any] = msgspec.to_builtins(obj)
    return document


def timestamp() -> str:
    """Return the wall-clock time in RFC 3339. It is only displayed, and no decision depends on it."""
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
