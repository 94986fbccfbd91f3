"""Gives an informer that is catching up priority over reconciles.

Handlers and lists share one interpreter. Unchecked, busy handlers leave a list one buffer for each turn of
the event loop, and a dead member's keys wait for minutes. So while a list or a barrier is making progress,
reconciles start one at a time and get only a small share of the CPU. Cheap ones are charged only during a
full list, since a probe or an audit spends most of its time waiting for the server.
"""

import math

CPU_SHARE = 0.1
_MAX_WAIT_SECONDS = 3.0  # However costly they are, reconciles do not stop altogether.
_BURST_CPU_SECONDS = 0.02
_FORGET_SECONDS = 1.0
_FREE_CPU_SECONDS = 0.0005
_CHEAP_STARTS_PER_TURN = 8


class ListPriority:
    def __init__(self) -> None:
        self._debt = 0.0  # Reconciles have used so many seconds of CPU beyond their share.
        self._cpu_seconds = 0.0
        self._measured_at = -math.inf
        self._started_at = -math.inf
        self._working = False
        self._caught_up = False
        self._free = False

    @property
    def starts_per_turn(self) -> int:
        """One at a time, even cheap reconciles would spend most of their time on turns of the event loop."""
        return _CHEAP_STARTS_PER_TURN if self._free and self._debt <= -_BURST_CPU_SECONDS / 2 else 1

    def next_start(self, now: float, cpu_seconds: float, *, working: bool) -> float:
        """Return when the next reconcile may start.

        `cpu_seconds` is what the process has used apart from decoding lists. It is charged to the reconciles
        whenever one was running, so that it includes the tasks and threads that they start.
        """
        elapsed = now - self._measured_at
        if elapsed > _MAX_WAIT_SECONDS + _FORGET_SECONDS:
            self._debt, self._started_at = 0.0, now
        else:
            charged = (self._working or working) and not self._caught_up
            used = cpu_seconds - self._cpu_seconds if charged else 0.0
            debt = self._debt + used - CPU_SHARE * elapsed
            self._debt = min(max(debt, -_BURST_CPU_SECONDS), CPU_SHARE * _MAX_WAIT_SECONDS)
        self._cpu_seconds, self._measured_at, self._working = cpu_seconds, now, working
        self._caught_up = False
        return min(now + self._debt / CPU_SHARE, self._started_at + _MAX_WAIT_SECONDS)

    def caught_up(self) -> None:
        """No informer is behind, so the CPU that is used until the next one is costs nothing."""
        self._caught_up = True

    def started(self, now: float, *, full_list: bool = True) -> None:
        self._started_at, self._working = now, True
        self._free = not full_list
        self._debt -= _FREE_CPU_SECONDS if self._free else 0.0
