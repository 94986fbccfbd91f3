"""The seats and queues of one priority level, with fair queuing among the flows that wait for seats.

Virtual time advances at the rate at which each active queue would be served if all were served at once. A
queue's `start` is the virtual time up to which it has been served. The request with the earliest virtual
finish time is dispatched next.
"""

import enum
import math
from collections.abc import Callable
from dataclasses import dataclass, field

from vnodeslice_server.flowcontrol.borrowing import SeatDemand
from vnodeslice_server.flowcontrol.priority_levels import PriorityLevelConfiguration, SeatBounds
from vnodeslice_server.flowcontrol.retry_after import RetryAfter
from vnodeslice_server.flowcontrol.shuffle_sharding import deal
from vnodeslice_server.flowcontrol.work_estimate import MAX_SEATS, WorkEstimate

ESTIMATED_SERVICE_SECONDS = 0.003
"""The assumed duration of a request. The real duration replaces it when the request finishes."""
_MAX_SEATS_SHARE = 0.15
_NO_QUEUE = -1


class RejectReason(enum.StrEnum):
    QUEUE_FULL = "queue-full"
    CONCURRENCY_LIMIT = "concurrency-limit"
    TIME_OUT = "time-out"
    CANCELLED = "cancelled"


def _no_op() -> None:
    pass


@dataclass(eq=False, slots=True)
class FlowRequest:
    """A request that is queued or executing."""

    work: WorkEstimate
    queue: int
    virtual_arrival: float
    started: float | None = None
    on_start: Callable[[], None] = _no_op
    """Called when a queued request is dispatched. It must not call back into the QueueSet."""


@dataclass(slots=True)
class _Queue:
    start: float
    waiting: dict[FlowRequest, None] = field(default_factory=dict)
    waiting_work: float = 0.0
    running: int = 0


class QueueSet:
    def __init__(self, configuration: PriorityLevelConfiguration, now: float) -> None:
        self.configuration = configuration
        self.bounds = SeatBounds(0, 0, 0)
        self.limit = 0
        self.seats_in_use = 0
        self.demand = SeatDemand(now)
        self.retry_after = RetryAfter(now)
        self._queues: dict[int, _Queue] = {}
        """Only the active queues. An idle queue earns no credit, so it has no state to keep."""
        self._waiting = 0
        self._virtual_time = 0.0
        self._advanced = now
        self._arrivals = 0
        self._last_served = 0

    @property
    def max_seats(self) -> int:
        """The most seats that one request is charged, so that no flow can take the whole level.

        This follows the current limit instead of the nominal one. Otherwise borrowed seats would let dozens
        of large lists share the one event loop.
        """
        if (queuing := self.configuration.queuing) is None:
            return MAX_SEATS
        seats = min(math.ceil(_MAX_SEATS_SHARE * self.limit), self.limit // queuing.hand_size)
        return max(1, min(seats, MAX_SEATS))

    def set_limit(self, limit: int, now: float) -> None:
        self._advance(now)
        self.limit = limit
        self._dispatch(now)

    def start_request(self, flow: int, work: WorkEstimate, now: float) -> FlowRequest | RejectReason:
        """Dispatch, queue or reject a request. Unless it is rejected, `finish_request` must follow."""
        self._advance(now)
        if (queuing := self.configuration.queuing) is None:
            if not self._fits(work):
                # Record the demand, or a level that has lent its seats would never reclaim them.
                self.demand.change(work.width, now)
                self.demand.change(-work.width, now)
                return RejectReason.CONCURRENCY_LIMIT
            index = _NO_QUEUE
        else:
            index = self._shortest(deal(flow, queuing.queues, queuing.hand_size))
            if index in self._queues and len(self._queues[index].waiting) >= queuing.queue_length_limit:
                return RejectReason.QUEUE_FULL
        queue = self._queues.get(index) or self._queues.setdefault(index, _Queue(self._virtual_time))
        self._align_virtual_start(queue)
        request = FlowRequest(work, index, self._virtual_time)
        self.demand.change(work.width, now)
        if index == _NO_QUEUE or (not self._waiting and self._fits(work)):
            self._start(request, queue, now)
        else:
            queue.waiting[request] = None
            queue.waiting_work += work.seat_seconds(ESTIMATED_SERVICE_SECONDS)
            self._waiting += 1
            self._dispatch(now)
        return request

    def finish_request(self, request: FlowRequest, now: float) -> None:
        """Remove a request that has finished, additional latency included, or that has stopped waiting."""
        self._advance(now)
        queue, work = self._queues[request.queue], request.work
        if request.started is None:
            self._dequeue(request, queue)
        else:
            duration = max(0, now - request.started - work.additional_latency)
            queue.start += work.seats * (duration - ESTIMATED_SERVICE_SECONDS)
            queue.running -= 1
            self.seats_in_use -= work.width
        self.demand.change(-work.width, now)
        if not queue.running and not queue.waiting:
            del self._queues[request.queue]
        self._dispatch(now)

    def _advance(self, now: float) -> None:
        if self._queues:
            served = min(self.demand.seats, max(1, self.limit))
            self._virtual_time += (now - self._advanced) * served / len(self._queues)
        else:
            self._virtual_time = 0.0  # Resetting it keeps the float small, and therefore precise.
        self._advanced = now

    def _align_virtual_start(self, queue: _Queue) -> None:
        """Do not penalize a flow for having used spare seats.

        Such a flow runs ahead of virtual time. If that counted against it, a later flood would starve it.
        """
        if not self._waiting:
            self._virtual_time = max(self._virtual_time, queue.start)
        elif not queue.waiting:
            queue.start = max(queue.start, min(each.start for each in self._queues.values() if each.waiting))

    def _fits(self, work: WorkEstimate) -> bool:
        """A request that needs more seats than the level has may execute, but only alone."""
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
            request = min(
                (next(iter(queue.waiting)) for queue in self._queues.values() if queue.waiting),
                key=self._rank,
            )
            if not self._fits(request.work):
                return  # No other request may overtake it, or a wide request would starve.
            self._dequeue(request, self._queues[request.queue])
            self._start(request, self._queues[request.queue], now)
            request.on_start()

    def _rank(self, head: FlowRequest) -> tuple[float, bool, int]:
        """Order requests by virtual finish time. Ties go round-robin among the queues."""
        start = max(self._queues[head.queue].start, head.virtual_arrival)
        return (
            start + head.work.seat_seconds(ESTIMATED_SERVICE_SECONDS),
            head.queue <= self._last_served,
            head.queue,
        )

    def _dequeue(self, request: FlowRequest, queue: _Queue) -> None:
        del queue.waiting[request]
        left = queue.waiting_work - request.work.seat_seconds(ESTIMATED_SERVICE_SECONDS)
        queue.waiting_work = left if queue.waiting else 0.0
        self._waiting -= 1

    def _start(self, request: FlowRequest, queue: _Queue, now: float) -> None:
        queue.start = max(queue.start, request.virtual_arrival) + request.work.seat_seconds(
            ESTIMATED_SERVICE_SECONDS
        )
        queue.running += 1
        self.seats_in_use += request.work.width
        self._last_served = request.queue
        request.started = now
