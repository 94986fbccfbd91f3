"""How long a member's two watches wait before they reconnect."""

import pytest

from vnodeslice._api.kinds import RingSpec
from vnodeslice._membership.ring_watch_timing import member_watch_timing, slice_watch_timing


@pytest.mark.parametrize(
    ("slices", "lease", "warm", "delays"),
    [
        (65_536, 2, 60, [0, 0]),
        (65_536, 10, 60, [0, 0]),
        (65_536, 60, 60, [75, 75]),
        (65_536, 60, 8, [4, 75]),
        (200, 60, 60, [1.5, 1.5]),
    ],
)
def test_only_large_rings_with_long_leases_delay_their_watches_but_miss_no_warm_timeout(
    slices, lease, warm, delays
):
    spec = RingSpec(slices=slices, warm_timeout_seconds=warm)
    assert [
        timing(spec, lease).max_reconnect_delay for timing in (slice_watch_timing, member_watch_timing)
    ] == delays


def test_the_delay_is_short_if_no_heartbeat_can_end_it():
    assert slice_watch_timing(RingSpec(slices=65_536), 60, bookmarks=False).max_reconnect_delay == 25
