"""Logs what the member owns and why it waits, without a line for every slice or every retry."""

import logging
import math
from collections import Counter

from vnodeslice._kube.errors import printable
from vnodeslice._logging import RateLimitedWarning
from vnodeslice._membership import actions
from vnodeslice._membership.actions import Notification, State
from vnodeslice._membership.gate import LEASE_NOT_RENEWED
from vnodeslice._membership.state_machine import MemberStateMachine

log = logging.getLogger("vnodeslice")

_SUMMARY_SECONDS = 1.0
_SLOW_BARRIER_SECONDS = 5.0


class StatusLog:
    def __init__(self, machine: MemberStateMachine) -> None:
        self.waiting = RateLimitedWarning()
        """This says what the member is waiting for in order to join or to leave."""
        self._machine = machine
        self._changes: Counter[str] = Counter()
        self._summarized_at = -math.inf
        self._lease_warning = RateLimitedWarning()
        self._barrier_warning = RateLimitedWarning()
        self._idle_warning = RateLimitedWarning()
        self._difference_warning = RateLimitedWarning()
        self._idle_since = math.inf

    def observe(self, notification: Notification) -> None:
        match notification:
            case actions.SliceOpened(ownership):
                self._changes["opened"] += 1
                log.debug("Opened slice %s with token %d", ownership.slice, ownership.epoch)
            case actions.SliceClosed(ownership):
                self._changes[f"closed because {ownership.closed_because}"] += 1
                log.debug("Closed slice %s: %s", ownership.slice, ownership.closed_because)
            case actions.SliceReleased(ownership):
                log.debug("Released slice %s", ownership.slice)
            case actions.AskedToLeave(why):
                log.info(
                    "Leaving the ring, as %s: handing over %d slices", why, len(self._machine.gate.owned)
                )
            case actions.Retrying(message):
                self.waiting.warn(message)
            case actions.StateChanged(old, new):
                self._log_transition(old, new)

    def summarize(self, now: float) -> None:
        if now - self._summarized_at < _SUMMARY_SECONDS:
            return
        self._summarized_at = now
        machine, slices = self._machine, self._machine.slices
        if self._changes:
            changes = ", ".join(f"{number} {what}" for what, number in self._changes.items())
            log.info("Working on %d of %d slices (%s)", machine.gate.open_count, slices.spec.slices, changes)
            self._changes.clear()
        if machine.registered and not machine.gate.in_time(now):
            self._lease_warning.warn(f"Work is paused: {LEASE_NOT_RENEWED}")
        else:
            self._lease_warning.clear("Work resumes: the lease is renewed" if machine.registered else "")
        if machine.members_differ and machine.registered:
            self._difference_warning.warn(f"The ring's members differ: {printable(machine.members_differ)}")
        else:
            self._difference_warning.clear("The ring's members agree again" if machine.registered else "")
        lagging = slices.barrier.lagging(granted_before=now - _SLOW_BARRIER_SECONDS)
        if names := dict.fromkeys(store.status.name for _, store in lagging):
            self._barrier_warning.warn(f"Slices are waiting for the caches of {', '.join(names)}")
        else:
            self._barrier_warning.clear()
        idle = machine.state is State.ACTIVE and not slices.observed
        self._idle_since = min(self._idle_since, now) if idle else math.inf
        if now - self._idle_since < _SLOW_BARRIER_SECONDS + 5 * slices.spec.settle_seconds:
            self._idle_warning.clear()
        elif not self._idle_warning.text:
            self._idle_warning.warn(
                "Waiting for slices: the ring has given this member none. The ring may be paused or have "
                "more members than slices, or this member may have weight 0 or be backed off"
            )

    def _log_transition(self, old: State, new: State) -> None:
        machine = self._machine
        if old is State.CHECKING or new is State.ACTIVE:
            self.waiting.clear()
        if new is State.ACTIVE:
            ring = f"{machine.namespace}/{machine.config.spec.ring}"
            log.info("Joined the ring %s as %s", ring, machine.member.name)
        elif new is State.EXPIRED:
            name = machine.member.name
            log.warning("The Member %s is gone or evicted: stopping all work in order to join again", name)
        elif old is State.RELEASING and new is State.LEFT and not machine.gate.working:
            log.info("Left the ring")
