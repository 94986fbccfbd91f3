"""Which events wake which reads."""

import json

import pytest

from vnodeslice._api.labels import LabelSelector
from vnodeslice._informer import dependency_watch
from vnodeslice._informer.cache import Entry
from vnodeslice._informer.dependency_watch import Dependency, DependencyWatch, Query


@pytest.fixture
def watch():
    watch = DependencyWatch("v1/secrets")
    watch.finish_list(watch.begin_list(0), 1)
    return watch


def change(watch, key, version, *, deleted=False, **labels):
    body = json.dumps({"metadata": {"labels": labels}}).encode()
    watch.apply(Entry(key, "uid", version, 0, "", body), deleted=deleted)


def read(watch, namespace, name="", selector="", *, version=10, keys=()):
    woken = []
    dependency = watch.begin_read(Query(namespace, name, LabelSelector.parse(selector)), woken.append)
    watch.finish_read(dependency, version, keys)
    return woken


def test_only_changes_that_the_read_did_not_show_wake_the_key(watch):
    woken = read(watch, "ns", "a")
    for key, version in [("ns/a", 9), ("ns/a", 10), ("ns/b", 11), ("other/a", 12), ("ns/a", 13)]:
        change(watch, key, version)
    assert (woken, watch.position, watch.cache.entries) == ([("uid", "13")], 13, {})


def test_a_deletion_with_the_objects_last_version_counts(watch):
    woken = read(watch, "ns", "a")
    change(watch, "ns/a", 10, deleted=True)
    assert woken == [("uid", "deleted")]


@pytest.mark.parametrize(
    ("namespace", "selector", "expected"),
    [
        ("ns", "", 3),
        ("", "", 4),
        ("ns", "a=1", 1),
        ("", "a in (1,2),b", 1),
        ("ns", "a!=1", 2),
        ("ns", "a>1", 1),
    ],
)
def test_a_list_is_woken_by_what_matches_it(watch, namespace, selector, expected):
    woken = read(watch, namespace, selector=selector)
    change(watch, "ns/w", 11)
    change(watch, "ns/x", 12, a="1")
    change(watch, "ns/y", 13, a="2")
    change(watch, "other/z", 14, a="2", b="")
    assert len(woken) == expected


def test_an_event_is_tried_on_few_of_many_lists_that_share_a_label(watch, monkeypatch):
    woken = [read(watch, "ns", selector=f"app=db,instance=n{index}") for index in range(1000)]
    tried, is_touched_by = [], Dependency.is_touched_by
    monkeypatch.setattr(Dependency, "is_touched_by", lambda *args: tried.append(1) or is_touched_by(*args))
    change(watch, "ns/pod", 11, app="db", instance="n7")
    assert ([index for index, each in enumerate(woken) if each], len(tried)) == ([7], 2)


def test_too_many_events_during_a_read_wake_the_key(watch, monkeypatch):
    monkeypatch.setattr(dependency_watch, "MAX_EVENTS_DURING_READ", 2)
    woken = []
    dependency = watch.begin_read(Query("ns", "a"), woken.append)
    for version, key in enumerate(["ns/x", "ns/y", "ns/a"], 11):
        change(watch, key, version)
    watch.finish_read(dependency, 10, ())
    assert woken == [None]


def test_a_removed_dependency_leaves_nothing_behind(watch):
    woken = []
    done, running = (
        watch.begin_read(Query("ns", "", LabelSelector.parse("a=1")), woken.append) for _ in "12"
    )
    watch.finish_read(done, 10, ["ns/x"])
    watch.remove(done)
    watch.remove(running)
    watch.finish_read(running, 10, ["ns/x"])
    change(watch, "ns/x", 11, a="1")
    assert (woken, watch.dependents, watch._by_index) == ([], 0, {})
