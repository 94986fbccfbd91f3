"""When a slice watch that looks quiet is taken to be behind or dead."""

import math

from vnodeslice._api.kinds import HeartbeatStatus
from vnodeslice._membership.heartbeats import Renewed
from vnodeslice._membership.watch_monitor import WatchMonitor, bookmark_seconds


def answer(monitor, now, version="5", *, prompt=True, sent_at=None):
    status = HeartbeatStatus(slices_resource_version=version)
    monitor.heartbeat_answered(Renewed("me", status, False, sent_at or now, prompt), now)


def watching(version="5"):
    """Return a monitor whose watch opened at time 0 and version 5, under a lease of 10 s."""
    monitor = WatchMonitor(10)
    monitor.progressed(5, 0)
    answer(monitor, 0, version)
    return monitor


def test_a_watch_that_gets_its_bookmarks_is_left_alone():
    monitor = watching()
    for number in range(1, 20):
        now = number * bookmark_seconds(10)
        answer(monitor, now)
        assert not monitor.advance(now)
        monitor.progressed(5, now)
    assert monitor.heartbeat_wanted_at == -math.inf


def test_a_watch_that_stays_behind_a_heartbeat_s_answer_is_restarted_despite_its_bookmarks():
    monitor = watching()
    answer(monitor, 1, "9")
    monitor.progressed(5, 1.2)
    assert (monitor.advance(1.6), monitor.wake_at(), monitor.advance(1.625)) == (False, 1.625, True)


def test_a_watch_that_is_catching_up_is_left_alone():
    monitor = watching()
    answer(monitor, 1, "9")
    monitor.progressed(6, 1.2)
    assert not monitor.advance(2)


def test_a_missing_bookmark_asks_for_a_heartbeat_whose_prompt_answer_restarts_the_watch():
    monitor = watching()
    assert (monitor.wake_at(), monitor.advance(2.5), monitor.heartbeat_wanted_at) == (2.5, False, 2.5)
    assert monitor.wake_at() == math.inf
    answer(monitor, 2.6)
    assert monitor.advance(3.3)
    assert not monitor.advance(3.4)


def test_no_watch_is_restarted_in_an_outage_or_an_overload():
    monitor = watching()
    answer(monitor, 2.6, sent_at=2.4)  # This one may have got through just before an outage.
    answer(monitor, 5, "9", prompt=False)
    assert not monitor.advance(60)


def test_a_bookmark_that_waited_for_a_blocked_event_loop_still_counts():
    monitor = watching()
    answer(monitor, 8, sent_at=5)
    monitor.progressed(5, 8)
    assert not monitor.advance(9)


def test_a_watch_that_is_not_open_is_left_to_its_own_delay():
    monitor = watching()
    monitor.closed()
    answer(monitor, 5, "9")
    assert (monitor.advance(60), monitor.wake_at()) == (False, math.inf)


def test_no_bookmark_is_expected_from_a_server_of_version_0_1_0():
    monitor = watching(version="")
    answer(monitor, 5, "")
    assert (monitor.advance(60), monitor.wake_at(), monitor.heartbeat_wanted_at) == (
        False,
        math.inf,
        -math.inf,
    )


def test_restarts_that_do_not_help_get_further_apart():
    monitor, waits = watching(), []
    for now in range(100, 700, 100):
        answer(monitor, now)
        monitor.advance(now)
        waits.append(monitor.wake_at() - now)
        assert monitor.advance(now + 50)
        monitor.progressed(5, now + 50)
    assert waits == [0.625, 1.25, 2.5, 5, 10, 10]
