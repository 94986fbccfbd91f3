import pytest

from vnodeslice._membership.list_priority import ListPriority


def starts_in_a_minute(cpu_each, seconds_each, other_cpu=0.0, full_list=True):
    """Run one reconcile at a time whenever it is allowed. `other_cpu` is the share that is always in use."""
    priority, now, used, starts = ListPriority(), 0.0, 0.0, 0
    while now < 60:
        if (start_at := priority.next_start(now, used + other_cpu * now, working=False)) > now:
            now = start_at + 1e-9
        else:
            priority.started(now, full_list=full_list)
            now, used, starts = now + seconds_each, used + cpu_each, starts + 1
    return starts


def test_handlers_that_compute_get_a_tenth_of_the_cpu():
    assert starts_in_a_minute(0.05, 0.05) * 0.05 / 60 == pytest.approx(0.1, rel=0.05)


def test_handlers_that_mostly_wait_are_not_delayed():
    assert starts_in_a_minute(0.001, 0.125) == 480


def test_cheap_handlers_are_charged_only_during_a_full_list():
    assert starts_in_a_minute(2**-11, 2**-11, full_list=False) == 60 * 2**11
    assert starts_in_a_minute(2**-11, 2**-11) == pytest.approx(6 * 2**11, rel=0.05)


@pytest.mark.parametrize(
    ("cpu_each", "full_list", "together"), [(0.0002, False, 8), (0.0002, True, 1), (0.002, False, 1)]
)
def test_only_cheap_handlers_start_together(cpu_each, full_list, together):
    priority, now = ListPriority(), 0.0
    for count in range(100):
        now = max(now, priority.next_start(now, count * cpu_each, working=False))
        priority.started(now, full_list=full_list)
        now += cpu_each
    assert priority.starts_per_turn == together


@pytest.mark.parametrize("caught_up", [True, False])
def test_work_between_two_lists_is_not_charged_to_the_second(caught_up):
    priority = ListPriority()
    priority.next_start(0, 0, working=True)
    if caught_up:
        priority.caught_up()
    assert (priority.next_start(0.2, 0.2, working=True) <= 0.2) == caught_up
    assert priority.next_start(0.4, 0.4, working=True) > 1


def test_cpu_that_is_used_while_no_handler_runs_is_not_charged():
    assert starts_in_a_minute(0.001, 0.001, other_cpu=0.5) > 3000


def test_even_the_costliest_handlers_start_every_few_seconds():
    assert starts_in_a_minute(1, 1) == 20
