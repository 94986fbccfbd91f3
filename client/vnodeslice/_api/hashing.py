"""Keys, their 64-bit hashes, and the ranges that slices cut the hash space into."""

import hashlib
from typing import Literal

ShardBy = Literal["Name", "Namespace", "UID"]

SPACE = 1 << 64

_FNV_OFFSET = 0xCBF29CE484222325
_FNV_PRIME = 0x100000001B3


def shard_key(shard_by: ShardBy, namespace: str, name: str, uid: str) -> str:
    if shard_by == "Name":
        return f"{namespace}/{name}"
    return namespace if shard_by == "Namespace" else uid


def hash_key(shard_by: ShardBy, key: str) -> int:
    """UIDs are hashed with FNV-1a, like Kubernetes' shardSelector. Names use SHA-256, as FNV-1a clusters
    them.
    """
    if shard_by == "UID":
        return fnv1a(key.encode())
    return int.from_bytes(hashlib.sha256(key.encode()).digest()[:8])


def fnv1a(data: bytes) -> int:
    value = _FNV_OFFSET
    for byte in data:
        value = (value ^ byte) * _FNV_PRIME & (SPACE - 1)
    return value


def slice_range(index: int, slices: int) -> tuple[int, int]:
    """Return the start and the exclusive end of slice `index`, in a ring of so many slices."""
    return -(-index * SPACE // slices), -(-(index + 1) * SPACE // slices)


def format_bound(bound: int) -> str:
    return f"0x{bound:016x}"


def parse_bound(text: str) -> int:
    return int(text, 16)
