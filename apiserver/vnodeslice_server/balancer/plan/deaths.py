"""Remembers which slices' owners have died in a row, and decides which slices a death makes suspects.

A death is the expiry of an Active Member. This memory is the planner's own, so an ordinary failover stays one
write. Only a verdict is stored, as a slice's `status.crashLoop`. `crash_loops.py` acts on the verdicts.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from vnodeslice._api.kinds import CrashLoop, SliceStatus
from vnodeslice_server.balancer.plan.failovers import ALREADY_DEAD_SHARE_OF_LEASE
from vnodeslice_server.balancer.plan.phases import MemberEntry, SliceEntry, is_active

DEATHS_TO_SUSPECT = 3
DEATHS_TO_SUSPECT_WITHOUT_RESTARTS = 6
"""Failing nodes and a rolling update also end one member after another, but not those that joined since."""
WINDOW_SECONDS = 120
"""A death continues a slice's streak if it comes within this time, plus a lease, of the slice's grant."""
FAILED_TRIALS_TO_HOLD_BACK = 2
FIRST_DELAY_SECONDS = 120
MAX_DELAY_SECONDS = 3_600
TRIAL_MARGIN_SECONDS = 5
_REMEMBERED_SECONDS = 7_200
_MAX_REMEMBERED = 16_384


@dataclass(slots=True)
class _Death:
    time: float
    joined: int
    """The revision at which the member joined."""
    latest_join: int
    """The revision of the ring's latest join before the death."""
    disproved: bool = False
    """The process has registered again, so it only lost its lease."""
    verdicts: dict[int, CrashLoop] = field(default_factory=dict)
    """The records that the member's slices get when they are taken from it, by index."""


_Streak = tuple[_Death, ...]
_ONE_DEATH_SHORT: _Streak = (_Death(0, 0, 0),) * (DEATHS_TO_SUSPECT - 1)


class Deaths:
    def __init__(self) -> None:
        self.replaced: set[str] = set()
        """The uids that current members name in `spec.replaces`."""
        self.last_passed = ""
        """The `lastOwnerUID` of the slices that last passed a trial, unless an owner has died since."""
        self._granted_at: dict[str, dict[int, float]] = {}
        """When each owner was given each of its slices, by its uid and their index."""
        self._streaks: dict[int, _Streak] = {}
        self._by_uid: dict[str, _Death] = {}
        self._latest_join = 0

    def verdict(self, vslice: SliceEntry) -> CrashLoop | None:
        """The record that the slice gets if it is to blame for its owner's death."""
        owner = vslice.obj.status.owner
        death = self._by_uid.get(owner.uid) if owner else None
        return death.verdicts.get(vslice.obj.spec.index) if death else None

    def nearly_suspected(self) -> list[int]:
        """The slices that one more death could make suspects."""
        return [
            index for index, streak in self._streaks.items() if len(_proven(streak)) >= DEATHS_TO_SUSPECT - 1
        ]

    def granted_at(self, uid: str, index: int) -> float:
        return self._granted_at[uid][index]

    def member_joined(self, member: MemberEntry) -> None:
        self._latest_join = max(self._latest_join, member.create_revision)
        if replaces := member.obj.spec.replaces:
            self.replaced.add(replaces)
            if death := self._by_uid.pop(replaces, None):
                death.disproved = True

    def member_removed(self, member: MemberEntry, slices: Mapping[int, SliceEntry], now: float) -> None:
        self.replaced.discard(member.obj.spec.replaces)
        uid, lease = member.obj.metadata.uid, member.obj.status.lease_duration_seconds
        if not is_active(member) or uid in self.replaced:
            return
        held_for = {
            index: now - granted_at
            for index, granted_at in self._granted_at.get(uid, {}).items()
            if now - granted_at >= ALREADY_DEAD_SHARE_OF_LEASE * lease
        }
        if not held_for:
            return
        death = self._remember(uid, _Death(now, member.create_revision, self._latest_join))
        window, self.last_passed = lease + WINDOW_SECONDS, ""
        tested = {index: record for index in held_for if (record := slices[index].obj.status.crash_loop)}
        if tested:
            blamed = {index: _failed(record, alone=len(tested) == 1) for index, record in tested.items()}
            trial_seconds = max(record.trial_seconds for record in tested.values())
            for index in (index for index, seconds in held_for.items() if seconds > trial_seconds):
                self._streaks.pop(index, None)  # The member had lived with it for as long as a trial takes.
        else:
            for index, seconds in held_for.items():
                earlier = _proven(self._streaks.get(index, ())) if seconds <= window else ()
                self._streaks[index] = (*earlier, death)
            blamed = _suspects({index: self._streaks[index] for index in held_for})
        for index, record in blamed.items():
            trial_seconds = _trial_seconds(min(held_for[index], window))
            # A trial that was long enough to show this death need not grow.
            trial_seconds = min(trial_seconds, record.trial_seconds or trial_seconds)
            death.verdicts[index] = replace(record, last_owner_uid=uid, trial_seconds=trial_seconds)

    def slice_changed(
        self, index: int, before: SliceStatus | None, after: SliceStatus | None, now: float
    ) -> None:
        if before and after and before.crash_loop and not after.crash_loop:
            self._record_cleared(index, before, before.crash_loop)
        if before and after and (before.owner, before.epoch) == (after.owner, after.epoch):
            return
        if before and before.owner:
            uid, window = before.owner.uid, before.owner.lease_duration_seconds + WINDOW_SECONDS
            granted_at = self._granted_at[uid].pop(index)
            if not self._granted_at[uid]:
                del self._granted_at[uid]
            if death := self._by_uid.get(uid):
                death.verdicts.pop(index, None)
            elif now - granted_at > window:
                self._streaks.pop(index, None)
        if after is None:
            self._streaks.pop(index, None)
        elif after.owner:
            self._granted_at.setdefault(after.owner.uid, {})[index] = now

    def _record_cleared(self, index: int, before: SliceStatus, record: CrashLoop) -> None:
        if before.owner and (death := self._by_uid.get(before.owner.uid)):
            death.verdicts.pop(index, None)
        if record.state == "Testing":
            self.last_passed = record.last_owner_uid
            self._streaks.pop(index, None)
        elif record.last_owner_uid not in self.replaced:
            self._streaks[index] = (
                _ONE_DEATH_SHORT  # It was freed without a trial, so it may be to blame too.
            )

    def _remember(self, uid: str, death: _Death) -> _Death:
        while self._by_uid:
            oldest_uid, oldest = next(iter(self._by_uid.items()))
            if len(self._by_uid) < _MAX_REMEMBERED and death.time - oldest.time < _REMEMBERED_SECONDS:
                break
            del self._by_uid[oldest_uid]
        self._by_uid[uid] = death
        return death


def _proven(streak: _Streak) -> _Streak:
    return tuple(death for death in streak if not death.disproved)


def _suspects(streaks: dict[int, _Streak]) -> dict[int, CrashLoop]:
    """A slice that makes its owners crash was there at every death, so only the longest streaks count."""
    longest = max(map(len, streaks.values()))
    if longest < DEATHS_TO_SUSPECT:
        return {}
    return {
        index: CrashLoop(state="Suspected", deaths=longest)
        for index, streak in streaks.items()
        if len(streak) == longest
        and (
            longest >= DEATHS_TO_SUSPECT_WITHOUT_RESTARTS
            or any(death.joined > streak[0].latest_join for death in streak)
        )
    }


def _failed(record: CrashLoop, *, alone: bool) -> CrashLoop:
    """The record of a slice after the member that was testing it has died."""
    record = replace(
        record,
        deaths=record.deaths + 1,
        failed_trials=record.failed_trials + 1,
        deaths_alone=record.deaths_alone + alone,
    )
    if record.deaths_alone < FAILED_TRIALS_TO_HOLD_BACK:
        return replace(record, state="Suspected")
    delay = min(2 * record.delay_seconds, MAX_DELAY_SECONDS) or FIRST_DELAY_SECONDS
    return replace(record, state="HeldBack", delay_seconds=delay)


def _trial_seconds(grant_to_expiry: float) -> int:
    return math.ceil(grant_to_expiry + max(grant_to_expiry, TRIAL_MARGIN_SECONDS))
