"""One priority level at work: its seats, and fair queuing among the flows that wait for them.

Virtual time runs as fast as each active queue would be served if all were served at once. A queue's
`start` is the virtual time up to which it has been served. The request that would finish first goes next.
"""

import enum
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache

from vnodeslice_server.flowcontrol.borrowing import Demand
from vnodeslice_server.flowcontrol.levels import Bounds, LevelConfiguration
from vnodeslice_server.flowcontrol.retry_after import RetryAfter
from vnodeslice_server.flowcontrol.shuffle_sharding import deal
from vnodeslice_server.flowcontrol.work import MAX_SEATS, Work

GUESS_SECONDS = 0.003
"""What a request is taken to last until it has ended."""
_WIDEST_SHARE = 0.15
_NO_QUEUE = -1
_dealt = lru_cache(maxsize=1_024)(deal)


class Refusal(enum.StrEnum):
    QUEUE_FULL = "queue-full"
    CONCURRENCY_LIMIT = "concurrency-limit"
    TIME_OUT = "time-out"
    CANCELLED = "cancelled"


def _nothing() -> None:
    pass


@dataclass(eq=False, slots=True)
class Ticket:
    """A request that waits or runs."""

    work: Work
    queue: int
    virtual_arrival: float
    started: float | None = None
    on_start: Callable[[], None] = _nothing
    """Called if it starts after having waited. It must not call back into the level."""


@dataclass(slots=True)
class _Queue:
    start: float
    waiting: dict[Ticket, None] = field(default_factory=dict)
    waiting_work: float = 0.0
    running: int = 0


class Level:
    def __init__(self, configuration: LevelConfiguration, now: float) -> None:
        self.configuration = configuration
        self.bounds = Bounds(0, 0, 0)
        self.limit = 0
        self.seats_in_use = 0
        self.demand = Demand(now)
        self.retry_after = RetryAfter(now)
        self._queues: dict[int, _Queue] = {}
        """Only the active ones. An idle queue earns no credit, so there is nothing to remember of it."""
        self._waiting = 0
        self._virtual_time = 0.0
        self._advanced = now
        self._arrivals = 0
        self._last_served = 0

    @property
    def widest(self) -> int:
        """The most seats that one request is charged, so that no flow can take the whole level.

        It goes by the present limit and not the nominal one, or borrowed seats would let dozens of big
        lists share the one event loop.
        """
        if (queuing := self.configuration.queuing) is None:
            return MAX_SEATS
        seats = min(math.ceil(_WIDEST_SHARE * self.limit), self.limit // queuing.hand_size)
        return max(1, min(seats, MAX_SEATS))

    def set_limit(self, limit: int, now: float) -> None:
        self._advance(now)
        self.limit = limit
        self._dispatch(now)

    def arrive(self, flow: int, work: Work, now: float) -> Ticket | Refusal:
        """A ticket that has not `started` waits. Every ticket must `leave`."""
        self._advance(now)
        if (queuing := self.configuration.queuing) is None:
            if not self._fits(work):
                self.demand.change(work.width, now)  # or a level that has lent seats would never ask back
                self.demand.change(-work.width, now)
                return Refusal.CONCURRENCY_LIMIT
            index = _NO_QUEUE
        else:
            index = self._shortest(_dealt(flow, queuing.queues, queuing.hand_size))
            if index in self._queues and len(self._queues[index].waiting) >= queuing.queue_length_limit:
                return Refusal.QUEUE_FULL
        queue = self._queues.get(index) or self._queues.setdefault(index, _Queue(self._virtual_time))
        self._level_with_others(queue)
        ticket = Ticket(work, index, self._virtual_time)
        self.demand.change(work.width, now)
        if index == _NO_QUEUE or (not self._waiting and self._fits(work)):
            self._start(ticket, queue, now)
        else:
            queue.waiting[ticket] = None
            queue.waiting_work += work.seat_seconds(GUESS_SECONDS)
            self._waiting += 1
            self._dispatch(now)
        return ticket

    def leave(self, ticket: Ticket, now: float) -> None:
        """The request has ended and lingered, or has given up waiting."""
        self._advance(now)
        queue, work = self._queues[ticket.queue], ticket.work
        if ticket.started is None:
            self._unqueue(ticket, queue)
        else:
            lasted = max(0, now - ticket.started - work.linger_seconds)
            queue.start += work.seats * (lasted - GUESS_SECONDS)
            queue.running -= 1
            self.seats_in_use -= work.width
        self.demand.change(-work.width, now)
        if not queue.running and not queue.waiting:
            del self._queues[ticket.queue]
        self._dispatch(now)

    def _advance(self, now: float) -> None:
        if self._queues:
            served = min(self.demand.seats, max(1, self.limit))
            self._virtual_time += (now - self._advanced) * served / len(self._queues)
        else:
            self._virtual_time = 0.0  # which keeps it small, and so precise
        self._advanced = now

    def _level_with_others(self, queue: _Queue) -> None:
        """A flow that uses seats which nobody wants runs ahead of virtual time. That must be no debt, or a
        flood that came later would starve it."""
        if not self._waiting:
            self._virtual_time = max(self._virtual_time, queue.start)
        elif not queue.waiting:
            queue.start = max(queue.start, min(each.start for each in self._queues.values() if each.waiting))

    def _fits(self, work: Work) -> bool:
        """A request that is wider than the level runs alone."""
        return (
            self.seats_in_use + work.width <= self.limit or not self.seats_in_use or self.configuration.exempt
        )

    def _shortest(self, hand: list[int]) -> int:
        self._arrivals += 1
        first = self._arrivals % len(hand)
        if not self._waiting:
            return hand[first]
        return min(
            hand[first:] + hand[:first],
            key=lambda index: self._queues[index].waiting_work if index in self._queues else 0.0,
        )

    def _dispatch(self, now: float) -> None:
        while self._waiting:
            ticket = min(
                (next(iter(queue.waiting)) for queue in self._queues.values() if queue.waiting),
                key=self._rank,
            )
            if not self._fits(ticket.work):
                return  # and nothing overtakes it, or a wide request would starve
            self._unqueue(ticket, self._queues[ticket.queue])
            self._start(ticket, self._queues[ticket.queue], now)
            ticket.on_start()

    def _rank(self, head: Ticket) -> tuple[float, bool, int]:
        """Its virtual finish; among equals, the queues take turns."""
        start = max(self._queues[head.queue].start, head.virtual_arrival)
        return start + head.work.seat_seconds(GUESS_SECONDS), head.queue <= self._last_served, head.queue

    def _unqueue(self, ticket: Ticket, queue: _Queue) -> None:
        del queue.waiting[ticket]
        left = queue.waiting_work - ticket.work.seat_seconds(GUESS_SECONDS)
        queue.waiting_work = left if queue.waiting else 0.0
        self._waiting -= 1

    def _start(self, ticket: Ticket, queue: _Queue, now: float) -> None:
        queue.start = max(queue.start, ticket.virtual_arrival) + ticket.work.seat_seconds(GUESS_SECONDS)
        queue.running += 1
        self.seats_in_use += ticket.work.width
        self._last_served = ticket.queue
        ticket.started = now
