"""Rewrites an etcd snapshot, so that restoring it neither reuses a fencing token nor revives a Member.

etcd's own `--bump-revision` is not enough. It adds to the snapshot's revision, so restoring one backup twice
issues the same tokens twice. It also keeps leases, so a process could renew its old registration and keep
working on slices that the snapshot assigns to another member.
"""

import hashlib
import mmap
from dataclasses import dataclass
from pathlib import Path

from aetcd import rpc
from google.protobuf.message import DecodeError

from vnodeslice_tools.errors import ToolError
from vnodeslice_tools.restore import bolt

_DIGEST_BYTES = 32
_REVISION_BYTES = 17  # the key of a tombstone is one byte longer
# When etcd starts, it raises its revision to that of its last compaction.
_COMPACTED = (b"scheduledCompactRev", b"finishedCompactRev")


@dataclass(frozen=True)
class Prepared:
    data: bytes
    old_revision: int
    revision: int
    kept_keys: int
    dropped_keys: int


def prepare(path: Path, *, now_microseconds: int, above: int | None) -> Prepared:
    """Use the time as the new revision. It exceeds every earlier one, since a write takes over 1 µs."""
    buckets, old_revision, dropped = _read(path)
    revision = max(now_microseconds, (above or 0) + 1)
    if revision <= old_revision:
        raise ToolError(
            f"the snapshot is at revision {old_revision}, which is ahead of this machine's clock. Set the "
            "clock, or set --above to a revision that etcd has certainly never reached"
        )
    buckets[b"meta"] |= dict.fromkeys(_COMPACTED, revision.to_bytes(8, "big") + b"_" + bytes(8))
    data = bytes(bolt.encode(buckets))
    return Prepared(
        data + hashlib.sha256(data).digest(), old_revision, revision, len(buckets[b"key"]), dropped
    )


def _read(path: Path) -> tuple[dict[bytes, dict[bytes, bytes]], int, int]:
    """Return the buckets to keep, the snapshot's revision, and the number of keys attached to leases."""
    with path.open("rb") as file:
        if path.stat().st_size % 512 != _DIGEST_BYTES:
            raise ToolError(f"{path} is truncated, or was not made by `etcdctl snapshot save`")
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            if hashlib.sha256(memoryview(data)[:-_DIGEST_BYTES]).digest() != data[-_DIGEST_BYTES:]:
                raise ToolError(f"{path} is corrupt: its checksum does not match")
            try:
                return _buckets(bolt.BoltReader(data))
            except (bolt.FormatError, DecodeError) as error:
                raise ToolError(f"{path} is not an etcd snapshot: {error}") from None


def _buckets(reader: bolt.BoltReader) -> tuple[dict[bytes, dict[bytes, bytes]], int, int]:
    buckets: dict[bytes, dict[bytes, bytes]] = {}
    latest: dict[bytes, tuple[bytes, bytes] | None] = {}  # None for a key that is attached to a lease
    revision = b""
    for name, pairs in reader.buckets():
        buckets[name] = {} if name in {b"key", b"lease", b"alarm"} else dict(pairs)
        if name == b"key":
            for revision, value in pairs:
                stored = rpc.KeyValue.FromString(value)
                if len(revision) > _REVISION_BYTES:
                    latest.pop(stored.key, None)
                else:
                    latest[stored.key] = None if stored.lease else (revision, value)
    if not {b"key", b"meta"} <= buckets.keys():
        raise bolt.FormatError("it lacks etcd's buckets")
    buckets[b"key"] = dict(filter(None, latest.values()))
    newest = max(revision, *(buckets[b"meta"].get(key, b"") for key in _COMPACTED))
    return buckets, int.from_bytes(newest[:8], "big"), len(latest) - len(buckets[b"key"])
