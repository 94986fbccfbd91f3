"""Notices that the watch on a member's slices is behind or dead, although it is open and looks quiet.

The watch is behind if a heartbeat's answer names a later change than it has shown. It is dead if a bookmark
that it asked for has not come. Either is believed only once a heartbeat has been answered promptly, because
new connections would make an overload or an outage worse.
"""

import math

from vnodeslice._api.kinds import MIN_BOOKMARK_MILLISECONDS, HeartbeatStatus
from vnodeslice._membership.heartbeats import Renewed
from vnodeslice._membership.hedging import prompt_seconds
from vnodeslice._membership.lease import renewal_interval

_MIN_GRACE_SECONDS = 0.25
_MAX_DOUBLINGS = 4


def bookmark_seconds(lease_duration: float, wanted_interval: float = 0.0) -> float:
    """With this period, a bookmark is overdue one heartbeat after the last."""
    seconds = renewal_interval(lease_duration, wanted_interval) - prompt_seconds(lease_duration)
    return max(MIN_BOOKMARK_MILLISECONDS / 1000, seconds)


def sends_bookmarks(status: HeartbeatStatus) -> bool:
    """A server of version 0.1.0 sends neither regular bookmarks nor the version that a watch should reach."""
    return status.slices_resource_version.isdecimal()


class WatchMonitor:
    def __init__(self, lease_duration: float) -> None:
        self.heartbeat_wanted_at = -math.inf
        """A heartbeat that is sent from this time on shows whether only the watch has gone silent."""
        self._lease_duration = lease_duration
        self._period = self._next_period = bookmark_seconds(lease_duration)
        self._grace = max(_MIN_GRACE_SECONDS, prompt_seconds(lease_duration))
        self._server_sends_bookmarks = False
        self._position = self._wanted_position = 0
        self._overdue_at = self._restart_at = math.inf  # Both are infinite while no watch is open.
        self.answered_at = self._answer_overdue_at = math.inf  # These are about the latest heartbeat.
        self._restarts = 0  # This counts the restarts since a watch last delivered anything.

    def opening(self) -> float:
        """A watch is about to be opened. Return how often it should ask for a bookmark."""
        self._period = self._next_period
        return self._period

    def want_heartbeat(self, now: float) -> None:
        """The watch has delivered something that the answer to a heartbeat will say more about."""
        self.heartbeat_wanted_at = now

    def progressed(self, position: int, now: float) -> None:
        """The watch has opened, or has delivered an event or a bookmark."""
        if self._overdue_at < math.inf:
            self._restarts = 0
        if position > self._position or position >= self._wanted_position:
            self._restart_at = math.inf
        self._position = position
        self._overdue_at = now + self._period + self._grace

    def closed(self) -> None:
        self._overdue_at = self._restart_at = math.inf

    def heartbeat_answered(self, answer: Renewed, now: float) -> None:
        self._server_sends_bookmarks = sends_bookmarks(answer.status)
        self._next_period = bookmark_seconds(self._lease_duration, answer.status.interval_milliseconds / 1000)
        self.answered_at, self._answer_overdue_at = now, now + self._next_period + 2 * self._grace
        if not self._server_sends_bookmarks:
            return
        self._wanted_position = int(answer.status.slices_resource_version)
        is_open = self._overdue_at < math.inf
        if is_open and answer.prompt and (self.is_behind() or self.is_dead(answer.sent_at)):
            # The event may be on its way, or may be waiting for this member's event loop.
            self._restart_at = min(self._restart_at, now + self._grace * 2**self._restarts)

    def heartbeat_is_overdue(self, now: float) -> bool:
        return now >= self._answer_overdue_at

    def misses_changes(self) -> bool:
        """Whether no watch is open, although the last heartbeat has named a change."""
        return self._overdue_at == math.inf and self.is_behind()

    def is_behind(self) -> bool:
        return self._position < self._wanted_position

    def is_dead(self, now: float) -> bool:
        return now >= self._overdue_at

    def advance(self, now: float) -> bool:
        """Return whether to resume the watch on a new connection."""
        if self._server_sends_bookmarks and now >= self._overdue_at:
            self.heartbeat_wanted_at = max(self.heartbeat_wanted_at, self._overdue_at)
        if now < self._restart_at:
            return False
        self._restarts = min(self._restarts + 1, _MAX_DOUBLINGS)
        self.closed()
        return True

    def wake_at(self) -> float:
        waits_for_bookmark = self._server_sends_bookmarks and self.heartbeat_wanted_at < self._overdue_at
        return min(self._restart_at, self._overdue_at if waits_for_bookmark else math.inf)
