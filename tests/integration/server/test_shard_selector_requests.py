"""Lists, watches and deletes with a `shardSelector`, on a real replica."""

import itertools
import json

import pytest

from tests.support import API
from vnodeslice._api.hashing import fnv1a


def shard_selector(*ranges, field="uid"):
    return " || ".join(f"shardRange(object.metadata.{field}, '0x{a:016x}', '0x{b:016x}')" for a, b in ranges)


def selector_for(*objects):
    points = [fnv1a(obj["metadata"]["uid"].encode()) for obj in objects]
    return shard_selector(*((point, point + 1) for point in points))


def names(items):
    return "".join(item["metadata"]["name"] for item in items)


@pytest.fixture
def members(api, namespace):
    """Create the members a to f, and return their collection's path and the objects."""
    ring = {"metadata": {"name": "web"}, "spec": {"slices": 1, "leaseDurationSeconds": 600}}
    api.create(f"{API}/namespaces/{namespace}/rings", ring)
    path, spec = f"{API}/namespaces/{namespace}/members", {"ring": "web", "identity": "x", "weight": 0}
    return path, [api.create(path, {"metadata": {"name": name}, "spec": spec}) for name in "abcdef"]


def test_lists_and_their_pages_are_filtered_and_carry_shard_info(api, namespace, members):
    path, (a, _, c, d, _, _) = members
    selector = selector_for(d, a, c)
    whole = api.read(path, shardSelector=selector.replace(", ", ","))
    assert (names(whole["items"]), whole["metadata"]["shardInfo"]) == ("acd", {"selector": selector})
    first = api.read(path, shardSelector=selector, limit=2)
    rest = api.read(path, shardSelector=selector, limit=2, **{"continue": first["metadata"]["continue"]})
    assert (names(first["items"]), names(rest["items"])) == ("ac", "d")
    assert set(first["metadata"]) == {"resourceVersion", "continue", "shardInfo"}
    assert names(api.read(path, shardSelector=selector, fieldSelector="metadata.name!=c")["items"]) == "ad"
    assert "shardInfo" not in api.read(path, shardSelector="")["metadata"]

    point = fnv1a(namespace.encode())
    here = api.read(f"{API}/members", shardSelector=shard_selector((point, point + 1), field="namespace"))
    assert names(here["items"]) == "abcdef"
    assert api.read(path, shardSelector=shard_selector((0, point), field="namespace"))["items"] == []


def test_the_initial_replayed_and_live_events_of_a_watch_are_filtered(api, members):
    path, (_, b, _, _, e, f) = members
    watch_list = {"sendInitialEvents": "true", "resourceVersionMatch": "NotOlderThan"}

    def label_all(value):
        for name in "abcdef":
            api.merge(f"{path}/{name}", {"metadata": {"labels": {"l": value}}})

    def take(events, count):
        return [(e["type"], e["object"]["metadata"].get("name")) for e in itertools.islice(events, count)]

    changes = [("MODIFIED", "b"), ("MODIFIED", "e")]
    with api.watch(
        path, shardSelector=selector_for(b, e), allowWatchBookmarks="true", **watch_list
    ) as events:
        assert take(events, 3) == [("ADDED", "b"), ("ADDED", "e"), ("BOOKMARK", None)]
        label_all("1")
        assert take(events, 2) == changes
    with api.watch(
        path, shardSelector=selector_for(b, e), resourceVersion=f["metadata"]["resourceVersion"]
    ) as events:
        label_all("2")
        assert take(events, 4) == changes * 2


def test_a_collection_delete_takes_only_its_shard(sandbox, api, namespace):
    path = f"{API}/namespaces/{namespace}/rings"
    a, _ = (api.create(path, {"metadata": {"name": name}, "spec": {"slices": 1}}) for name in "ab")
    assert names(api.delete(path, params={"shardSelector": selector_for(a)}).json()["items"]) == "a"
    left = json.loads(sandbox.kubectl("get", "ring", "b", "-n", namespace, "-o", "json").stdout)
    assert "deletionTimestamp" not in left["metadata"]


@pytest.mark.parametrize("query", [{}, {"watch": "true"}])
def test_a_malformed_selector_is_a_bad_request(api, query):
    status = api.get(f"{API}/members", params={"shardSelector": "shardRange()", **query}).json()
    assert (status["code"], status["reason"]) == (400, "BadRequest")
