"""The indicators, against their definitions in docs/operations/load-testing.md."""

import time

from vnodeslice_tools.load.indicators import PauseTracker, distribution, evaluate, whole_again_at
from vnodeslice_tools.load.observations import LatencyRecorder, SliceEvent
from vnodeslice_tools.load.recorded_requests import schedule
from vnodeslice_tools.load.results import Distribution, Indicator
from vnodeslice_tools.load.scenario import OBJECTIVES


def test_percentiles_use_the_nearest_rank():
    assert distribution(range(200, 0, -1)) == Distribution(200, 100, 198, 200)
    assert distribution(range(1, 100)).p99 == 99
    assert distribution([7]) == Distribution(1, 7, 7, 7)


def test_many_quick_calls_do_not_hide_a_slow_kind():
    durations = {
        "create heartbeats": [0.01] * 10_000,
        "create members": [2.0],
        "list virtualnodeslices": [3.0],
        "watchlist members": [4.0],
    }
    indicators, _ = evaluate(durations, 0, OBJECTIVES)
    assert indicators["call"] == Indicator(2.0, 1.0, 1, "create members")
    assert indicators["list"] == Indicator(4.0, 5.0, 1, "watchlist members")
    assert indicators["failover"].value is None
    assert [name for name, each in indicators.items() if each.missed] == ["call"]


def test_one_lost_lease_is_a_miss_unless_the_objective_is_any():
    assert evaluate({}, 1, OBJECTIVES)[0]["leasesLost"].missed
    assert not evaluate({}, 1, OBJECTIVES | {"leasesLost": None})[0]["leasesLost"].missed


def test_unfinished_requests_count_with_their_age_and_interrupted_ones_do_not():
    recorder = LatencyRecorder()
    answered, interrupted, _ = (recorder.begin("get rings", due) for due in (1, 2, 3))
    recorder.end(answered, 1.5)
    recorder.forget(interrupted)
    assert (recorder.unfinished(3), recorder.unfinished(4)) == (0, 1)
    assert recorder.take(10).durations == {"get rings": [0.5, 7]}


async def test_a_late_schedule_skips_nothing_and_keeps_its_times():
    start = time.monotonic() - 100
    offered = [each async for each in schedule(start, 2, 5, slice(0, None, 2))]
    assert offered == [(0, start), (2, start + 1), (4, start + 2)]


def test_pauses_are_matched_by_slice_and_epoch_in_any_order():
    events = [
        SliceEvent("a", 9, "opened", 13),
        SliceEvent("a", 5, "closed", 10),
        SliceEvent("a", 5, "opened", 1),
        SliceEvent("b", 8, "opened", 22),
        SliceEvent("b", 5, "crashed", 20),
        SliceEvent("c", 5, "opened", 1),
    ]
    assert PauseTracker().pauses(events, 30) == {"handoff": [3], "failover": [2]}


def test_a_slice_that_stays_closed_counts_with_its_wait_in_every_phase():
    tracker = PauseTracker()
    assert tracker.pauses([SliceEvent("a", 5, "closed", 10)], 14) == {"handoff": [4]}
    assert tracker.pauses([SliceEvent("a", 9, "opened", 17)], 20) == {"handoff": [7]}
    assert tracker.pauses([], 30) == {}


def test_a_ring_is_whole_again_when_the_last_closed_slice_first_opens():
    events = [
        SliceEvent("earlier", 1, "closed", 1),
        *(SliceEvent(name, 1, "closed", 11) for name in "ab"),
        SliceEvent("a", 2, "opened", 14),
        SliceEvent("a", 2, "closed", 15),  # A later move for balance is no part of the recovery.
        SliceEvent("a", 3, "opened", 19),
    ]
    assert whole_again_at(events, 10, now=30) == 30
    assert whole_again_at([*events, SliceEvent("b", 2, "opened", 16)], 10, now=30) == 16
    assert whole_again_at(events, 20, now=30) is None
