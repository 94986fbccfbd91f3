"""Computes the conditions that follow from what the members report about themselves."""

from collections.abc import Collection
from itertools import islice

from vnodeslice._api.kinds import Ring
from vnodeslice_server.balancer.plan.conditions import ConditionState, first_few
from vnodeslice_server.balancer.plan.view import RingView

MEMBERS_DIFFER = "MembersDiffer"
_GROUPS_NAMED = 3
_MEMBERS_NAMED = 3
_ITEMS_NAMED = 3
_MEMBERS_READ = 16
"""The failing resources are named from the reports of at most this many members."""


def not_ready_state(view: RingView) -> ConditionState | None:
    """The state of Ready if some owner reports that it is not working on its keys, and otherwise None."""
    problems = view.problems()
    if problems.stalled:
        uid, cause = next(iter(problems.stalled.items()))
        message = f"These members are stalled: {_members(view, problems.stalled)}."
        return False, "MemberStalled", message + _quote(view, uid, cause)
    if problems.unopened_counts:
        total = sum(problems.unopened_counts.values())
        names = (each.slice for slices in problems.unopened.values() for each in slices)
        which = first_few(names, total) if problems.unopened else str(total)
        message = f"Slices that have an owner but are not open: {which}."
        message += f" Their owners: {_members(view, problems.unopened_counts)}."
        for uid, slices in islice(problems.unopened.items(), 1):
            message += _quote(view, uid, slices[0].cause)
        return False, "SlicesNotOpen", message
    if problems.failing_watches:
        reports = list(islice(problems.failing_watches.items(), _MEMBERS_READ))
        resources = dict.fromkeys(each.resource for _, watches in reports for each in watches)
        message = f"Changes to {first_few(resources, len(resources))} are being missed."
        message += f" These members cannot read them: {_members(view, problems.failing_watches)}."
        return False, "WatchFailing", message + _quote(view, reports[0][0], reports[0][1][0].error)
    return None


def degraded_state(view: RingView, ring: Ring) -> ConditionState:
    problems, meta = view.problems(), ring.metadata
    sentences = []
    if problems.failing_counts:
        total = sum(problems.failing_counts.values())
        sentences.append(f"Keys that keep failing: {total}, on {_members(view, problems.failing_counts)}.")
    if problems.backlogged:
        sentences.append(f"Keys wait over a minute for a worker on {_members(view, problems.backlogged)}.")
    if not sentences:
        return False, "NoneReported", "No member reports failing keys or a backlog."
    command = f"why {meta.name} --failing" if problems.failing_counts else f"top {meta.name}"
    sentences.append(f"See `vnodeslice {command} -n {meta.namespace}`.")
    return True, "KeysFailing" if problems.failing_counts else "Backlog", " ".join(sentences)


def members_differ_state(view: RingView) -> ConditionState:
    by_fingerprint = view.health.by_fingerprint
    if len(by_fingerprint) < 2:
        return False, "SameWatches", "No members are known to watch different things."
    groups = list(islice(by_fingerprint.values(), _GROUPS_NAMED))
    items = [next(iter(group.values())).items for group in groups]
    common = set(items[0]).intersection(*items[1:])
    sentences = ["Members watch different things, so some keys may never be reconciled."]
    for number, (group, own) in enumerate(zip(groups, items, strict=True), 1):
        extra = [f'"{item}"' for item in own if item not in common]
        what = first_few(extra, len(extra), _ITEMS_NAMED) or "nothing that the others lack"
        sentences.append(f"Group {number} ({_members(view, group)}) has {what}.")
    if len(by_fingerprint) > len(groups):
        sentences.append(f"Further groups: {len(by_fingerprint) - len(groups)}.")
    return True, "WatchesDiffer", " ".join(sentences)


def _members(view: RingView, uids: Collection[str]) -> str:
    return first_few((view.members[uid].obj.metadata.name for uid in uids), len(uids), _MEMBERS_NAMED)


def _quote(view: RingView, uid: str, cause: str) -> str:
    return f" {view.members[uid].obj.metadata.name} reports: {cause.removesuffix('.')}." if cause else ""
