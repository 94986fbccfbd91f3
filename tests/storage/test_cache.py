"""The cache and its watchers, told what happened by hand."""

import msgspec
import pytest

from tests.storage.widgets import WIDGETS, select, taken, widget
from vnodeslice_server.storage import collection, watchers
from vnodeslice_server.storage.cache import WatchCache
from vnodeslice_server.storage.entries import Selection
from vnodeslice_server.storage.errors import TooOld
from vnodeslice_server.storage.records import Record
from vnodeslice_server.storage.watchers import Watcher


class Script:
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
        runs = self.widgets.snapshot(revision).chunks("", "~")
        return {entry.obj.metadata.name: entry.obj.colour for run in runs for entry in run}


@pytest.fixture
def script():
    return Script()


@pytest.fixture
def matches(monkeypatch):
    """The selections that objects were matched against."""
    seen, original = [], Selection.matches
    monkeypatch.setattr(Selection, "matches", lambda self, obj: seen.append(self) or original(self, obj))
    return seen


def test_mean_sizes_are_kept_for_each_namespace(script):
    script.put("large/a", "x" * 10_000)
    for number in range(99):
        script.put(f"small/{number}")
    sizes = script.widgets.mean_bytes
    assert sizes("small") < sizes("") < 500 < 10_000 < sizes("large")
    script.remove("large/a")
    assert (sizes("large"), sizes("")) == (0, sizes("small"))


@pytest.mark.parametrize(
    "selector", [{"fields": "colour=red"}, {"labels": "colour=red"}, {"fields": "colour!=blue"}]
)
def test_selector_transitions(script, selector):
    watcher = script.watch(**selector)
    for colour in ("blue", "red", "red", "blue", "blue", "red"):
        obj = widget("a", colour)
        obj.metadata.labels["colour"] = colour
        script.write("widgets/ns/a", msgspec.json.encode(obj))
    script.remove("a")
    assert taken(watcher) == [
        ("ADDED", "a", 12),
        ("MODIFIED", "a", 13),
        ("DELETED", "a", 14),
        ("ADDED", "a", 16),
        ("DELETED", "a", 17),
    ]


def test_an_object_that_leaves_the_view_is_shown_as_it_was(script):
    script.put("a", "red")
    watcher = script.watch(fields="colour=red")
    script.put("a", "blue")
    ((change, event),) = watcher.take_all()
    assert msgspec.json.decode(event.shown(change).encoded) == {
        "metadata": {"name": "a", "namespace": "ns", "resourceVersion": "12"},
        "colour": "red",
    }


def test_watches_of_a_namespace_of_a_name_and_of_the_cluster(script):
    everything, here, named = (
        script.watch(),
        script.watch(namespace="ns"),
        script.watch(fields="metadata.name=a"),
    )
    for key in ("ns/a", "ns2/a", "ns/b"):
        script.put(key)
    assert [[revision for _, _, revision in taken(watcher)] for watcher in (everything, here, named)] == [
        [11, 12, 13],
        [11, 13],
        [11, 12],
    ]


def test_a_watcher_from_the_future_never_goes_back_in_time(script):
    watcher = script.watch(after=12)
    for name in "abc":
        script.put(name)
    assert taken(watcher) == [("ADDED", "c", 13)]


def test_an_event_is_matched_once_for_each_distinct_selector(script, matches):
    same = [script.watch(labels=text) for text in ("a=1,b=2", "b=2, a==1") * 50]
    script.put("w", a="1", b="2")
    assert len(matches) == 1
    assert all(taken(watcher) == [("ADDED", "w", 11)] for watcher in same)


def test_an_event_is_not_matched_against_other_values_of_an_indexed_field(script, matches):
    by_colour = [script.watch(fields=f"colour=c{number}") for number in range(1000)]
    script.put("w", "c7")
    assert matches == [by_colour[7].selection]


def test_a_slow_watcher_is_closed_and_emptied_and_holds_up_no_other(script, monkeypatch):
    monkeypatch.setattr(watchers, "MAX_BACKLOG_EVENTS", 5)
    slow, quick, closings = script.watch(), script.watch(), []
    slow.on_close = lambda: closings.append(script.cache.revision)
    for number in range(20):
        revision = script.put(f"w{number}")
        assert taken(quick) == [("ADDED", f"w{number}", revision)]
    assert (closings, taken(slow)) == ([15], [])


def test_large_objects_fill_a_backlog_and_the_history_sooner(script):
    slow = script.watch()
    for _ in range(70):
        script.put("w", "x" * (1 << 20))
    assert slow.closed
    assert len(script.widgets.events_after(script.widgets.oldest_revision)) < 64


def test_history_keeps_75_seconds_and_at_least_100_events(script):
    assert script.widgets.events_after(10) == []
    with pytest.raises(TooOld, match=r"too old resource version: 9 \(10\)"):
        script.widgets.events_after(9)
    for _ in range(150):
        script.put("w")
    script.widgets.trim(74)
    assert [event.revision for event in script.widgets.events_after(10)] == list(range(11, 161))
    script.widgets.trim(76)
    assert len(script.widgets.events_after(60)) == 100
    with pytest.raises(TooOld):
        script.widgets.events_after(59)


def test_every_past_state_can_be_rebuilt(script):
    script.put("a", "red")
    script.put("b", "red")
    script.write("format", b"1")
    script.put("a", "blue")
    script.remove("b")
    both = {"a": "red", "b": "red"}
    expected = [{}, {"a": "red"}, both, both, {"a": "blue", "b": "red"}, {"a": "blue"}]
    assert [script.state(revision) for revision in range(10, 16)] == expected
    assert script.widgets.snapshot(9) is None


def test_a_state_far_back_is_left_to_etcd_unless_it_is_being_paged(script, monkeypatch):
    monkeypatch.setattr(collection, "MAX_UNDONE_EVENTS", 3)
    kept = script.put("a", "red")
    script.widgets.keep_snapshot(kept, script.widgets.snapshot(kept))
    for _ in range(5):
        script.put("a", "blue")
    assert script.state(kept) == {"a": "red"}
    assert script.widgets.snapshot(kept + 1) is None
    assert script.state(kept + 2) == {"a": "blue"}


def test_filling_the_cache_anew_closes_every_watcher_and_forgets_the_past(script):
    watcher = script.watch()
    script.put("a", "red")
    script.cache.reset([], [], 50, 0)
    assert watcher.closed
    assert script.widgets.indexed("colour", "ns", "red") == {}
    with pytest.raises(TooOld):
        script.widgets.events_after(49)


def test_an_unreadable_value_is_logged_and_counts_as_absent(script, caplog):
    script.put("a")
    watcher = script.watch()
    script.write("widgets/ns/a", b"\xff{")
    script.write("gadgets/ns/a", b"{}")
    assert taken(watcher) == [("DELETED", "a", 12)]
    assert "widgets/ns/a" in caplog.text
    assert script.cache.revision == 13
