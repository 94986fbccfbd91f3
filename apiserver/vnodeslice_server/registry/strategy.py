"""What a kind adds to the generic life cycle. A new kind needs its type and a subclass of Strategy."""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, ClassVar, Generic, NamedTuple

import msgspec
from msgspec.structs import replace

from vnodeslice._api.kinds import GROUP, RING_LABEL, VERSION
from vnodeslice._api.meta import Object
from vnodeslice_server.machinery.errors import FieldError, ResourceOrKind
from vnodeslice_server.machinery.names import dns_subdomain_problems
from vnodeslice_server.machinery.resources import ResourceInfo
from vnodeslice_server.storage.cache import CacheView
from vnodeslice_server.storage.entries import StoredKind
from vnodeslice_server.storage.records import Guard, ObjectT
from vnodeslice_server.storage.store import Store

HANDOVER_FINALIZER = f"{GROUP}/handover"
"""Shows why a deleted object is still there. Only the server adds and removes it."""

ALL_VERBS = ("create", "delete", "deletecollection", "get", "list", "patch", "update", "watch")


class Column(NamedTuple):
    name: str
    description: str
    type: str = "string"
    wide: bool = False


@dataclass(frozen=True)
class Caller:
    """Who writes, and how."""

    user: str
    manager: str = ""
    dry_run: bool = False


class Admitted(NamedTuple, Generic[ObjectT]):
    """A new object as it is to be stored, on which conditions, and on which lease."""

    obj: ObjectT
    guards: tuple[Guard, ...] = ()
    lease: int = 0


class Strategy(Generic[ObjectT]):
    info: ResourceInfo
    stored: StoredKind[ObjectT]
    columns: ClassVar[tuple[Column, ...]] = ()
    """The table's columns, besides Name and Age."""
    immutable: ClassVar[tuple[str, ...]] = ()
    """Attributes of the spec that no update may change."""
    max_name_prefix: ClassVar[int] = 58
    """Where a generateName is cut, so that five more characters still make a valid name."""
    hands_over: ClassVar[bool] = False
    """Whether a deleted object stays, under HANDOVER_FINALIZER, until the balancer removes it."""
    finalizers_refused: ClassVar[str] = ""
    """Why users may not set finalizers, if they may not."""

    @property
    def resource(self) -> ResourceOrKind:
        return ResourceOrKind(self.info.group, self.info.plural)

    @property
    def kind(self) -> ResourceOrKind:
        return ResourceOrKind(self.info.group, self.info.kind)

    def name_problems(self, name: str) -> list[str]:
        return dns_subdomain_problems(name)

    def validate(self, obj: ObjectT) -> list[FieldError]:
        """What the type's annotations cannot say."""
        return []

    async def admit(self, obj: ObjectT, caller: Caller, store: Store) -> Admitted[ObjectT]:
        """Complete a valid new object. It is called again if one of the guards that it gave fails."""
        return Admitted(obj)

    def prepare_update(self, new: ObjectT, old: ObjectT) -> ObjectT:
        """Put back what belongs to the server, besides the status."""
        return new

    def on_delete(self, obj: ObjectT) -> ObjectT:
        """What else changes when a deletion has to wait."""
        return obj

    def cells(self, obj: ObjectT, cache: CacheView) -> list[Any]:
        """One value for each of `columns`."""
        return []


def describe(
    stored: StoredKind[Any], verbs: tuple[str, ...] = ALL_VERBS, short_names: tuple[str, ...] = ()
) -> ResourceInfo:
    kind = stored.type.__name__
    return ResourceInfo(
        group=GROUP,
        version=VERSION,
        kind=kind,
        plural=stored.plural,
        singular=kind.lower(),
        type=stored.type,
        verbs=verbs,
        short_names=short_names,
        selectable_fields=tuple(stored.fields),
    )


def with_metadata(obj: ObjectT, **changes: Any) -> ObjectT:
    return replace(obj, metadata=replace(obj.metadata, **changes))


def with_ring_label(obj: ObjectT, ring: str) -> ObjectT:
    return with_metadata(obj, labels={**obj.metadata.labels, RING_LABEL: ring})


def marked_deleted(strategy: Strategy[ObjectT], obj: ObjectT, now: str) -> ObjectT:
    """The object once its deletion has been asked for and has to wait."""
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
    """The wall clock, for people to read. It decides nothing."""
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
