"""Finds the slice that makes its owners crash, by testing all suspects on one member, and then halves.

`deaths.py` decides which slices are suspects. They are left out of balancing until their record is cleared.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator

from vnodeslice._api.kinds import CrashLoop
from vnodeslice_server.balancer.plan import phases
from vnodeslice_server.balancer.plan.deaths import TRIAL_MARGIN_SECONDS
from vnodeslice_server.balancer.plan.phases import AsOf, MemberEntry, SliceEntry, is_active
from vnodeslice_server.balancer.plan.view import RingView
from vnodeslice_server.storage.records import GuardedWrite


class CrashLoops:
    """Plans one round for the slices that have a crash loop record."""

    def __init__(self, view: RingView, now: float, as_of: AsOf, due: Callable[[float], bool]) -> None:
        """`due` tells whether a time has come, and otherwise asks for another round by then."""
        self._view, self._now, self._as_of, self._due = view, now, as_of, due
        self._records = {
            index: record
            for index, vslice in view.crash_loops.items()
            if (record := vslice.obj.status.crash_loop)
        }
        self.testers = Counter(
            owner.uid for vslice in view.crash_loops.values() if (owner := vslice.obj.status.owner)
        )
        """How many slices are being tested on each member, by its uid."""

    def writes(self) -> Iterator[GuardedWrite]:
        view = self._view
        if cleared := self._cleared():
            yield from (phases.clear_crash_loop(view.slices[index]) for index in cleared)
        elif not self._records or (view.starts_without_owners() and not self._due(view.settled_at())):
            return  # After an outage the members return one by one, and show that they did not crash.
        elif untried := self._untried():
            yield from self._test_untried(untried)
        elif not self.testers and (indexes := self._next_to_test()):
            seconds = max(self._records[index].trial_seconds for index in indexes)
            yield from self._start_trial(indexes, self._choose_tester(seconds))

    def _cleared(self) -> list[int]:
        view = self._view
        # A failed trial explains the earlier death that made its slices suspects.
        explained = {
            record.last_owner_uid
            for index, record in self._records.items()
            if record.state == "Testing" and view.deaths.verdict(view.slices[index])
        }
        return [
            index
            for index, record in self._records.items()
            if record.last_owner_uid in view.deaths.replaced
            or (record.state == "Suspected" and record.last_owner_uid in explained)
            or (record.state == "Testing" and self._has_passed(view.slices[index], record))
        ]

    def _has_passed(self, vslice: SliceEntry, record: CrashLoop) -> bool:
        view, owner = self._view, vslice.obj.status.owner
        if owner is None or not is_active(view.live_member(owner)):
            return False
        granted_at = view.deaths.granted_at(owner.uid, vslice.obj.spec.index)
        opened_at = max(granted_at, view.health.unopened_until.get(owner.uid, -math.inf))
        seconds = max(record.trial_seconds, owner.lease_duration_seconds + TRIAL_MARGIN_SECONDS)
        return self._due(opened_at + seconds)

    def _untried(self) -> list[int]:
        records = sorted(self._records.items())
        return [
            index for index, record in records if record.state == "Suspected" and not record.failed_trials
        ]

    def _test_untried(self, untried: list[int]) -> Iterator[GuardedWrite]:
        """The deaths may have had another cause, so new suspects are tested together, and at once."""
        running = [record for record in self._records.values() if record.state == "Testing"]
        if not running:
            yield from self._start_trial(untried, self._choose_tester(0))
        elif not any(record.failed_trials for record in running):
            tester = self._view.members.get(next(iter(self.testers)))
            yield from self._start_trial(untried, tester if is_active(tester) else None)

    def _next_to_test(self) -> list[int]:
        """Suspects go before slices that are held back, because most of them are not to blame."""
        records = self._records
        groups: dict[str, list[int]] = {}
        for index, record in sorted(records.items()):
            if record.state == "Suspected":
                groups.setdefault(record.last_owner_uid, []).append(index)
        if groups:
            # Each group holds the cause of one death. Finishing the smallest first ensures progress.
            suspects = min(groups.values(), key=len)
            if (passed := self._view.deaths.last_passed) and passed not in groups:
                # A whole group has passed, so the cause may have been fixed for all of them.
                suspects = [index for group in sorted(groups.values(), key=len) for index in group]
            return suspects[: max(1, len(suspects) // 2)]
        if not records:
            return []
        index = min(records, key=self._held_back_until)
        return [index] if self._due(self._held_back_until(index)) else []

    def _held_back_until(self, index: int) -> float:
        """Time without members does not count, or a lone replica would restart only to be crashed again."""
        since = max(self._view.recorded_at[index], self._view.has_members_since)
        return since + self._records[index].delay_seconds

    def _start_trial(self, indexes: list[int], tester: MemberEntry | None) -> Iterator[GuardedWrite]:
        if tester is not None:
            uid = tester.obj.metadata.uid
            indexes = indexes[: max(0, self._room(uid))]
            self.testers[uid] += len(indexes)
            yield from (
                phases.start_trial(self._view.slices[index], tester, self._as_of) for index in indexes
            )

    def _choose_tester(self, trial_seconds: int) -> MemberEntry | None:
        """The newest healthy member has the least to lose, and is usually the one that has just restarted."""
        view, problems = self._view, self._view.problems()
        eligible = [uid for uid, weight in view.weights.items() if weight]
        at_risk = self._at_risk(eligible, trial_seconds) if trial_seconds else set()

        def rank(uid: str) -> tuple[bool, int]:
            backed_off = uid in view.backoffs and view.backoffs[uid].until > self._now
            unwell = (
                uid in problems.stalled or uid in problems.unopened_counts or uid in problems.failing_watches
            )
            return not (backed_off or unwell), view.members[uid].create_revision

        best = max(
            (uid for uid in eligible if uid not in at_risk and self._room(uid) > 0), key=rank, default=""
        )
        return view.members.get(best)

    def _at_risk(self, eligible: list[str], trial_seconds: int) -> set[str]:
        """The members that another slice may be about to crash, for which a trial would get the blame."""
        view, uids = self._view, set[str]()
        for index in view.deaths.nearly_suspected():
            if index in self._records:
                continue
            status = view.slices[index].obj.status
            if status.target:
                uids.add(status.target.uid)
            if status.owner and view.live_member(status.owner):
                if not self._due(view.deaths.granted_at(status.owner.uid, index) + trial_seconds):
                    uids.add(status.owner.uid)
            elif len(eligible) == 1:
                uids.update(eligible)
        return uids

    def _room(self, uid: str) -> int:
        view = self._view
        if view.spec.max_slices_per_member is None:
            return view.spec.slices
        return (
            view.spec.max_slices_per_member - view.owned_counts.get(uid, 0) - view.targeted_counts.get(uid, 0)
        )
