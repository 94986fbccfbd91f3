import math

import pytest

from vnodeslice._membership.reported_queue import ReportedQueue


def failing(queue, now):
    return [each.key for each in queue.failing(now)]


@pytest.mark.parametrize(
    ("due", "failures", "error", "state"),
    [
        (9, 0, "", "delayed"),
        (9, 1, "down", "retrying"),
        (math.inf, 0, "bad", "failed"),
        (math.inf, 0, "", None),
    ],
)
def test_an_idle_key_has_the_state_that_a_controllers_would(due, failures, error, state):
    queue = ReportedQueue(lambda key: True)
    queue.update("a/b", "running", math.inf, 0, "", 0)
    assert queue.running == 1
    queue.update("a/b", "idle", due, failures, error, 1)
    found = queue.find("a/b", 0)
    assert (found and found.state, queue.running, queue.delayed) == (state, 0, due < math.inf)


def test_the_longest_wait_is_not_reset_by_a_repeated_report():
    queue = ReportedQueue(lambda key: True)
    for now, key in enumerate(["a/1", "a/2", "a/1"]):
        queue.update(key, "queued", math.inf, 0, "", now)
    assert (queue.depth, queue.longest_wait(10)) == (2, 10)
    queue.update("a/1", "running", math.inf, 0, "", 10)
    assert (queue.depth, queue.longest_wait(10)) == (1, 9)


def test_a_key_is_failing_by_a_controllers_rule_while_it_is_this_members():
    ours = {"a/flaky", "a/broken"}
    queue = ReportedQueue(ours.__contains__)
    queue.update("a/broken", "idle", math.inf, 0, "bad", 0)
    for failures in (1, 2, 3):
        queue.update("a/flaky", "idle", 9, failures, "down", failures)
    assert (failing(queue, 5), failing(queue, 6)) == (["a/broken"], ["a/broken", "a/flaky"])
    ours.remove("a/broken")
    queue.update("a/flaky", "idle", math.inf, 0, "", 7)
    assert failing(queue, 7) == []
