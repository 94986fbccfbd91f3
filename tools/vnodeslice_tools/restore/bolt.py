"""Reads and writes bbolt, etcd's database format. Only flat buckets are supported, as etcd uses no others."""

import struct
from collections.abc import Iterator, Mapping
from mmap import mmap

from vnodeslice._api.hashing import fnv1a

_MAGIC, _VERSION = 0xED0CDAED, 2
_BRANCH, _LEAF, _META, _FREELIST = 0x01, 0x02, 0x04, 0x10
_IS_BUCKET = 0x01
_MAX_DEPTH = 32
_PAGE_BYTES = 4096

_HEADER = struct.Struct("<QHHI")  # page id, page type, element count, overflow page count
# magic, version, page size, flags, root bucket (page, sequence), freelist page, pages, transaction
_META_FIELDS = struct.Struct("<IIIIQQQQQ")
_BUCKET = struct.Struct("<QQ")  # root page (0 if the bucket is inline), sequence
_LEAF_ELEMENT = struct.Struct("<IIII")  # flags, distance to the key, key size, value size
_BRANCH_ELEMENT = struct.Struct("<IIQ")  # distance to the key, key size, child page

Pairs = Iterator[tuple[bytes, bytes]]


class FormatError(Exception):
    """The bytes are not a bbolt file of the kind that etcd writes."""


class BoltReader:
    """Reads a snapshot. In a snapshot, the first of the two meta pages is always the current one."""

    def __init__(self, data: bytes | mmap) -> None:
        self._data = data
        magic, version, self._page_bytes, _, self._root, *_ = _unpack(_META_FIELDS, data, _HEADER.size)
        if (magic, version) != (_MAGIC, _VERSION):
            raise FormatError("it is not a little-endian bbolt file of version 2")

    def buckets(self) -> Iterator[tuple[bytes, Pairs]]:
        for name, value in self._pairs(self._data, self._root * self._page_bytes, _IS_BUCKET):
            root, _ = _unpack(_BUCKET, value, 0)
            data, start = (self._data, root * self._page_bytes) if root else (value, _BUCKET.size)
            yield name, self._pairs(data, start, 0)

    def _pairs(self, data: bytes | mmap, start: int, flags: int, depth: int = 0) -> Pairs:
        _, kind, count, _ = _unpack(_HEADER, data, start)
        if kind not in {_BRANCH, _LEAF} or depth > _MAX_DEPTH:
            raise FormatError("its pages do not form a tree")
        for index in range(count):
            at = start + _HEADER.size + index * _LEAF_ELEMENT.size
            if kind == _BRANCH:
                *_, child = _unpack(_BRANCH_ELEMENT, data, at)
                yield from self._pairs(self._data, child * self._page_bytes, flags, depth + 1)
                continue
            found, distance, key_size, value_size = _unpack(_LEAF_ELEMENT, data, at)
            if found != flags:
                raise FormatError("its buckets are not flat")
            value_at = at + distance + key_size
            yield data[at + distance : value_at], data[value_at : value_at + value_size]


def encode(buckets: Mapping[bytes, Mapping[bytes, bytes]]) -> bytearray:
    file = bytearray(2 * _PAGE_BYTES)
    freelist = _append_page(file, _FREELIST, 0, b"")
    roots = {name: _BUCKET.pack(_append_tree(file, pairs, 0), 0) for name, pairs in buckets.items()}
    root = _append_tree(file, roots, _IS_BUCKET)
    for page in (0, 1):
        meta = _META_FIELDS.pack(
            _MAGIC, _VERSION, _PAGE_BYTES, 0, root, 0, freelist, len(file) // _PAGE_BYTES, page
        )
        content = _HEADER.pack(page, _META, 0, 0) + meta + fnv1a(meta).to_bytes(8, "little")
        file[page * _PAGE_BYTES : page * _PAGE_BYTES + len(content)] = content
    return file


def _append_tree(file: bytearray, pairs: Mapping[bytes, bytes], flags: int) -> int:
    """Write the leaves, then each level of branches. Return the id of the root page."""
    kind, level = _LEAF, sorted(pairs.items())
    while True:
        nodes = [(node, _append_node(file, kind, node, flags)) for node in _split(level)]
        if len(nodes) == 1:
            return nodes[0][1]
        kind, level = _BRANCH, [(node[0][0], page.to_bytes(8, "little")) for node, page in nodes]


def _split(pairs: list[tuple[bytes, bytes]]) -> list[list[tuple[bytes, bytes]]]:
    """Split pairs into nodes of about one page. bbolt needs at least two elements in every branch."""
    nodes: list[list[tuple[bytes, bytes]]] = [[]]
    used = _HEADER.size
    for index, (key, value) in enumerate(pairs):
        size = _LEAF_ELEMENT.size + len(key) + len(value)
        if used + size > _PAGE_BYTES and len(nodes[-1]) >= 2 and len(pairs) - index >= 2:
            nodes.append([])
            used = _HEADER.size
        nodes[-1].append((key, value))
        used += size
    return nodes


def _append_node(file: bytearray, kind: int, pairs: list[tuple[bytes, bytes]], flags: int) -> int:
    elements, content = bytearray(), bytearray()
    for index, (key, value) in enumerate(pairs):
        distance = (len(pairs) - index) * _LEAF_ELEMENT.size + len(content)
        if kind == _LEAF:
            elements += _LEAF_ELEMENT.pack(flags, distance, len(key), len(value))
            content += key + value
        else:
            elements += _BRANCH_ELEMENT.pack(distance, len(key), int.from_bytes(value, "little"))
            content += key
    return _append_page(file, kind, len(pairs), bytes(elements + content))


def _append_page(file: bytearray, kind: int, count: int, body: bytes) -> int:
    page, further = len(file) // _PAGE_BYTES, (_HEADER.size + len(body) - 1) // _PAGE_BYTES
    file += (_HEADER.pack(page, kind, count, further) + body).ljust((further + 1) * _PAGE_BYTES, b"\0")
    return page


def _unpack(layout: struct.Struct, data: bytes | mmap, at: int) -> tuple[int, ...]:
    try:
        return layout.unpack_from(data, at)
    except (struct.error, OverflowError):
        raise FormatError("a page is beyond the end of the file") from None
