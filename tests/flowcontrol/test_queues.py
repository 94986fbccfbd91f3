"""One level on a simulated clock."""

import heapq
import itertools
from collections import Counter
from typing import NamedTuple

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.flowcontrol import objects
from vnodeslice_server.flowcontrol import work
from vnodeslice_server.flowcontrol.levels import EXEMPT, LevelConfiguration
from vnodeslice_server.flowcontrol.queues import Level, Refusal, Ticket
from vnodeslice_server.flowcontrol.retry_after import RetryAfter
from vnodeslice_server.flowcontrol.shuffle_sharding import flow_hash
from vnodeslice_server.flowcontrol.work import ONE_SEAT, Work


def new_level(seats, **options):
    level = Level(msgspec.convert(objects.level("test", **options), LevelConfiguration), 0)
    level.set_limit(seats, 0)
    return level


class Flow(NamedTuple):
    """Each of its threads sends a request as soon as the last has ended."""

    hash: int
    threads: int
    seconds: float = 0.1
    seats: int = 1
    begins: float = 0


def served(level, flows, until, since=0):
    """The part of the level's seat-seconds that each flow got."""
    order, got = itertools.count(), Counter()
    due = [(flow.begins, next(order), flow, None) for flow in flows for _ in range(flow.threads)]
    heapq.heapify(due)

    def started(flow, ticket):
        heapq.heappush(due, (now + flow.seconds, next(order), flow, ticket))

    while due[0][0] < until:
        now, _, flow, ended = heapq.heappop(due)
        if ended:
            level.leave(ended, now)
            got[flow] += flow.seats * flow.seconds * (now > since)
        ticket = level.arrive(flow.hash, Work(flow.seats), now)
        if ticket.started is None:
            ticket.on_start = lambda flow=flow, ticket=ticket: started(flow, ticket)
        else:
            started(flow, ticket)
        assert level.seats_in_use <= max(level.limit, *(flow.seats for flow in flows))
    return [got[flow] / ((until - since) * level.limit) for flow in flows]


def about(*parts):
    return pytest.approx(list(parts), abs=0.04)


def test_flows_that_fit_are_not_restrained():
    assert served(new_level(10, hand=1), [Flow(1, 2), Flow(2, 5)], 20) == about(0.2, 0.5)


@pytest.mark.parametrize("hand", [1, 3])
def test_flows_get_equal_shares_however_much_they_ask(hand):
    flows = [Flow(flow_hash("s", "a"), 10), Flow(flow_hash("s", "b"), 40)]
    assert served(new_level(4, queues=512, hand=hand), flows, 60) == about(0.5, 0.5)


def test_shares_are_of_time_and_not_of_requests():
    assert served(new_level(4, hand=1), [Flow(1, 8, 0.05), Flow(2, 8, 0.5)], 120) == about(0.5, 0.5)


def test_a_modest_flow_gets_all_it_asks_and_a_greedy_one_the_rest():
    modest, greedy = served(new_level(8, hand=1), [Flow(1, 2, 1), Flow(2, 30, 0.1)], 120)
    assert [modest, greedy] == about(0.25, 0.75)


def test_wide_requests_pay_for_their_seats():
    narrow, wide = served(new_level(6, hand=1), [Flow(1, 20), Flow(2, 20, seats=2)], 60)
    assert [narrow, wide] == about(wide, narrow)
    assert narrow + wide > 0.85


def test_a_request_wider_than_the_level_runs_alone_and_does_not_starve():
    level = new_level(2, hand=1)
    first, wide, later = (level.arrive(flow, Work(seats), 0) for flow, seats in ((1, 1), (2, 5), (2, 1)))
    assert (first.started, wide.started, later.started) == (0, None, None)
    level.leave(first, 1)
    assert (wide.started, later.started) == (1, None)
    level.leave(wide, 2)
    assert later.started == 2


@pytest.mark.parametrize(("threads", "least"), [(30, 0.46), (5, 1 / 3)])
def test_asking_for_little_earns_no_credit_and_using_spare_seats_no_debt(threads, least):
    """A flow with few threads is now and then not waiting when a seat comes free, and so gets less."""
    quiet, flood = Flow(1, 1), Flow(1, 30, begins=60)
    early, late, other = served(new_level(6, hand=1), [quiet, flood, Flow(2, threads)], 70, since=60)
    assert least < other < 0.54
    assert [early + late + other] == about(1)


def test_a_flood_fills_only_its_own_hand():
    level, flood, other = new_level(1, length=5), flow_hash("s", "flood"), flow_hash("s", "other")
    outcomes = [level.arrive(flood, ONE_SEAT, 0) for _ in range(30)]
    assert outcomes[1 + 4 * 5 :] == [Refusal.QUEUE_FULL] * 9
    ticket, running, now = level.arrive(other, ONE_SEAT, 0), outcomes[0], 0
    while ticket.started is None:
        now += 1
        level.leave(running, now)
        running = next((each for each in outcomes[:21] if each.started == now), None)
    assert now <= 5  # one turn of the flood's four queues


def test_a_queue_is_bounded_even_while_seats_are_free():
    level = new_level(3, hand=1, length=2)
    outcomes = [level.arrive(1, Work(2), 0) for _ in range(4)]
    assert (level.seats_in_use, outcomes[-1]) == (2, Refusal.QUEUE_FULL)


def test_a_level_without_queues_refuses_and_an_exempt_one_never_does():
    level, exempt = new_level(1, queues=0), Level(EXEMPT, 0)
    assert level.arrive(1, ONE_SEAT, 0).started == 0
    assert level.arrive(2, ONE_SEAT, 0) is Refusal.CONCURRENCY_LIMIT
    assert {exempt.arrive(1, Work(10), 0).started for _ in range(100)} == {0}


def test_a_request_that_gives_up_unblocks_those_behind_it():
    level = new_level(3, hand=1)
    _, wide, narrow = (level.arrive(1, Work(seats), 0) for seats in (1, 3, 1))
    level.leave(wide, 1)
    assert (wide.started, narrow.started) == (None, 1)


@given(st.lists(st.tuples(st.sampled_from("aaallcs"), st.integers(0, 10**6), st.integers(1, 6)), max_size=80))
def test_whatever_happens_nobody_waits_at_an_idle_level_and_no_seat_leaks(steps):
    level, tickets = new_level(4, queues=8, hand=2, length=3), []
    for now, (step, number, size) in enumerate(steps):
        if step == "a" and isinstance(ticket := level.arrive(number, Work(size), now), Ticket):
            tickets.append(ticket)
        elif step == "l" and tickets:
            level.leave(tickets.pop(number % len(tickets)), now)
        elif step == "c":
            level.configuration = new_level(0, queues=size - 1, hand=1).configuration
        elif step == "s":
            level.set_limit(size - 1, now)
        assert level.seats_in_use == sum(t.work.width for t in tickets if t.started is not None)
        assert level.demand.seats == sum(t.work.width for t in tickets)
        assert level.seats_in_use or not tickets


@pytest.mark.parametrize(
    ("limit", "hand", "widest"), [(0, 4, 1), (15, 6, 2), (22, 4, 4), (40, 8, 5), (200, 6, 10)]
)
def test_no_request_is_charged_more_than_a_small_part_of_its_level(limit, hand, widest):
    assert new_level(limit, hand=hand).widest == widest


def test_work_estimates():
    assert [work.of_list(size, 10).seats for size in (0, 100_000, 100_001, 10**9)] == [1, 1, 2, 10]
    assert work.of_write(9, 10) == ONE_SEAT
    assert work.of_write(25, 10) == Work(1, 3, pytest.approx(0.005))
    assert work.of_write(400, 10) == Work(1, 10, pytest.approx(0.02))


def test_retry_after_doubles_under_sustained_refusals_and_falls_by_one():
    advice = RetryAfter(0)
    told = [advice.refuse(tenths / 10) for tenths in range(1_000)]
    assert list(dict.fromkeys(told)) == [1, 2, 4, 8, 16, 32]
    assert [advice.refuse(now) for now in (128, 160, 191, 10_000)] == [32, 31, 30, 1]
    assert {advice.refuse(20_000 + second) for second in range(100)} == {1}
