"""Turns a member's health report into the form that is stored in its Member's status."""

from msgspec.structs import replace

from vnodeslice._api.kinds import (
    MAX_LISTED_PROBLEMS,
    MAX_SLICES,
    MAX_TEXT_LENGTH,
    FailingKey,
    FailingWatch,
    MemberHealth,
    UnopenedSlice,
    Watches,
)
from vnodeslice._kube.errors import printable
from vnodeslice_server.balancer.heartbeat.handoff_reports import reported_slice
from vnodeslice_server.balancer.plan.phases import MemberEntry, is_holder
from vnodeslice_server.storage.cache import CacheView

ALL_IS_WELL = MemberHealth()
_MAX_KEYS = 1_000_000_000
"""With this limit, the sum of a count over all members still fits in 64 bits."""
_MAX_FINGERPRINT_LENGTH = 64


def stored_health(report: MemberHealth, member: MemberEntry, cache: CacheView) -> MemberHealth | None:
    """The report within its limits, and without slices that the member does not own in the reported epoch.

    A report is never refused, because refusing the heartbeat would risk the lease.
    """
    if report == ALL_IS_WELL:
        return None
    listed = report.unopened[:MAX_LISTED_PROBLEMS]
    unopened = {
        each.slice: UnopenedSlice(slice=each.slice, epoch=each.epoch, cause=_text(each.cause))
        for each in listed
        if (vslice := reported_slice(each, member, cache)) and is_holder(member, vslice.obj.status.owner)
    }
    unlisted = _count(report.unopened_count, len(report.unopened), MAX_SLICES) - len(listed)
    problems = MemberHealth(
        stalled=_text(report.stalled),
        unopened_count=len(unopened) + unlisted,
        unopened=list(unopened.values()),
        failing_watches=[
            FailingWatch(resource=_text(each.resource), error=_text(each.error))
            for each in report.failing_watches[:MAX_LISTED_PROBLEMS]
        ],
        failing_count=_count(report.failing_count, len(report.failing), _MAX_KEYS),
        failing=[
            FailingKey(key=_text(each.key), controller=_text(each.controller), error=_text(each.error))
            for each in report.failing[:MAX_LISTED_PROBLEMS]
        ],
        backlog=report.backlog,
    )
    health = replace(
        problems,
        # A queue's depth changes all the time, so storing it alone would cause writes while all is well.
        queued=0 if problems == ALL_IS_WELL else _count(report.queued, 0, _MAX_KEYS),
        listing=report.listing,
        watches=_changed_watches(report.watches, member.obj.spec.watches),
    )
    return None if health == ALL_IS_WELL else health


def shortened(health: MemberHealth) -> MemberHealth:
    """Keep the counts and the first item of each list, so that every kind of problem still shows."""
    return replace(
        health,
        unopened=health.unopened[:1],
        failing_watches=health.failing_watches[:1],
        failing=health.failing[:1],
        watches=health.watches and replace(health.watches, items=health.watches.items[:1]),
    )


def _changed_watches(current: Watches | None, registered: Watches | None) -> Watches | None:
    if current is None or (registered and registered.fingerprint == current.fingerprint):
        return None
    return Watches(
        fingerprint=_text(current.fingerprint, _MAX_FINGERPRINT_LENGTH),
        items=[_text(item) for item in current.items[:MAX_LISTED_PROBLEMS]],
    )


def _count(reported: int, minimum: int, maximum: int) -> int:
    return min(max(reported, minimum), maximum)


def _text(text: str, limit: int = MAX_TEXT_LENGTH) -> str:
    """Escape control characters and truncate, because the text will appear in tables and log lines."""
    text = printable(text[: limit + 1])
    return text if len(text) <= limit else text[: limit - 3] + "..."
