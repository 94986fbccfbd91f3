from hypothesis import given, settings
from hypothesis import strategies as st

from vnodeslice_server.balancer.plan.shares import Demand, shares

seeded = settings(derandomize=True, deadline=None, max_examples=150)


@seeded
@given(
    st.integers(0, 500),
    st.lists(
        st.tuples(st.integers(1, 300), st.integers(0, 200), st.integers(0, 40), st.integers(0, 200)),
        max_size=9,
    ),
)
def test_shares_stay_within_their_bounds_and_assign_every_slice_that_fits(extra, rows):
    demands = [Demand(weight, held, minimum, minimum + room) for weight, held, minimum, room in rows]
    total = extra + sum(demand.minimum for demand in demands)
    result = shares(total, demands)
    assert all(
        demand.minimum <= share <= demand.maximum for demand, share in zip(demands, result, strict=True)
    )
    assert sum(result) == min(total, sum(demand.maximum for demand in demands))
