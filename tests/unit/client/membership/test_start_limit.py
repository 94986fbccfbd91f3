import pytest

from vnodeslice._membership.start_limit import StartLimit


@pytest.mark.parametrize(("seconds_each", "most"), [(0.0001, 100), (0.05, 2)])
def test_cheap_handlers_start_together_and_costly_ones_in_turn(seconds_each, most):
    limit, per_turn = StartLimit(100), []
    for _ in range(50):
        while not limit.reached(one_at_a_time=False):
            limit.starting += 1
        per_turn.append(limit.starting)
        for earlier in range(limit.starting):
            limit.began(earlier * seconds_each)
    assert max(per_turn) == most
