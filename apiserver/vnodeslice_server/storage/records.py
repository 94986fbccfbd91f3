"""The values that are sent to etcd and received from it. Keys are relative to the server's prefix."""

from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import msgspec
from msgspec.structs import replace

from vnodeslice._api.meta import Object

ObjectT = TypeVar("ObjectT", bound=Object)


class Record(NamedTuple):
    """One key at one revision. A deletion has no value."""

    key: str
    value: bytes | None
    revision: int
    create_revision: int = 0
    lease: int = 0


class RangeResult(NamedTuple):
    records: list[Record]
    revision: int
    remaining: int


class EtcdLease(NamedTuple):
    id: int
    seconds: int


class EtcdStatus(NamedTuple):
    """One etcd member's response to a status request. `errors` includes its alarms."""

    id: int
    term: int
    version: str
    size_bytes: int
    in_use_bytes: int
    errors: list[str]


class Unchanged(NamedTuple):
    """A guard that the key was last written at this revision. Revision 0 requires the key to be absent."""

    key: str
    revision: int


class Deleted(NamedTuple):
    """A guard that the key that was created at this revision no longer exists."""

    key: str
    create_revision: int


class NoneCreated(NamedTuple):
    """A guard that no existing key with the prefix `key` was created after this revision."""

    key: str
    after: int


Guard = Unchanged | Deleted | NoneCreated


@dataclass(frozen=True, slots=True)
class GuardedWrite:
    """One transaction. It changes only one key, so no watch can break between two events of a revision."""

    key: str
    value: Object | bytes | None
    """A value of None deletes the key."""
    replaces: int
    """The revision that the key must still have, or 0 to create it. A replaced key keeps its lease."""
    guards: tuple[Guard, ...] = ()
    lease: int = 0
    """The lease to attach a new key to."""

    @property
    def conditions(self) -> tuple[Guard, ...]:
        return (Unchanged(self.key, self.replaces), *self.guards)

    def encoded(self) -> bytes | None:
        if isinstance(self.value, Object):
            # The resourceVersion is etcd's mod revision, so it is left out of the stored value.
            return msgspec.json.encode(with_metadata(self.value, resource_version=""))
        return self.value


def with_metadata(obj: ObjectT, **changes: Any) -> ObjectT:
    return replace(obj, metadata=replace(obj.metadata, **changes))


def prefix_end(prefix: str) -> str:
    """Return the first key after all the keys that start with `prefix`, which must end in a slash."""
    return prefix[:-1] + "0"
