"""A busy server stalls, so that all members hedge at once. Their hedges must not make an overload of it."""

from collections import deque
from random import Random

import pytest
from msgspec.structs import replace

from tests.simulation.simulator import Simulator
from tests.support.slices import ME, RENEWED, lease
from vnodeslice import Unreachable
from vnodeslice._membership.heartbeats import Attempt, HeartbeatScheduler
from vnodeslice._membership.hedging import MAX_HEDGES, HeartbeatHedging
from vnodeslice_server.balancer.heartbeat.steps import max_hedges

_CAPACITY = 300  # So many heartbeats a second pass through kube-apiserver on two cores.
_HEDGE_COST, _CANCELLED_COST = 2, 0.25  # A hedge needs a new connection. A cancelled request is skipped.
_SCALE = 10  # Each simulated member stands for so many.
_STALL_AT = 10


class StalledServer:
    """Serves the heartbeats of members with 10 s leases one at a time, in their order."""

    def __init__(self, members, stall_seconds):
        self.late_renewals = 0
        self._sim, self._resumes_at = Simulator(0), _STALL_AT + stall_seconds
        self._status = replace(RENEWED, max_hedges=max_hedges(members, 10))
        self._queue, self._awaited, self._poll_at = deque(), set(), {}
        for number in range(0, members, _SCALE):
            scheduler = HeartbeatScheduler(ME, lease(10), Random(number))
            scheduler.renew_at = 2.4 * number / members
            self._poll(scheduler)
        self._sim.run_until(60)

    def _poll(self, scheduler, due=None):
        if due in (None, self._poll_at.get(scheduler)):
            while isinstance(step := scheduler.poll(self._sim.now, suspended=False), Attempt):
                self._awaited.add(step)
                self._sim.after(step.timeout, self._finish, scheduler, step, Unreachable())
                self._queue.append((scheduler, step))
                if len(self._queue) == 1:
                    self._serve()
            self._poll_at[scheduler] = step
            self._sim.at(step, self._poll, scheduler, step)

    def _serve(self):
        attempt = self._queue[0][1]
        cost = (_HEDGE_COST if attempt.is_hedge else 1) * (1 if attempt in self._awaited else _CANCELLED_COST)
        start = self._resumes_at if _STALL_AT <= self._sim.now < self._resumes_at else self._sim.now
        self._sim.at(start + cost * _SCALE / _CAPACITY, self._served)

    def _served(self):
        scheduler, attempt = self._queue.popleft()
        if self._queue:
            self._serve()
        self._finish(scheduler, attempt, self._status)

    def _finish(self, scheduler, attempt, outcome):
        if attempt in self._awaited:
            late = self._sim.now >= scheduler.lease.stop_at
            self.late_renewals += bool(scheduler.finish(attempt, outcome, self._sim.now) and late)
            self._awaited -= {attempt, *scheduler.take_needless()}
            self._poll(scheduler)


@pytest.mark.parametrize(("members", "seconds"), [(100, 3), (300, 3), (450, 3), (570, 3)])
def test_no_member_pauses_after_a_stall(members, seconds):
    assert StalledServer(members, seconds).late_renewals == 0


@pytest.mark.parametrize(
    "removal",
    [
        (HeartbeatScheduler, "take_needless", lambda self: []),
        (HeartbeatHedging, "limit", lambda self, now: MAX_HEDGES),
    ],
    ids=["hedges behind an answer are cancelled", "the server limits hedges"],
)
def test_members_pause_after_a_stall_unless(monkeypatch, removal):
    monkeypatch.setattr(*removal)
    assert StalledServer(450, 3).late_renewals > 0
