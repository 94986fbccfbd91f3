"""Takes members' load reports into their status, where any planner finds them."""

import math
from typing import Any

from msgspec.structs import replace

from vnodeslice._api.kinds import (
    MAX_COST,
    MAX_LISTED_SLICES,
    LoadReport,
    Member,
    MemberLoad,
    SliceLoad,
)
from vnodeslice_server.balancer.phases import MemberEntry, Moment, is_holder, may_receive
from vnodeslice_server.balancer.reports import reported_slice
from vnodeslice_server.registry.rings import RINGS
from vnodeslice_server.storage.cache import Cache
from vnodeslice_server.storage.entries import Event
from vnodeslice_server.storage.records import Write

INTERVAL_SECONDS = 15


def problem_with(report: LoadReport) -> str:
    """Why the report is to be ignored, or "". Refusing its heartbeat would put the lease at risk."""
    if len(report.slices) > MAX_LISTED_SLICES:
        return f"spec.load.slices lists more than {MAX_LISTED_SLICES} slices"
    figures = {name: getattr(report, name) for name in ("cost", "objects", "busy", "workers")}
    for number, each in enumerate(report.slices):
        figures |= {f"slices[{number}].cost": each.cost, f"slices[{number}].objects": each.objects}
    bad = next((name for name, value in figures.items() if not 0 <= value <= MAX_COST), None)
    return f"spec.load.{bad} must be between 0 and {MAX_COST:.0f}" if bad else ""


class LoadReports:
    """An observer of the cache.

    The interval counts from when this replica saw the member's last report. That is after it was written,
    and a replica that has not seen it yet compares an old revision. So it holds across replicas.
    """

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._seen_at: dict[str, float] = {}  # by key
        self._restarted_at = -math.inf

    def restart(self, now: float) -> None:
        self._seen_at, self._restarted_at = {}, now

    def observe(self, event: Event[Any]) -> None:
        before, after = event.before, event.after
        if before is None or not isinstance(before.obj, Member):
            return
        if after is None:
            self._seen_at.pop(before.key, None)
        elif after.obj.status.load != before.obj.status.load:
            self._seen_at[after.key] = event.time

    def wanted_after(self, member: MemberEntry, now: float) -> int | None:
        """In how many seconds the member's next report will be taken, if any will."""
        return math.ceil(self._wait(member, now)) if self._is_wanted(member) else None

    def has_writes(self, report: LoadReport | None, member: MemberEntry, now: float) -> bool:
        """Whether it is time to store the report, or to remove one that is no longer wanted."""
        if report is None and member.obj.status.load is None:
            return False
        if self._wait(member, now):
            return False
        if self._is_wanted(member):
            return report is not None and not problem_with(report)
        return member.obj.status.load is not None

    def writes_for(
        self, report: LoadReport | None, member: MemberEntry, now: float, at: Moment
    ) -> list[Write]:
        if not self.has_writes(report, member, now):
            return []
        load = self._stored_form(report, member, at) if report and self._is_wanted(member) else None
        return [member.replaced_by(replace(member.obj, status=replace(member.obj.status, load=load)))]

    def _wait(self, member: MemberEntry, now: float) -> float:
        seen_at = self._seen_at.get(member.key, self._restarted_at if member.obj.status.load else -math.inf)
        return max(0.0, seen_at + INTERVAL_SECONDS - now)

    def _is_wanted(self, member: MemberEntry) -> bool:
        ring = self._cache[RINGS.stored].get(member.obj.metadata.namespace, member.obj.spec.ring)
        return ring is not None and ring.obj.spec.balance_by == "Load" and may_receive(member)

    def _stored_form(self, report: LoadReport, member: MemberEntry, at: Moment) -> MemberLoad:
        """Without the slices that the member does not own in the epoch that it names."""
        owned = {}
        for each in report.slices:
            piece = reported_slice(each, member, self._cache)
            if piece and is_holder(member, piece.obj.status.owner):
                index = piece.obj.spec.index
                owned[index] = SliceLoad(index=index, cost=each.cost, objects=each.objects)
        full = len(report.slices) == MAX_LISTED_SLICES
        unlisted_cost = max(0.0, report.cost - sum(each.cost for each in report.slices)) if full else 0.0
        unlisted_objects = max(0, report.objects - sum(each.objects for each in report.slices)) if full else 0
        return MemberLoad(
            time=at.timestamp,
            cost=round(unlisted_cost + sum(each.cost for each in owned.values()), 6),
            objects=unlisted_objects + sum(each.objects for each in owned.values()),
            busy=report.busy,
            workers=report.workers,
            slices=list(owned.values()),
            truncated=full,
        )
