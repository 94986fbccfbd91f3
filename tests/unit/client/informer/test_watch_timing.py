"""The delay before a broken watch reconnects."""

from random import Random

import pytest

from vnodeslice._informer.watch_timing import ReconnectDelay, WatchTiming


def test_only_the_first_delay_since_a_watch_was_stable_is_long():
    for seed in range(50):
        delays = ReconnectDelay(WatchTiming(45, 24), Random(seed))
        delays.opened(0)
        assert 12 <= delays.after(0, 45, 20) <= 24
        assert delays.after(40, 45, 55) <= 6, "refused after a long wait"
        delays.opened(60)
        assert delays.after(60, 45, 61) <= 6, "opened, and broken at once"
        delays.opened(70)
        assert 12 <= delays.after(70, 45, 90) <= 24


@pytest.mark.parametrize("lasted", [45, 55.9])
def test_a_watch_that_timed_out_or_went_silent_reconnects_at_once(lasted):
    assert ReconnectDelay(WatchTiming(45, 24), Random(1)).after(0, 45.9, lasted) == 0
