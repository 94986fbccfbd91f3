"""Estimates the memory of a cached object. benchmarks/memory_costs.py compares that with a real replica's."""

from typing import Protocol

import msgspec

from vnodeslice._api.meta import Object, ObjectMeta
from vnodeslice_server.machinery.limits import measure

_BYTES_PER_STRUCT = 100
_BYTES_PER_ITEM = 200
"""One item of a map or list, with its key and value, apart from their text."""


class Encoded(Protocol):
    @property
    def obj(self) -> Object: ...

    @property
    def encoded(self) -> bytes: ...


def footprint(entry: Encoded) -> int:
    meta = entry.obj.metadata
    items = len(meta.labels) + len(meta.annotations) + len(meta.finalizers) + _managed_values(meta)
    return (
        _text_bytes(entry.encoded) + _BYTES_PER_STRUCT * entry.encoded.count(b"{") + _BYTES_PER_ITEM * items
    )


def managed_fields_footprint(meta: ObjectMeta) -> int:
    return _text_bytes(msgspec.json.encode(meta.managed_fields)) + _BYTES_PER_ITEM * _managed_values(meta)


def _text_bytes(encoded: bytes) -> int:
    """Text is kept both encoded and decoded. One wide character makes Python use four bytes for each."""
    return len(encoded) * (2 if encoded.isascii() else 5)


def _managed_values(meta: ObjectMeta) -> int:
    return measure([each.fields_v1 for each in meta.managed_fields])[0] if meta.managed_fields else 0
