"""The fair queuing of one priority level, on a simulated clock."""

import heapq
import itertools
from collections import Counter
from typing import NamedTuple

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import flow_control_objects as objects
from vnodeslice_server.flowcontrol.priority_levels import EXEMPT, PriorityLevelConfiguration
from vnodeslice_server.flowcontrol.queue_set import FlowRequest, QueueSet, RejectReason
from vnodeslice_server.flowcontrol.shuffle_sharding import flow_hash
from vnodeslice_server.flowcontrol.work_estimate import ONE_SEAT, WorkEstimate


def new_level(seats, **options):
    level = QueueSet(msgspec.convert(objects.level("test", **options), PriorityLevelConfiguration), 0)
    level.set_limit(seats, 0)
    return level


class Flow(NamedTuple):
    """A flow whose threads each send a new request as soon as their previous one finishes."""

    hash: int
    threads: int
    seconds: float = 0.1
    seats: int = 1
    begins: float = 0


def served(level, flows, until, since=0):
    """Return the share of the level's seat-seconds that each flow received."""
    order, got = itertools.count(), Counter()
    due = [(flow.begins, next(order), flow, None) for flow in flows for _ in range(flow.threads)]
    heapq.heapify(due)

    def started(flow, request):
        heapq.heappush(due, (now + flow.seconds, next(order), flow, request))

    while due[0][0] < until:
        now, _, flow, ended = heapq.heappop(due)
        if ended:
            level.finish_request(ended, now)
            got[flow] += flow.seats * flow.seconds * (now > since)
        request = level.start_request(flow.hash, WorkEstimate(flow.seats), now)
        if request.started is None:
            request.on_start = lambda flow=flow, request=request: started(flow, request)
        else:
            started(flow, request)
        assert level.seats_in_use <= max(level.limit, *(flow.seats for flow in flows))
    return [got[flow] / ((until - since) * level.limit) for flow in flows]


def about(*parts):
    return pytest.approx(list(parts), abs=0.04)


def test_flows_that_fit_are_not_throttled():
    assert served(new_level(10, hand=1), [Flow(1, 2), Flow(2, 5)], 20) == about(0.2, 0.5)


@pytest.mark.parametrize("hand", [1, 3])
def test_flows_get_equal_shares_however_much_they_ask(hand):
    flows = [Flow(flow_hash("s", "a"), 10), Flow(flow_hash("s", "b"), 40)]
    assert served(new_level(4, queues=512, hand=hand), flows, 60) == about(0.5, 0.5)


def test_shares_are_measured_in_time_and_not_in_requests():
    assert served(new_level(4, hand=1), [Flow(1, 8, 0.05), Flow(2, 8, 0.5)], 120) == about(0.5, 0.5)


def test_a_small_flow_gets_all_it_asks_for_and_a_large_one_gets_the_rest():
    modest, greedy = served(new_level(8, hand=1), [Flow(1, 2, 1), Flow(2, 30, 0.1)], 120)
    assert [modest, greedy] == about(0.25, 0.75)


def test_wide_requests_pay_for_their_seats():
    narrow, wide = served(new_level(6, hand=1), [Flow(1, 20), Flow(2, 20, seats=2)], 60)
    assert [narrow, wide] == about(wide, narrow)
    assert narrow + wide > 0.85


def test_a_request_wider_than_the_level_runs_alone_and_does_not_starve():
    level = new_level(2, hand=1)
    first, wide, later = (
        level.start_request(flow, WorkEstimate(seats), 0) for flow, seats in ((1, 1), (2, 5), (2, 1))
    )
    assert (first.started, wide.started, later.started) == (0, None, None)
    level.finish_request(first, 1)
    assert (wide.started, later.started) == (1, None)
    level.finish_request(wide, 2)
    assert later.started == 2


@pytest.mark.parametrize(("threads", "least"), [(30, 0.46), (5, 1 / 3)])
def test_a_flow_earns_no_credit_by_idling_and_no_penalty_by_using_spare_seats(threads, least):
    """A flow with few threads sometimes has nothing queued when a seat is freed, so it gets less."""
    quiet, flood = Flow(1, 1), Flow(1, 30, begins=60)
    early, late, other = served(new_level(6, hand=1), [quiet, flood, Flow(2, threads)], 70, since=60)
    assert least < other < 0.54
    assert [early + late + other] == about(1)


def test_a_flood_fills_only_its_own_hand():
    level, flood, other = new_level(1, length=5), flow_hash("s", "flood"), flow_hash("s", "other")
    outcomes = [level.start_request(flood, ONE_SEAT, 0) for _ in range(30)]
    assert outcomes[1 + 4 * 5 :] == [RejectReason.QUEUE_FULL] * 9
    request, running, now = level.start_request(other, ONE_SEAT, 0), outcomes[0], 0
    while request.started is None:
        now += 1
        level.finish_request(running, now)
        running = next((each for each in outcomes[:21] if each.started == now), None)
    assert now <= 5  # This is one round of the flood's four queues.


def test_a_queue_is_bounded_even_while_seats_are_free():
    level = new_level(3, hand=1, length=2)
    outcomes = [level.start_request(1, WorkEstimate(2), 0) for _ in range(4)]
    assert (level.seats_in_use, outcomes[-1]) == (2, RejectReason.QUEUE_FULL)


def test_a_level_without_queues_rejects_and_an_exempt_level_never_does():
    level, exempt = new_level(1, queues=0), QueueSet(EXEMPT, 0)
    assert level.start_request(1, ONE_SEAT, 0).started == 0
    assert level.start_request(2, ONE_SEAT, 0) is RejectReason.CONCURRENCY_LIMIT
    assert {exempt.start_request(1, WorkEstimate(10), 0).started for _ in range(100)} == {0}


def test_a_cancelled_request_unblocks_the_requests_behind_it():
    level = new_level(3, hand=1)
    _, wide, narrow = (level.start_request(1, WorkEstimate(seats), 0) for seats in (1, 3, 1))
    level.finish_request(wide, 1)
    assert (wide.started, narrow.started) == (None, 1)


@given(st.lists(st.tuples(st.sampled_from("aaallcs"), st.integers(0, 10**6), st.integers(1, 6)), max_size=80))
def test_no_request_waits_at_an_idle_level_and_no_seat_leaks(steps):
    level, requests = new_level(4, queues=8, hand=2, length=3), []
    for now, (step, number, size) in enumerate(steps):
        if step == "a" and isinstance(
            request := level.start_request(number, WorkEstimate(size), now), FlowRequest
        ):
            requests.append(request)
        elif step == "l" and requests:
            level.finish_request(requests.pop(number % len(requests)), now)
        elif step == "c":
            level.configuration = new_level(0, queues=size - 1, hand=1).configuration
        elif step == "s":
            level.set_limit(size - 1, now)
        assert level.seats_in_use == sum(t.work.width for t in requests if t.started is not None)
        assert level.demand.seats == sum(t.work.width for t in requests)
        assert level.seats_in_use or not requests


@pytest.mark.parametrize(
    ("limit", "hand", "max_seats"), [(0, 4, 1), (15, 6, 2), (22, 4, 4), (40, 8, 5), (200, 6, 10)]
)
def test_no_request_is_charged_more_than_a_small_part_of_its_level(limit, hand, max_seats):
    assert new_level(limit, hand=hand).max_seats == max_seats
