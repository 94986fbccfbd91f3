"""Simulated time, and a network that loses, delays and repeats messages."""

import heapq
import itertools
from random import Random


class Simulator:
    def __init__(self, seed):
        self.rng = Random(seed)
        self.now = 0.0
        self.loss = 0.0
        self.delay = 0.0
        self.repeat = 0.0
        """These are the probabilities that a message is lost, very late, or delivered twice."""
        self._queue = []
        self._order = itertools.count()

    def at(self, time, call, *args):
        heapq.heappush(self._queue, (time, next(self._order), call, args))

    def after(self, seconds, call, *args):
        self.at(self.now + seconds, call, *args)

    def run_until(self, time):
        queue = self._queue
        while queue and queue[0][0] <= time:
            due, _, call, args = heapq.heappop(queue)
            if due > self.now:
                self.now = due
            call(*args)
        self.now = time

    def chance(self, probability):
        return self.rng.random() < probability

    def between(self, low, high):
        return low + (high - low) * self.rng.random()

    def latency(self):
        return self.between(0, 3) if self.chance(self.delay) else self.between(0.001, 0.03)

    def send(self, call, *args, repeatable=False):
        """Deliver a message late or never, and perhaps twice if it is `repeatable`."""
        if not self.chance(self.loss):
            self.after(self.latency(), call, *args)
        if repeatable and self.chance(self.repeat):
            self.after(self.between(0, 6), call, *args)


class Stream:
    """A watch on a growing list. It delivers the items in order, and can lag, stall or be rewound."""

    def __init__(self, sim, items, deliver, lag=0):
        self.items = items
        self.position = len(items)
        self.stalled_until = 0.0
        self.open = True
        self.is_blocked = lambda: False  # Once this is false again, the stream must be notified.
        self._sim, self._deliver = sim, deliver
        self._lag = lag
        self._scheduled = False

    def notify(self):
        if self.open and not self._scheduled and self.position < len(self.items) and not self.is_blocked():
            self._scheduled = True
            sim = self._sim
            due = sim.now + sim.latency() + sim.between(0, self._lag)
            sim.at(max(due, self.stalled_until), self._flush, len(self.items))

    def replay(self, index, stall_until):
        self.position, self.stalled_until = index + 1, stall_until
        self._deliver([self.items[index]])
        self.notify()

    def _flush(self, end):
        self._scheduled = False
        if (
            self.open
            and self._sim.now >= self.stalled_until
            and self.position < end
            and not self.is_blocked()
        ):
            batch, self.position = self.items[self.position : end], end
            self._deliver(batch)
        self.notify()
