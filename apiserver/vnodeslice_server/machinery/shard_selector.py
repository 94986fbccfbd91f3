"""Parses `shardSelector`: hash ranges of a uid or namespace, in the subset of CEL that Kubernetes accepts."""

import re
from bisect import bisect_right
from dataclasses import dataclass, field
from functools import lru_cache

from vnodeslice._api.hashing import fnv1a, format_bound, parse_bound
from vnodeslice._api.meta import ObjectMeta
from vnodeslice_server.machinery.errors import StatusError, bad_request, quoted

_UID = "object.metadata.uid"
_NAMESPACE = "object.metadata.namespace"
_TERM = re.compile(
    r"(?P<opening>[\s(]*+)shardRange\s*+\(\s*+(?P<path>[\w.]++)\s*+,"
    r"\s*+(?P<start>'[^']*+'|\"[^\"]*+\")\s*+,\s*+(?P<end>'[^']*+'|\"[^\"]*+\")\s*+\)(?P<closing>[\s)]*+)",
    re.ASCII,
)
_BOUND = re.compile("0x(?:[0-9a-f]{16}|10{16})")


@dataclass(frozen=True, slots=True)
class ShardSelector:
    """Selectors that match the same objects are equal, however their ranges were cut and ordered."""

    path: str
    bounds: tuple[int, ...]
    """The start and end of each range, in ascending order."""
    text: str = field(compare=False)
    """The ranges as the client gave them. A list response repeats this text."""

    def matches(self, metadata: ObjectMeta) -> bool:
        point = _hash(metadata.uid if self.path == _UID else metadata.namespace)
        return bisect_right(self.bounds, point) % 2 == 1


def parse_shards(text: str) -> ShardSelector | None:
    if not text:
        return None
    ranges, paths, depth = [], set(), 0
    for written in text.split("||"):
        term = _TERM.fullmatch(written)
        if term is None:
            raise _invalid(
                f"expected shardRange({_UID}, '0x<start>', '0x<end>'), or several joined by ||, "
                f"not {quoted(written)}"
            )
        if term["path"] not in (_UID, _NAMESPACE):
            raise _invalid(f"unsupported field path {quoted(term['path'])} (supported: {_UID}, {_NAMESPACE})")
        depth += term["opening"].count("(") - term["closing"].count(")")
        if depth < 0:
            break
        paths.add(term["path"])
        ranges.append(_range(term["start"][1:-1], term["end"][1:-1]))
    if depth:
        raise _invalid("its parentheses do not match")
    if len(paths) > 1:
        raise _invalid("all ranges must use the same field")
    (path,) = paths
    terms = (f"shardRange({path}, '{format_bound(start)}', '{format_bound(end)}')" for start, end in ranges)
    return ShardSelector(path, _merged(ranges), " || ".join(terms))


def _range(start: str, end: str) -> tuple[int, int]:
    for bound in (start, end):
        if not _BOUND.fullmatch(bound):
            raise _invalid(
                f"a bound is 0x and 16 lowercase hex digits, or 0x10000000000000000, unlike {quoted(bound)}"
            )
    if parse_bound(start) >= parse_bound(end):
        raise _invalid(f"the start {start} must be less than the end {end}")
    return parse_bound(start), parse_bound(end)


def _merged(ranges: list[tuple[int, int]]) -> tuple[int, ...]:
    bounds: list[int] = []
    for start, end in sorted(ranges):
        if bounds and start <= bounds[-1]:
            bounds[-1] = max(bounds[-1], end)
        else:
            bounds += start, end
    return tuple(bounds)


@lru_cache(maxsize=256)
def _hash(value: str) -> int:
    """The result is cached, so that an event is hashed once however many selectors test it."""
    return fnv1a(value.encode())


def _invalid(why: str) -> StatusError:
    return bad_request(f"invalid shard selector: {why}")
