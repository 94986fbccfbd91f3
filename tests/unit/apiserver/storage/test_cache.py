"""The watch cache and its watchers, driven directly and without etcd."""

import msgspec
import pytest

from tests.support.widgets import WIDGETS, select, take_events, widget
from vnodeslice_server.storage import collection, watchers
from vnodeslice_server.storage.cache import WatchCache
from vnodeslice_server.storage.entries import Selection
from vnodeslice_server.storage.errors import TooOld
from vnodeslice_server.storage.records import Record
from vnodeslice_server.storage.watchers import Watcher


class CacheDriver:
    def __init__(self):
        self.cache = WatchCache([WIDGETS])
        self.cache.reset([], [], 10, 0)
        self.widgets = self.cache[WIDGETS]
        self.now = 0

    def write(self, key, value):
        revision = self.cache.revision + 1
        self.cache.apply([Record(key, value, revision)], revision, self.now)
        return revision

    def put(self, key, colour="", **labels):
        obj = widget(key, colour, **labels)
        return self.write(WIDGETS.key_of(obj), msgspec.json.encode(obj))

    def remove(self, key):
        return self.write(WIDGETS.key_of(widget(key)), None)

    def watch(self, after=0, **selectors):
        watcher = Watcher(select(**selectors), after)
        self.widgets.watchers.add(watcher)
        return watcher

    def state(self, revision):
        chunks = self.widgets.snapshot(revision).chunks("", "~")
        return {entry.obj.metadata.name: entry.obj.colour for chunk in chunks for entry in chunk}


@pytest.fixture
def driver():
    return CacheDriver()


@pytest.fixture
def matches(monkeypatch):
    """Record each selection that an object is matched against."""
    seen, original = [], Selection.matches
    monkeypatch.setattr(Selection, "matches", lambda self, obj: seen.append(self) or original(self, obj))
    return seen


def test_mean_sizes_are_kept_for_each_namespace(driver):
    driver.put("large/a", "x" * 10_000)
    for number in range(99):
        driver.put(f"small/{number}")
    sizes = driver.widgets.mean_bytes
    assert sizes("small") < sizes("") < 500 < 10_000 < sizes("large")
    driver.remove("large/a")
    assert (sizes("large"), sizes("")) == (0, sizes("small"))


@pytest.mark.parametrize(
    "selector", [{"fields": "colour=red"}, {"labels": "colour=red"}, {"fields": "colour!=blue"}]
)
def test_selector_transitions(driver, selector):
    watcher = driver.watch(**selector)
    for colour in ("blue", "red", "red", "blue", "blue", "red"):
        obj = widget("a", colour)
        obj.metadata.labels["colour"] = colour
        driver.write("widgets/ns/a", msgspec.json.encode(obj))
    driver.remove("a")
    assert take_events(watcher) == [
        ("ADDED", "a", 12),
        ("MODIFIED", "a", 13),
        ("DELETED", "a", 14),
        ("ADDED", "a", 16),
        ("DELETED", "a", 17),
    ]


def test_an_object_that_stops_matching_is_sent_in_its_old_state(driver):
    driver.put("a", "red")
    watcher = driver.watch(fields="colour=red")
    driver.put("a", "blue")
    ((change, event),) = watcher.take_all()
    assert msgspec.json.decode(event.shown(change).encoded) == {
        "metadata": {"name": "a", "namespace": "ns", "resourceVersion": "12"},
        "colour": "red",
    }


def test_watches_of_a_namespace_of_a_name_and_of_the_cluster(driver):
    everything, here, named = (
        driver.watch(),
        driver.watch(namespace="ns"),
        driver.watch(fields="metadata.name=a"),
    )
    for key in ("ns/a", "ns2/a", "ns/b"):
        driver.put(key)
    assert [
        [revision for _, _, revision in take_events(watcher)] for watcher in (everything, here, named)
    ] == [
        [11, 12, 13],
        [11, 13],
        [11, 12],
    ]


def test_a_watcher_that_starts_ahead_of_the_cache_gets_no_older_events(driver):
    watcher = driver.watch(after=12)
    for name in "abc":
        driver.put(name)
    assert take_events(watcher) == [("ADDED", "c", 13)]


def test_an_event_is_matched_once_for_each_distinct_selector(driver, matches):
    same = [driver.watch(labels=text) for text in ("a=1,b=2", "b=2, a==1") * 50]
    driver.put("w", a="1", b="2")
    assert len(matches) == 1
    assert all(take_events(watcher) == [("ADDED", "w", 11)] for watcher in same)


def test_an_event_is_not_matched_against_other_values_of_an_indexed_field(driver, matches):
    by_colour = [driver.watch(fields=f"colour=c{number}") for number in range(1000)]
    driver.put("w", "c7")
    assert matches == [by_colour[7].selection]


def test_a_slow_watcher_is_closed_and_emptied_and_delays_no_other(driver, monkeypatch):
    monkeypatch.setattr(watchers, "MAX_BACKLOG_EVENTS", 5)
    slow, quick, closings = driver.watch(), driver.watch(), []
    slow.on_close = lambda: closings.append(driver.cache.revision)
    for number in range(20):
        revision = driver.put(f"w{number}")
        assert take_events(quick) == [("ADDED", f"w{number}", revision)]
    assert (closings, take_events(slow)) == ([15], [])


def test_large_objects_fill_a_backlog_and_the_history_sooner(driver):
    slow = driver.watch()
    for _ in range(70):
        driver.put("w", "x" * (1 << 20))
    assert slow.closed
    assert len(driver.widgets.events_after(driver.widgets.oldest_revision)) < 64


def test_history_keeps_75_seconds_and_at_least_100_events(driver):
    assert driver.widgets.events_after(10) == []
    with pytest.raises(TooOld, match=r"too old resource version: 9 \(10\)"):
        driver.widgets.events_after(9)
    for _ in range(150):
        driver.put("w")
    driver.widgets.trim(74)
    assert [event.revision for event in driver.widgets.events_after(10)] == list(range(11, 161))
    driver.widgets.trim(76)
    assert len(driver.widgets.events_after(60)) == 100
    with pytest.raises(TooOld):
        driver.widgets.events_after(59)


def test_every_past_state_can_be_rebuilt(driver):
    driver.put("a", "red")
    driver.put("b", "red")
    driver.write("format", b"1")
    driver.put("a", "blue")
    driver.remove("b")
    both = {"a": "red", "b": "red"}
    expected = [{}, {"a": "red"}, both, both, {"a": "blue", "b": "red"}, {"a": "blue"}]
    assert [driver.state(revision) for revision in range(10, 16)] == expected
    assert driver.widgets.snapshot(9) is None


def test_an_old_state_is_read_from_etcd_unless_a_paginated_list_is_reading_it(driver, monkeypatch):
    monkeypatch.setattr(collection, "MAX_UNDONE_EVENTS", 3)
    kept = driver.put("a", "red")
    driver.widgets.keep_snapshot(kept, driver.widgets.snapshot(kept))
    for _ in range(5):
        driver.put("a", "blue")
    assert driver.state(kept) == {"a": "red"}
    assert driver.widgets.snapshot(kept + 1) is None
    assert driver.state(kept + 2) == {"a": "blue"}


def test_a_relist_closes_every_watcher_and_drops_the_history(driver):
    watcher = driver.watch()
    driver.put("a", "red")
    driver.cache.reset([], [], 50, 0)
    assert watcher.closed
    assert driver.widgets.indexed("colour", "ns", "red") == {}
    with pytest.raises(TooOld):
        driver.widgets.events_after(49)


def test_an_unreadable_value_is_logged_and_counts_as_absent(driver, caplog):
    driver.put("a")
    watcher = driver.watch()
    driver.write("widgets/ns/a", b"\xff{")
    driver.write("gadgets/ns/a", b"{}")
    assert take_events(watcher) == [("DELETED", "a", 12)]
    assert "widgets/ns/a" in caplog.text
    assert driver.cache.revision == 13


def test_the_history_is_limited_by_memory_and_not_by_encoded_size(driver, monkeypatch):
    monkeypatch.setattr(collection, "MAX_HISTORY_BYTES", 1_000_000)
    for _ in range(20):
        driver.put("w", **{f"k{number}": "" for number in range(1_000)})
    assert len(driver.widgets.events_after(driver.widgets.oldest_revision)) == 4


def test_a_watcher_is_closed_once_it_holds_what_has_left_the_history(driver, monkeypatch):
    monkeypatch.setattr(collection, "MAX_HISTORY_EVENTS", 3)
    starting, queued, sending, done, idle = watching = [driver.watch(10, labels="a") for _ in range(5)]
    driver.widgets.watchers.remove(idle)
    for watcher in (queued, sending, done, idle):
        watcher.take_all()
    driver.put("w", a="")
    driver.widgets.watchers.add(idle)
    for watcher in (sending, done, done):
        watcher.take_all()
    for closed in ([], [], [starting, queued, sending]):
        driver.put("other")
        driver.widgets.close_lagging_watchers()
        assert [watcher for watcher in watching if watcher.closed] == closed


def test_an_event_is_not_matched_against_the_watches_of_other_namespaces(driver, matches):
    own, _ = (driver.watch(namespace=namespace, labels="a") for namespace in ("ns", "other"))
    driver.put("w")
    assert matches == [own.selection]


def test_a_relist_shares_the_objects_that_have_not_changed(driver):
    revision = driver.put("a", "red")
    same, restored = (
        Record("widgets/ns/a", msgspec.json.encode(widget("a", c)), revision) for c in ("red", "blue")
    )
    assert driver.cache.decode_or_reuse(same) is driver.widgets.get("ns", "a")
    assert driver.cache.decode_or_reuse(restored).obj.colour == "blue"
