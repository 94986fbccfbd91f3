"""Decodes lists and watch events into cache entries. Only a few metadata fields of an object are decoded."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec

from vnodeslice._api.hashing import hash_key, shard_key
from vnodeslice._api.kinds import ShardBy
from vnodeslice._api.labels import LabelSelector
from vnodeslice._api.ranges import point_of_object
from vnodeslice._informer.cache import NOWHERE, Entry, Version

KeyFunction = Callable[[Mapping[str, Any]], str | None]
T = TypeVar("T")

_MAX_DEPTH = 500
_STRING_OR_BRACKET = re.compile(rb'"(?:[^"\\]++|\\.)*+"|[][{}]')

_ESCAPE = re.compile(rb"\\ud[89ab]..\\ud[c-f]..|(\\ud[89a-f]..)|\\.", re.IGNORECASE)


class _OwnerReference(msgspec.Struct, rename="camel", gc=False):
    api_version: str = ""
    kind: str = ""
    name: str = ""
    uid: str = ""
    controller: bool | None = None


class _Metadata(msgspec.Struct, rename="camel", gc=False):
    name: str = ""
    namespace: str = ""
    uid: str = ""
    resource_version: str = ""
    owner_references: list[_OwnerReference] | None = None


class _PartialObject(msgspec.Struct, gc=False):
    metadata: _Metadata


class Selection(msgspec.Struct, rename="camel", gc=False):
    """The metadata by which objects are selected."""

    labels: dict[str, str] | None = None
    finalizers: list[str] | None = None
    deletion_timestamp: str | None = None


class _SelectedObject(msgspec.Struct, gc=False):
    metadata: Selection


class WatchEvent(msgspec.Struct, gc=False):
    type: str
    object: msgspec.Raw


class _ListMetadata(msgspec.Struct, rename="camel", gc=False):
    resource_version: str = ""
    annotations: dict[str, str] | None = None
    next: str | None = msgspec.field(default=None, name="continue")


class Page(msgspec.Struct, gc=False):
    """A page of a list, or the object of a bookmark."""

    metadata: _ListMetadata
    items: list[msgspec.Raw] | None = None

    @property
    def version(self) -> Version:
        return parse_version(self.metadata.resource_version)

    @property
    def ends_initial_events(self) -> bool:
        return (self.metadata.annotations or {}).get("k8s.io/initial-events-end") == "true"


def _decoder(kind: type[T]) -> Callable[[bytes | msgspec.Raw], T]:
    decode = msgspec.json.Decoder(kind).decode

    def leniently(json: bytes | msgspec.Raw) -> T:
        try:
            return decode(json)
        except (RecursionError, msgspec.DecodeError):
            return decode(_replace_lone_surrogates(_truncate_nesting(bytes(json))))

    return leniently


def _replace_lone_surrogates(json: bytes) -> bytes:
    """A raw field can hold half a surrogate pair. Go's decoder reads that as U+FFFD too."""
    return _ESCAPE.sub(lambda escape: rb"\ufffd" if escape[1] else escape[0], json)


def _truncate_nesting(json: bytes) -> bytes:
    """Kubernetes allows deeper nesting than Python can parse, and one such object must not block an informer.

    The part that is too deep is replaced by a number that can be skipped but not decoded, so that no handler
    is given an incomplete object.
    """
    parts, start, depth = [], 0, 0
    for token in _STRING_OR_BRACKET.finditer(json):
        if token[0] in b"[{":
            depth += 1
            if depth == _MAX_DEPTH:
                parts += [json[start : token.start()], b"1e999"]
        elif token[0] in b"]}":
            if depth == _MAX_DEPTH:
                start = token.end()
            depth -= 1
    return b"".join([*parts, json[start:]])


decode_event = _decoder(WatchEvent)
decode_page = _decoder(Page)
_decode_partial_object = _decoder(_PartialObject)
_decode_selected_object = _decoder(_SelectedObject)
decode_object = _decoder(dict[str, Any])
_decode_fields = _decoder(dict[str, msgspec.Raw])


def decode_selection(json: bytes | msgspec.Raw) -> Selection:
    return _decode_selected_object(json).metadata


def parse_version(text: str) -> Version:
    decimal = text.isascii() and text.isdigit() and text[0] != "0" and len(text) < 100
    return int(text) if decimal else text


class _LazyObject(Mapping[str, Any]):
    """An object whose top-level fields are decoded only when they are read."""

    def __init__(self, json: msgspec.Raw) -> None:
        self._fields = _decode_fields(json)

    def __getitem__(self, name: str) -> Any:
        return msgspec.json.decode(self._fields[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)


@dataclass(frozen=True)
class Parent:
    """The kind of the controller owner, in whose slice an owned object is placed."""

    group: str
    kind: str
    namespaced: bool


@dataclass(frozen=True)
class FinalizerView:
    """Shows the objects that match a label selector or carry a finalizer. No server can select that way."""

    selector: LabelSelector
    finalizer: str

    def shows(self, json: msgspec.Raw) -> bool:
        selection = decode_selection(json)
        return self.selects(selection.labels) or self.finalizer in (selection.finalizers or ())

    def selects(self, labels: Mapping[str, str] | None) -> bool:
        return self.selector.matches(labels or {})


@dataclass(frozen=True)
class Placement:
    """Computes the hash of each of an informer's objects. Without `shard_by`, every hash is 0."""

    shard_by: ShardBy | None
    parent: Parent | None = None
    key: KeyFunction | None = None
    view: FinalizerView | None = None

    def entry(self, json: msgspec.Raw) -> Entry:
        metadata = _decode_partial_object(json).metadata
        shard_by, parent = self.shard_by, ""
        if shard_by is None:
            point = 0
        elif self.view is not None and not self.view.shows(json):
            point = NOWHERE
        elif self.key is not None:
            parent = self.key(_LazyObject(json)) or ""
            point = point_of_object(shard_by, parent) if parent else NOWHERE
        elif self.parent is not None:
            parent, point = _place_child(shard_by, self.parent, metadata)
        else:
            point = hash_key(shard_by, shard_key(shard_by, metadata.namespace, metadata.name, metadata.uid))
        key = f"{metadata.namespace}/{metadata.name}"
        return Entry(key, metadata.uid, parse_version(metadata.resource_version), point, parent, json)


def _place_child(shard_by: ShardBy, parent: Parent, metadata: _Metadata) -> tuple[str, int]:
    for owner in metadata.owner_references or ():
        if owner.controller and (owner.api_version.rpartition("/")[0], owner.kind) == (
            parent.group,
            parent.kind,
        ):
            namespace = metadata.namespace if parent.namespaced else ""
            point = hash_key(shard_by, shard_key(shard_by, namespace, owner.name, owner.uid))
            return f"{namespace}/{owner.name}", point
    return "", NOWHERE
