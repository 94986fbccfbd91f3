"""Decides when a member's load and health reports are stored in its status, for any planner to read."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from msgspec.structs import replace

from vnodeslice._api.kinds import HeartbeatSpec, Member, MemberHealth
from vnodeslice_server.balancer.heartbeat.health_reports import ALL_IS_WELL, shortened, stored_health
from vnodeslice_server.balancer.heartbeat.load_reports import problem_with, stored_load
from vnodeslice_server.balancer.plan.phases import AsOf, MemberEntry, is_active
from vnodeslice_server.registry.rings import RINGS
from vnodeslice_server.storage.cache import CacheView
from vnodeslice_server.storage.entries import CacheEvent
from vnodeslice_server.storage.records import GuardedWrite

INTERVAL_SECONDS = 15
_SHORT_LOAD_SLICES = 32
_WAIT_FOR_LOAD_SECONDS = 3
"""A member sends its load about a second after it is due, so a health report waits to share that write."""


class _LastWrite(NamedTuple):
    seen_at: float
    changed_health: bool = False


class MemberReports:
    """A cache observer that limits each member to one write in INTERVAL_SECONDS, for both kinds of report.

    The interval starts when this replica sees the member's last report, which is after it was written. A
    replica that has not seen that report writes with an old revision, and fails. So the limit holds across
    replicas. One write stores both reports of a heartbeat. Reports that come separately take turns.
    """

    def __init__(
        self, cache: CacheView, has_spare_bytes: Callable[[str], bool] = lambda namespace: True
    ) -> None:
        self._cache = cache
        self._has_spare_bytes = has_spare_bytes
        """Past a budget for object bytes, reports are stored without their long lists."""
        self._last_writes: dict[str, _LastWrite] = {}
        """By the Member's key."""
        self._health_waits: set[str] = set()
        """The keys of the Members whose latest health report here differed from the stored one."""
        self._restarted_at = -math.inf

    def restart(self, now: float) -> None:
        self._last_writes, self._health_waits, self._restarted_at = {}, set(), now

    def observe(self, event: CacheEvent[Any]) -> None:
        before, after = event.before, event.after
        if before is None or not isinstance(before.obj, Member):
            return
        changed_health = after is None or after.obj.status.health != before.obj.status.health
        if changed_health:
            self._health_waits.discard(before.key)
        if after is None:
            self._last_writes.pop(before.key, None)
        elif changed_health or after.obj.status.load != before.obj.status.load:
            self._last_writes[after.key] = _LastWrite(event.time, changed_health)

    def load_wanted_after(self, member: MemberEntry, now: float) -> int | None:
        """In how many seconds the member's next load report will be accepted, or None if none is wanted."""
        if not self._load_is_wanted(member):
            return None
        return math.ceil(max(0.0, self._last_write(member).seen_at + INTERVAL_SECONDS - now))

    def has_writes(self, spec: HeartbeatSpec, member: MemberEntry, now: float) -> bool:
        """Whether it is time to store a report, or to remove a load that is no longer wanted."""
        status, last = member.obj.status, self._last_write(member)
        health_differs = spec.health is not None and spec.health != (status.health or ALL_IS_WELL)
        if health_differs and member.key in self._last_writes:
            self._health_waits.add(member.key)
        elif spec.health is not None:
            self._health_waits.discard(member.key)
        overdue = now - (last.seen_at + INTERVAL_SECONDS)
        if overdue < 0 or not (health_differs or spec.load or status.load):
            return False
        if self._changes_load(spec, member):
            is_health_s_turn = member.key in self._health_waits and not last.changed_health
            return spec.health is not None or not is_health_s_turn or overdue >= INTERVAL_SECONDS
        if spec.health is None or (overdue < _WAIT_FOR_LOAD_SECONDS and self._load_is_wanted(member)):
            return False
        return self._stored_health(spec.health, member) != status.health

    def writes_for(
        self, spec: HeartbeatSpec, member: MemberEntry, now: float, as_of: AsOf
    ) -> list[GuardedWrite]:
        if not self.has_writes(spec, member, now):
            return []
        status = member.obj.status
        if self._changes_load(spec, member):
            report = spec.load if self._load_is_wanted(member) else None
            load = stored_load(report, member, self._cache, as_of) if report else None
            if load and len(load.slices) > _SHORT_LOAD_SLICES and not self._has_room(member):
                load = replace(load, slices=load.slices[:_SHORT_LOAD_SLICES], truncated=True)
            status = replace(status, load=load)
        if spec.health is not None:
            status = replace(status, health=self._stored_health(spec.health, member))
        return [member.replaced_by(replace(member.obj, status=status))]

    def _stored_health(self, report: MemberHealth, member: MemberEntry) -> MemberHealth | None:
        health = stored_health(report, member, self._cache)
        return shortened(health) if health and not self._has_room(member) else health

    def _has_room(self, member: MemberEntry) -> bool:
        return self._has_spare_bytes(member.obj.metadata.namespace)

    def _last_write(self, member: MemberEntry) -> _LastWrite:
        status = member.obj.status
        return self._last_writes.get(member.key) or _LastWrite(
            self._restarted_at if status.load or status.health else -math.inf
        )

    def _changes_load(self, spec: HeartbeatSpec, member: MemberEntry) -> bool:
        if self._load_is_wanted(member):
            return spec.load is not None and not problem_with(spec.load)
        return member.obj.status.load is not None

    def _load_is_wanted(self, member: MemberEntry) -> bool:
        ring = self._cache[RINGS.stored].get(member.obj.metadata.namespace, member.obj.spec.ring)
        return ring is not None and ring.obj.spec.balance_by == "Load" and is_active(member)
