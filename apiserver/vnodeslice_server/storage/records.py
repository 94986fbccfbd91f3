"""What passes to and from etcd. Keys are relative to the server's prefix."""

from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import msgspec

from vnodeslice._api.meta import Object

ObjectT = TypeVar("ObjectT", bound=Object)


class Record(NamedTuple):
    """One key at one revision. A deletion has no value."""

    key: str
    value: bytes | None
    revision: int
    create_revision: int = 0
    lease: int = 0


class Page(NamedTuple):
    records: list[Record]
    revision: int
    remaining: int


class Unchanged(NamedTuple):
    """Holds if the key was last written at this revision. Revision 0 asks for the key to be absent."""

    key: str
    revision: int


class Gone(NamedTuple):
    """Holds unless the key that was created at this revision still exists."""

    key: str
    create_revision: int


Guard = Unchanged | Gone


@dataclass(frozen=True, slots=True)
class Write:
    """One transaction. It changes one key, so that no watcher can be cut off within a revision."""

    key: str
    value: Object | bytes | None
    """None deletes the key."""
    replaces: int
    """The revision that the key must still have, or 0 to create it. A replaced key keeps its lease."""
    guards: tuple[Guard, ...] = ()
    lease: int = 0
    """The lease that a new key hangs on."""

    @property
    def conditions(self) -> tuple[Guard, ...]:
        return (Unchanged(self.key, self.replaces), *self.guards)

    def encoded(self) -> bytes | None:
        if isinstance(self.value, Object):
            return msgspec.json.encode(with_version(self.value, ""))
        return self.value


def with_version(obj: ObjectT, version: str) -> ObjectT:
    """The stored form has no resourceVersion: that is etcd's mod revision."""
    replace = msgspec.structs.replace
    return replace(obj, metadata=replace(obj.metadata, resource_version=version))


def prefix_end(prefix: str) -> str:
    """The first key after all that start with `prefix`, which ends in a slash."""
    return prefix[:-1] + "0"
