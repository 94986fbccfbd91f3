"""Encodes objects, lists and watch events in the negotiated format."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from typing import Any, Generic

import msgspec
from msgspec import Raw
from msgspec.json import encode
from starlette.responses import Response

from vnodeslice._api.kinds import MEMBER_CHANGED_ANNOTATION
from vnodeslice._api.meta import ObjectMeta
from vnodeslice_server.endpoints import tables
from vnodeslice_server.endpoints.negotiation import JSON, Format
from vnodeslice_server.endpoints.responses import respond
from vnodeslice_server.machinery import yaml_dialect
from vnodeslice_server.machinery.errors import StatusError
from vnodeslice_server.registry.strategy import Strategy
from vnodeslice_server.storage.cache import CacheView
from vnodeslice_server.storage.entries import MAX_ENCODINGS, CacheEntry, CacheEvent
from vnodeslice_server.storage.records import ObjectT

INITIAL_EVENTS_END = "k8s.io/initial-events-end"
_MAX_JOINED_BYTES = 256 << 10


class Renderer(Generic[ObjectT]):
    """Encodes one response. It has state: only the first table of a watch has the column definitions."""

    def __init__(self, strategy: Strategy[ObjectT], cache: CacheView, chosen: Format) -> None:
        self.format = chosen
        self._strategy = strategy
        self._cache = cache
        self._meta_api_version = f"meta.k8s.io/{chosen.meta_version}"
        self._columns_pending = chosen.form == "table"

    def response(self, entry: CacheEntry[ObjectT], code: int = 200, warnings: Iterable[str] = ()) -> Response:
        return respond(self._single(entry), self.format.media_type, code, warnings)

    async def listing(
        self, metadata: dict[str, Any], batches: AsyncIterator[list[CacheEntry[ObjectT]]]
    ) -> AsyncIterator[bytes]:
        """Encode a list in small parts, so that the whole encoded list is never held in memory."""
        head, field = self._list_head(metadata), "rows" if self.format.form == "table" else "items"
        if self.format.media_type == JSON:
            yield encode(head)[:-1] + f',"{field}":['.encode()
            separator = b""
            async for batch in batches:
                stored = self._as_stored(batch)
                for part in [b",".join(stored)] if stored else map(self._item, batch):
                    yield separator + part
                    separator = b","
            yield b"]}\n"
            return
        yield yaml_dialect.dump(head) + f"{field}:".encode()
        separator = b"\n"
        async for batch in batches:
            for entry in batch:
                yield separator + yaml_dialect.dump([msgspec.json.decode(self._item(entry))])
                separator = b""
                await asyncio.sleep(0)  # Encoding one item as YAML costs as much as a whole chunk of JSON.
        yield b" []\n" if separator else b""

    def added(self, batch: list[CacheEntry[ObjectT]]) -> Iterable[bytes]:
        if stored := self._as_stored(batch):
            return [_line("ADDED", b'}\n{"type":"ADDED","object":'.join(stored))]
        return (_line("ADDED", self._single(entry)) for entry in batch)

    def event(self, change: str, event: CacheEvent[ObjectT]) -> bytes:
        if self._columns_pending:
            return _line(change, self._single(event.shown(change)))
        cache_key = (change, self.format)
        if (line := event.encodings.get(cache_key)) is None:
            line = _line(change, self._single(event.shown(change)))
            if len(event.encodings) < MAX_ENCODINGS:
                event.encodings[cache_key] = line
        return line

    def bookmark(
        self, revision: int, *, ends_initial_events: bool = False, member_changed: bool = False
    ) -> bytes:
        flags = {INITIAL_EVENTS_END: ends_initial_events, MEMBER_CHANGED_ANNOTATION: member_changed}
        annotations = {name: "true" for name, is_set in flags.items() if is_set}
        metadata = ObjectMeta(resource_version=str(revision), annotations=annotations)
        info = self._strategy.info
        empty = encode({"apiVersion": info.api_version, "kind": info.kind, "metadata": metadata})
        if self.format.form == "table":
            blank = [0 if c["type"] == "integer" else "" for c in tables.column_definitions(self._strategy)]
            include = (
                "Metadata" if ends_initial_events and self.format.include == "None" else self.format.include
            )
            return _line("BOOKMARK", self._table(metadata, self._row(blank, metadata, empty, include)))
        return _line("BOOKMARK", self._partial(metadata) if self.format.form == "metadata" else empty)

    def _as_stored(self, batch: list[CacheEntry[ObjectT]]) -> list[bytes]:
        """The objects' stored bytes if they need no conversion and are small enough to join, or else []."""
        stored = [entry.encoded for entry in batch] if self.format.form == "object" else []
        return stored if sum(map(len, stored)) <= _MAX_JOINED_BYTES else []

    def _single(self, entry: CacheEntry[ObjectT]) -> bytes:
        item = self._item(entry)
        return self._table(entry.obj.metadata, item) if self.format.form == "table" else item

    def _item(self, entry: CacheEntry[ObjectT]) -> bytes:
        if self.format.form == "object":
            return entry.encoded
        if self.format.form == "metadata":
            return self._partial(entry.obj.metadata)
        cells = tables.cells(self._strategy, entry.obj, self._cache)
        return self._row(cells, entry.obj.metadata, entry.encoded, self.format.include)

    def _partial(self, metadata: ObjectMeta) -> bytes:
        return encode(
            {"kind": "PartialObjectMetadata", "apiVersion": self._meta_api_version, "metadata": metadata}
        )

    def _row(self, cells: list[Any], metadata: ObjectMeta, obj: bytes, include: str) -> bytes:
        included = b"null" if include == "None" else obj if include == "Object" else self._partial(metadata)
        return encode({"cells": cells, "object": Raw(included)})

    def _table(self, metadata: ObjectMeta, row: bytes) -> bytes:
        return encode({**self._list_head({"resourceVersion": metadata.resource_version}), "rows": [Raw(row)]})

    def _list_head(self, metadata: dict[str, Any]) -> dict[str, Any]:
        info = self._strategy.info
        if self.format.form == "object":
            return {"kind": f"{info.kind}List", "apiVersion": info.api_version, "metadata": metadata}
        head = {"apiVersion": self._meta_api_version, "metadata": metadata}
        if self.format.form == "metadata":
            return {"kind": "PartialObjectMetadataList", **head}
        columns = tables.column_definitions(self._strategy) if self._columns_pending else None
        self._columns_pending = False
        return {"kind": "Table", **head, "columnDefinitions": columns}


def error_event(error: StatusError) -> bytes:
    return _line("ERROR", encode(error.status()))


def _line(change: str, obj: bytes) -> bytes:
    return b'{"type":"%s","object":%s}\n' % (change.encode(), obj)
