"""Checks that each ring is healthy. Ages compare this machine's clock with the server's timestamps."""

from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime

from vnodeslice_tools.doctor import ring_health
from vnodeslice_tools.doctor.check_results import CheckResult, failed, or_ok, warning
from vnodeslice_tools.doctor.facts import Facts, Unknown, known
from vnodeslice_tools.health import health_of
from vnodeslice_tools.shipped import Manifest, condition

MARGIN_SECONDS = 5
"""This allows for a planner election, and for timestamps being rounded to whole seconds."""

_NO_PLANNER = 'There may be no planner. See the etcd checks, and "planner" in the server\'s log.'
_UNOWNED = {
    "NoMembers": "Start the controller, or check its log for errors. Delete the Ring if it is unused.",
    "NoRoom": "Add members, or raise spec.maxSlicesPerMember.",
}
_BACKED_OFF = "A member cannot fill its caches. Its log gives the reason, such as a list that RBAC denies."


def stuck(facts: Facts) -> Iterator[CheckResult]:
    rings = known(facts.rings)
    where = f"the namespace {facts.rings_namespace}" if facts.rings_namespace else "all namespaces"
    yield from or_ok(_problems(facts, rings), f"none of {len(rings)} rings in {where} is stuck")
    if facts.rings_namespace:
        raise Unknown("you may not list rings in other namespaces", "Run the doctor as a user who may.")


def _problems(facts: Facts, rings: list[Manifest]) -> Iterator[CheckResult]:
    samples = [] if isinstance(facts.samples, Unknown) else facts.metric("ring_unowned_slices")
    unowned = {f"{s.labels['ring_namespace']}/{s.labels['ring']}": int(s.value) for s in samples}
    named = {f"{ring['metadata']['namespace']}/{ring['metadata']['name']}": ring for ring in rings}
    for name, ring in named.items():
        yield from _ownership(facts, name, ring, unowned.get(name, 0))
        yield from ring_health.from_conditions(name, ring)
    members = _by_ring(known(facts.members))
    for name, ring in named.items():
        yield from ring_health.from_members(name, ring, members[name])
    moving = _by_ring(known(facts.moving_slices))
    for name, ring in named.items():
        yield from _moves(facts, name, ring["spec"], moving[name], members[name])


def _by_ring(items: list[Manifest]) -> defaultdict[str, list[Manifest]]:
    groups = defaultdict(list)
    for item in items:
        groups[f"{item['metadata']['namespace']}/{item['spec']['ring']}"].append(item)
    return groups


def _ownership(facts: Facts, name: str, ring: Manifest, unowned_now: int) -> Iterator[CheckResult]:
    spec, ready, balanced = ring["spec"], condition(ring, "Ready"), condition(ring, "Balanced")
    if ring["metadata"].get("deletionTimestamp"):
        yield _deletion(facts, name, ring)
    elif not ready:
        late = (
            _age(facts, ring["metadata"]["creationTimestamp"]) > spec["leaseDurationSeconds"] + MARGIN_SECONDS
        )
        yield (failed if late else warning)(f"{name} has not been planned", _NO_PLANNER)
    elif ring_health.explains_unready(ring):
        return
    elif ready["status"] != "True":
        age, reason = _age(facts, ready["lastTransitionTime"]), ready["reason"]
        late = age > spec["leaseDurationSeconds"] + 15 * spec["settleSeconds"] + MARGIN_SECONDS
        yield (failed if late else warning)(
            f"{name} has had slices without an owner for {age} s, now {ring['status']['pendingSlices']} "
            f"of {spec['slices']} ({reason})",
            _UNOWNED.get(reason, f"See `kubectl describe ring` and the members' logs. {_NO_PLANNER}"),
        )
    elif unowned_now:
        yield warning(f"{name} says Ready, but {unowned_now} slices have no live owner", _NO_PLANNER)
    elif balanced.get("reason") == "MemberBackedOff":
        yield warning(f"{name} cannot be balanced, because a member is backed off", _BACKED_OFF)
    elif balanced.get("reason") == "Paused":
        yield warning(f"{name} is unbalanced, and rebalancing is paused", "Unset spec.paused.")


def _deletion(facts: Facts, name: str, ring: Manifest) -> CheckResult:
    meta, members = ring["metadata"], ring["status"].get("members", 0)
    held = f"{name} was deleted {_age(facts, meta['deletionTimestamp'])} s ago, and waits for"
    if members:
        return warning(f"{held} its members to leave", "`kubectl get members` shows who is left.")
    return warning(
        f"{held} the finalizers {', '.join(meta.get('finalizers', ()))}",
        "The planner removes the handover finalizer. Each other one is removed by its own controller.",
    )


def _moves(
    facts: Facts, name: str, spec: Manifest, moving: list[Manifest], members: list[Manifest]
) -> Iterator[CheckResult]:
    """Report moves that the planner should have ended by dropping the target or evicting the owner."""
    overdue = []
    listing = {member["metadata"]["uid"] for member in members if health_of(member).listing}
    for vslice in moving:
        status = vslice["status"]
        if status.get("deferrable"):
            continue  # Its owner still serves its keys.
        if status["phase"] == "Warming" and status.get("target", {}).get("uid") in listing:
            continue  # The planner waits for a list that makes progress.
        limit = spec["warmTimeoutSeconds"]
        if status["phase"] == "Draining":
            limit = spec["drainTimeoutSeconds"] + 2 * status["owner"]["leaseDurationSeconds"]
        if (age := _age(facts, status["lastTransitionTime"])) > limit + MARGIN_SECONDS:
            overdue.append((age, vslice["metadata"]["name"], status["phase"], status["owner"]["name"]))
    if overdue:
        age, slice_name, phase, owner = max(overdue)
        yield failed(
            f"{name} has stuck moves, {len(overdue)} in all: "
            f"{slice_name} of {owner} has been {phase} for {age} s",
            _NO_PLANNER,
        )


def _age(facts: Facts, timestamp: str) -> int:
    return max(0, int((facts.now - datetime.fromisoformat(timestamp)).total_seconds()))
