"""Parsing and matching a `shardSelector`."""

import pytest

from vnodeslice._api.hashing import SPACE
from vnodeslice._api.kinds import Ring
from vnodeslice._api.meta import ObjectMeta
from vnodeslice_server.machinery.errors import StatusError
from vnodeslice_server.machinery.shard_selector import ShardSelector, parse_shards
from vnodeslice_server.storage.entries import CacheEntry, CacheEvent, Selection, StoredKind
from vnodeslice_server.storage.watchers import Watcher, Watchers

UID, POINT = "3f2504e0-4f89-41d3-9a0c-0305e82c3301", 0x3FDE1CD4BE7E9771

HALF = "shardRange(object.metadata.uid, '0x0000000000000000', '0x8000000000000000')"


def shard_selector(*ranges, field="uid"):
    return " || ".join(f"shardRange(object.metadata.{field}, '0x{a:016x}', '0x{b:016x}')" for a, b in ranges)


@pytest.mark.parametrize(
    ("ranges", "expected"),
    [
        ([(POINT, POINT + 1)], True),
        ([(0, POINT), (POINT + 1, SPACE)], False),
        ([(0, SPACE), (1, 2)], True),
        ([(POINT, SPACE), (0, POINT)], True),
    ],
)
def test_ranges_are_half_open_and_may_overlap(ranges, expected):
    assert parse_shards(shard_selector(*ranges)).matches(ObjectMeta(uid=UID)) == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (" ", "expected shardRange"),
        (f"{HALF} ||", "expected shardRange"),
        (f"{HALF} && {HALF}", "expected shardRange"),
        (f"({HALF}", "parentheses"),
        (f"{HALF}) || ({HALF}", "parentheses"),
        (HALF.replace("uid", "name"), "unsupported field path"),
        (f"{HALF} || {HALF.replace('uid', 'namespace')}", "same field"),
        (HALF.replace("0x0000000000000000", "0x0"), "16 lowercase hex digits"),
        (HALF.replace("0x8", "0xA"), "16 lowercase hex digits"),
        (shard_selector((0, SPACE + 1)), "16 lowercase hex digits"),
        (shard_selector((5, 5)), "must be less"),
    ],
)
def test_a_malformed_selector_is_refused_with_its_cause(text, cause):
    with pytest.raises(StatusError, match=cause):
        parse_shards(text)


def test_an_event_is_matched_once_for_each_distinct_selector(monkeypatch):
    kind, matched, matches = StoredKind("rings", Ring), [], ShardSelector.matches
    monkeypatch.setattr(ShardSelector, "matches", lambda *args: matched.append(1) or matches(*args))
    texts = [
        HALF,
        f"({shard_selector((9, SPACE // 2), (0, 9))})".replace("'", '"'),
        shard_selector((SPACE // 2, SPACE)),
    ]
    watchers = Watchers()
    each = [Watcher(Selection(kind, shards=parse_shards(text)), 0) for text in texts * 10]
    for watcher in each:
        watchers.add(watcher)
    watchers.dispatch(
        CacheEvent(1, None, CacheEntry.of("rings/a/b", Ring(metadata=ObjectMeta(uid=UID)), 1), 0), ()
    )
    assert [bool(watcher.take_all()) for watcher in each] == [True, True, False] * 10
    assert len(matched) == 2
