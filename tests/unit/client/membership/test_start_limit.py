import pytest

from vnodeslice._membership.start_limit import StartLimit


@pytest.mark.parametrize(("seconds_each", "most"), [(0.0001, 100), (0.05, 1)])
def test_cheap_handlers_start_together_and_costly_ones_in_turn(seconds_each, most):
    limit, per_turn = StartLimit(100), []
    for _ in range(50):
        while not limit.turn_is_full():
            limit.started(0)
        per_turn.append(limit.starting)
        seconds = limit.starting * seconds_each
        limit.turn_took(seconds, seconds, begun=limit.starting)
    assert max(per_turn) == most
    assert not limit.gil_is_contended(100, 0)


def test_while_the_loop_queues_for_the_gil_eight_handlers_run_and_more_start_slowly():
    limit = StartLimit(100)
    limit.started(0)
    for _ in range(5):
        limit.turn_took(0.04, 0.001)
    assert [limit.gil_is_contended(*each) for each in ((7, 1), (8, 1), (8, 3))] == [False, True, False]
    for _ in range(5):
        limit.turn_took(0.001, 0.001)
    assert not limit.gil_is_contended(8, 1)
