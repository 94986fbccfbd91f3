"""Stores each member's load report in the Member's status, where any planner can read it."""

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
from vnodeslice_server.balancer.heartbeat.handoff_reports import reported_slice
from vnodeslice_server.balancer.plan.phases import AsOf, MemberEntry, is_active, is_holder
from vnodeslice_server.registry.rings import RINGS
from vnodeslice_server.storage.cache import CacheView
from vnodeslice_server.storage.entries import CacheEvent
from vnodeslice_server.storage.records import GuardedWrite

INTERVAL_SECONDS = 15


def problem_with(report: LoadReport) -> str:
    """Why the report is invalid, or "". It is only ignored: refusing the heartbeat would risk the lease."""
    if len(report.slices) > MAX_LISTED_SLICES:
        return f"spec.load.slices lists more than {MAX_LISTED_SLICES} slices"
    values = {name: getattr(report, name) for name in ("cost", "objects", "busy", "workers")}
    for number, each in enumerate(report.slices):
        values |= {f"slices[{number}].cost": each.cost, f"slices[{number}].objects": each.objects}
    bad = next((name for name, value in values.items() if not 0 <= value <= MAX_COST), None)
    return f"spec.load.{bad} must be between 0 and {MAX_COST:.0f}" if bad else ""


class LoadReports:
    """A cache observer that limits each member to one stored report in INTERVAL_SECONDS.

    The interval starts when this replica sees the member's last report, which is after it was written. A
    replica that has not seen that report writes with an old revision, and fails. So the limit holds across
    replicas.
    """

    def __init__(self, cache: CacheView) -> None:
        self._cache = cache
        self._seen_at: dict[str, float] = {}
        """When each member's last report was seen, by the Member's key."""
        self._restarted_at = -math.inf

    def restart(self, now: float) -> None:
        self._seen_at, self._restarted_at = {}, now

    def observe(self, event: CacheEvent[Any]) -> None:
        before, after = event.before, event.after
        if before is None or not isinstance(before.obj, Member):
            return
        if after is None:
            self._seen_at.pop(before.key, None)
        elif after.obj.status.load != before.obj.status.load:
            self._seen_at[after.key] = event.time

    def wanted_after(self, member: MemberEntry, now: float) -> int | None:
        """In how many seconds the member's next report will be accepted, or None if none is wanted."""
        return math.ceil(self._seconds_until_due(member, now)) if self._is_wanted(member) else None

    def has_writes(self, report: LoadReport | None, member: MemberEntry, now: float) -> bool:
        """Whether it is time to store the report, or to remove one that is no longer wanted."""
        if report is None and member.obj.status.load is None:
            return False
        if self._seconds_until_due(member, now):
            return False
        if self._is_wanted(member):
            return report is not None and not problem_with(report)
        return member.obj.status.load is not None

    def writes_for(
        self, report: LoadReport | None, member: MemberEntry, now: float, as_of: AsOf
    ) -> list[GuardedWrite]:
        if not self.has_writes(report, member, now):
            return []
        load = self._stored_form(report, member, as_of) if report and self._is_wanted(member) else None
        return [member.replaced_by(replace(member.obj, status=replace(member.obj.status, load=load)))]

    def _seconds_until_due(self, member: MemberEntry, now: float) -> float:
        seen_at = self._seen_at.get(member.key, self._restarted_at if member.obj.status.load else -math.inf)
        return max(0.0, seen_at + INTERVAL_SECONDS - now)

    def _is_wanted(self, member: MemberEntry) -> bool:
        ring = self._cache[RINGS.stored].get(member.obj.metadata.namespace, member.obj.spec.ring)
        return ring is not None and ring.obj.spec.balance_by == "Load" and is_active(member)

    def _stored_form(self, report: LoadReport, member: MemberEntry, as_of: AsOf) -> MemberLoad:
        """The report as it is stored: without slices that the member does not own in the reported epoch."""
        owned = {}
        for each in report.slices:
            vslice = reported_slice(each, member, self._cache)
            if vslice and is_holder(member, vslice.obj.status.owner):
                index = vslice.obj.spec.index
                owned[index] = SliceLoad(index=index, cost=each.cost, objects=each.objects)
        full = len(report.slices) == MAX_LISTED_SLICES
        unlisted_cost = max(0.0, report.cost - sum(each.cost for each in report.slices)) if full else 0.0
        unlisted_objects = max(0, report.objects - sum(each.objects for each in report.slices)) if full else 0
        return MemberLoad(
            time=as_of.timestamp,
            cost=round(unlisted_cost + sum(each.cost for each in owned.values()), 6),
            objects=unlisted_objects + sum(each.objects for each in owned.values()),
            busy=report.busy,
            workers=report.workers,
            slices=list(owned.values()),
            truncated=full,
        )
