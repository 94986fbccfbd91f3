"""`shardSelector` on our own kinds."""

import itertools
import json

import pytest

from tests.support import API
from vnodeslice._api.hashing import SPACE, fnv1a
from vnodeslice._api.kinds import Ring
from vnodeslice._api.meta import ObjectMeta
from vnodeslice_server.machinery.errors import StatusError
from vnodeslice_server.machinery.shard_selector import ShardSelector, parse_shards
from vnodeslice_server.storage.entries import CacheEvent, Entry, Selection, StoredKind
from vnodeslice_server.storage.watchers import Watcher, Watchers

UID, POINT = "3f2504e0-4f89-41d3-9a0c-0305e82c3301", 0x3FDE1CD4BE7E9771
HALF = "shardRange(object.metadata.uid, '0x0000000000000000', '0x8000000000000000')"


def spelled(*ranges, field="uid"):
    return " || ".join(f"shardRange(object.metadata.{field}, '0x{a:016x}', '0x{b:016x}')" for a, b in ranges)


def only(*objects):
    points = [fnv1a(obj["metadata"]["uid"].encode()) for obj in objects]
    return spelled(*((point, point + 1) for point in points))


def names(items):
    return "".join(item["metadata"]["name"] for item in items)


@pytest.fixture
def members(api, namespace):
    """Their path, and the members a to f."""
    ring = {"metadata": {"name": "web"}, "spec": {"slices": 1, "leaseDurationSeconds": 600}}
    api.create(f"{API}/namespaces/{namespace}/rings", ring)
    path, spec = f"{API}/namespaces/{namespace}/members", {"ring": "web", "identity": "x", "weight": 0}
    return path, [api.create(path, {"metadata": {"name": name}, "spec": spec}) for name in "abcdef"]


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
    assert parse_shards(spelled(*ranges)).matches(ObjectMeta(uid=UID)) == expected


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
        (spelled((0, SPACE + 1)), "16 lowercase hex digits"),
        (spelled((5, 5)), "must be less"),
    ],
)
def test_a_malformed_selector_is_refused_with_its_cause(text, cause):
    with pytest.raises(StatusError, match=cause):
        parse_shards(text)


def test_an_event_is_matched_once_for_each_distinct_selector(monkeypatch):
    kind, matched, matches = StoredKind("rings", Ring), [], ShardSelector.matches
    monkeypatch.setattr(ShardSelector, "matches", lambda *args: matched.append(1) or matches(*args))
    texts = [HALF, f"({spelled((9, SPACE // 2), (0, 9))})".replace("'", '"'), spelled((SPACE // 2, SPACE))]
    watchers = Watchers()
    each = [Watcher(Selection(kind, shards=parse_shards(text)), 0) for text in texts * 10]
    for watcher in each:
        watchers.add(watcher)
    watchers.dispatch(
        CacheEvent(1, None, Entry.of("rings/a/b", Ring(metadata=ObjectMeta(uid=UID)), 1), 0), ()
    )
    assert [bool(watcher.take_all()) for watcher in each] == [True, True, False] * 10
    assert len(matched) == 2


def test_lists_and_their_pages_are_filtered_and_say_so(api, namespace, members):
    path, (a, _, c, d, _, _) = members
    selector = only(d, a, c)
    whole = api.read(path, shardSelector=selector.replace(", ", ","))
    assert (names(whole["items"]), whole["metadata"]["shardInfo"]) == ("acd", {"selector": selector})
    first = api.read(path, shardSelector=selector, limit=2)
    rest = api.read(path, shardSelector=selector, limit=2, **{"continue": first["metadata"]["continue"]})
    assert (names(first["items"]), names(rest["items"])) == ("ac", "d")
    assert set(first["metadata"]) == {"resourceVersion", "continue", "shardInfo"}
    assert names(api.read(path, shardSelector=selector, fieldSelector="metadata.name!=c")["items"]) == "ad"
    assert "shardInfo" not in api.read(path, shardSelector="")["metadata"]

    point = fnv1a(namespace.encode())
    here = api.read(f"{API}/members", shardSelector=spelled((point, point + 1), field="namespace"))
    assert names(here["items"]) == "abcdef"
    assert api.read(path, shardSelector=spelled((0, point), field="namespace"))["items"] == []


def test_watches_are_filtered_in_their_state_their_past_and_their_present(api, members):
    path, (_, b, _, _, e, f) = members
    watch_list = {"sendInitialEvents": "true", "resourceVersionMatch": "NotOlderThan"}

    def label_all(value):
        for name in "abcdef":
            api.merge(f"{path}/{name}", {"metadata": {"labels": {"l": value}}})

    def take(events, count):
        return [(e["type"], e["object"]["metadata"].get("name")) for e in itertools.islice(events, count)]

    changes = [("MODIFIED", "b"), ("MODIFIED", "e")]
    with api.watch(path, shardSelector=only(b, e), allowWatchBookmarks="true", **watch_list) as events:
        assert take(events, 3) == [("ADDED", "b"), ("ADDED", "e"), ("BOOKMARK", None)]
        label_all("1")
        assert take(events, 2) == changes
    with api.watch(
        path, shardSelector=only(b, e), resourceVersion=f["metadata"]["resourceVersion"]
    ) as events:
        label_all("2")
        assert take(events, 4) == changes * 2


def test_a_collection_delete_takes_only_its_shard(sandbox, api, namespace):
    path = f"{API}/namespaces/{namespace}/rings"
    a, _ = (api.create(path, {"metadata": {"name": name}, "spec": {"slices": 1}}) for name in "ab")
    assert names(api.delete(path, params={"shardSelector": only(a)}).json()["items"]) == "a"
    left = json.loads(sandbox.kubectl("get", "ring", "b", "-n", namespace, "-o", "json").stdout)
    assert "deletionTimestamp" not in left["metadata"]


@pytest.mark.parametrize("query", [{}, {"watch": "true"}])
def test_a_malformed_selector_is_a_bad_request(api, query):
    status = api.get(f"{API}/members", params={"shardSelector": "shardRange()", **query}).json()
    assert (status["code"], status["reason"]) == (400, "BadRequest")
