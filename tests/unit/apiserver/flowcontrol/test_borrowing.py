"""The allocation of seats among priority levels."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vnodeslice_server.flowcontrol.borrowing import LevelDemand, SeatDemand, limits
from vnodeslice_server.flowcontrol.priority_levels import SeatBounds


def test_heavy_exempt_use_squeezes_the_others_down_to_their_lower_bounds():
    busy = LevelDemand(SeatBounds(50, 30, 150), peak=50, smoothed=50)
    squeezed = [
        limits([LevelDemand(SeatBounds(0, 0, 100), peak, exempt=True), busy, busy])[1]
        for peak in (0, 20, 500)
    ]
    assert squeezed == [50, 40, 30]


@given(st.lists(st.tuples(*[st.integers(0, 100)] * 4, st.floats(0, 1_000)), min_size=1, max_size=8))
def test_limits_stay_within_bounds_and_use_all_seats(rows):
    demands = [
        LevelDemand(SeatBounds(nominal, max(0, nominal - lends), nominal + borrows), peak, smoothed)
        for nominal, lends, borrows, peak, smoothed in rows
    ]
    allocated = limits(demands)
    assert all(
        demand.floor <= limit <= demand.bounds.upper for demand, limit in zip(demands, allocated, strict=True)
    )
    assert abs(sum(allocated) - sum(demand.bounds.nominal for demand in demands)) <= len(demands) / 2


def test_demand_rises_at_once_and_fades_slowly():
    demand = SeatDemand(0)
    demand.change(10, 0)
    demand.change(-10, 5)
    demand.end_period(10)
    assert (demand.peak, demand.smoothed) == (10, pytest.approx(5 + 5))
    demand.end_period(20)
    assert (demand.peak, demand.smoothed) == (0, pytest.approx(9.77))
