"""Indexes what the members of one ring report about themselves, so that no round reads every Member."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

from vnodeslice._api.kinds import FailingWatch, Member, MemberHealth, Report, UnopenedSlice, Watches

_T = TypeVar("_T")
_NO_PROBLEMS = MemberHealth()


@dataclass
class Problems:
    """Each dict is keyed by the uids of the members that have that problem."""

    stalled: dict[str, str] = field(default_factory=dict)
    unopened_counts: dict[str, int] = field(default_factory=dict)
    """All slices of a stalled member are counted."""
    unopened: dict[str, list[UnopenedSlice]] = field(default_factory=dict)
    failing_watches: dict[str, list[FailingWatch]] = field(default_factory=dict)
    """A member that owns no slice misses no change, so it is left out unless it is stalled."""
    failing_counts: dict[str, int] = field(default_factory=dict)
    queued: dict[str, int] = field(default_factory=dict)
    backlogged: dict[str, bool] = field(default_factory=dict)


class HealthIndex:
    def __init__(self) -> None:
        self.by_fingerprint: dict[str, dict[str, Watches]] = {}
        """What the members watch, by fingerprint and uid. Evicted members are left out."""
        self.listed_until: dict[str, float] = {}
        """When each member stopped reporting a slow list. This is infinite while it still does."""
        self.unopened_until: dict[str, float] = {}
        """The same for reporting that it is stalled, or has slices that are not open."""
        self._reports: dict[str, MemberHealth] = {}
        self._problems = Problems()
        self._outdated: dict[str, None] = {}
        """The members whose report or slices have changed since `_problems` was brought up to date."""

    def member_changed(self, before: Member | None, after: Member | None, now: float) -> None:
        """Both arguments are versions of the same Member."""
        if not (member := after or before):
            return
        uid, health = member.metadata.uid, after.status.health if after else None
        self._regroup(uid, _watches(before), _watches(after))
        if after is None:
            self.listed_until.pop(uid, None)
            self.unopened_until.pop(uid, None)
        else:
            report = health or _NO_PROBLEMS
            _note_end(self.listed_until, uid, now, lasts=report.listing)
            _note_end(self.unopened_until, uid, now, lasts=bool(report.stalled or report.unopened_count))
        if health:
            self._reports[uid], self._outdated[uid] = health, None
        elif self._reports.pop(uid, None):
            self._outdated.pop(uid, None)
            self._index(uid, _NO_PROBLEMS, 0, [])

    def slices_changed(self, uid: str) -> None:
        if uid in self._reports:
            self._outdated[uid] = None

    def problems(self, owned_counts: Mapping[str, int], owns: Callable[[str, Report], bool]) -> Problems:
        """A stored report can be 15 s old, so slices that have changed hands since are left out."""
        for uid in self._outdated:
            health = self._reports[uid]
            unopened = [each for each in health.unopened if owns(uid, each)]
            self._index(uid, health, owned_counts.get(uid, 0), unopened)
        self._outdated.clear()
        return self._problems

    def _index(self, uid: str, health: MemberHealth, owned: int, unopened: list[UnopenedSlice]) -> None:
        problems = self._problems
        count = min(owned, health.unopened_count - len(health.unopened) + len(unopened))
        _keep(problems.stalled, uid, health.stalled)
        _keep(problems.unopened_counts, uid, owned if health.stalled else count)
        _keep(problems.unopened, uid, unopened)
        _keep(problems.failing_watches, uid, health.failing_watches if owned or health.stalled else [])
        _keep(problems.failing_counts, uid, health.failing_count)
        _keep(problems.queued, uid, health.queued)
        _keep(problems.backlogged, uid, health.backlog)

    def _regroup(self, uid: str, before: Watches | None, after: Watches | None) -> None:
        if before and (after is None or after.fingerprint != before.fingerprint):
            del self.by_fingerprint[before.fingerprint][uid]
            if not self.by_fingerprint[before.fingerprint]:
                del self.by_fingerprint[before.fingerprint]
        if after:
            self.by_fingerprint.setdefault(after.fingerprint, {})[uid] = after


def _watches(member: Member | None) -> Watches | None:
    if member is None or member.status.phase == "Evicted":
        return None
    return (member.status.health and member.status.health.watches) or member.spec.watches


def _note_end(ends: dict[str, float], uid: str, now: float, *, lasts: bool) -> None:
    if lasts:
        ends[uid] = math.inf
    elif ends.get(uid) == math.inf:
        ends[uid] = now


def _keep(by_uid: dict[str, _T], uid: str, value: _T) -> None:
    if value:
        by_uid[uid] = value
    else:
        by_uid.pop(uid, None)
