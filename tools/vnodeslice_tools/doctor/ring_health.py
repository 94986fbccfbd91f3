"""Reports what a ring's conditions and members say about keys that get no work, or whose work fails."""

from collections.abc import Iterator

from vnodeslice._api.kinds import MemberHealth
from vnodeslice_tools.doctor.check_results import CheckResult, failed, warning
from vnodeslice_tools.health import health_of, retry_command, true_condition
from vnodeslice_tools.shipped import Manifest, condition

_MEMBER_REMEDIES = {
    "MemberStalled": "Read that member's log. If it does not recover, restart its pod.",
    "SlicesNotOpen": "Fix what the member is waiting for, such as a missing CRD or permission. "
    "The slices then open by themselves.",
    "WatchFailing": "Restore the resource, or the member's right to list and watch it. "
    "The watch then recovers by itself.",
}
_DIFFERENT = (
    "This is normal during a rollout. Otherwise give all replicas the same resources, selectors, "
    "watch_namespace and singletons, or a key is forgotten whenever its owner does not watch it."
)
_BACKLOG = "Add replicas or workers, or make the handlers faster. `vnodeslice top` shows each member's queue."
_CRASHES = "`kubectl logs --previous` on the pods that died should show which object kills them."


def explains_unready(ring: Manifest) -> bool:
    """Whether `from_conditions` gives the reason why the Ring is not Ready."""
    reason = condition(ring, "Ready").get("reason")
    return reason in _MEMBER_REMEDIES or (
        reason in ("HeldBack", "Assigning") and bool(true_condition(ring, "CrashLoop"))
    )


def from_conditions(name: str, ring: Manifest) -> Iterator[CheckResult]:
    ready = condition(ring, "Ready")
    if remedy := _MEMBER_REMEDIES.get(ready.get("reason", "")):
        yield failed(_message(name, "is not Ready", ready), remedy)
    if loop := true_condition(ring, "CrashLoop"):
        remedy = f"Wait while the planner finds the slice at fault. {_CRASHES}"
        if loop["reason"] == "HeldBack":
            command = retry_command(ring["metadata"]["namespace"], "SLICE")
            remedy = f"{_CRASHES} Fix or delete it, and then run `{command}`."
        yield failed(_message(name, "has members that keep dying", loop), remedy)
    if degraded := true_condition(ring, "Degraded"):
        remedy = _BACKLOG if degraded["reason"] == "Backlog" else _list_failing(ring)
        yield warning(_message(name, "is degraded", degraded), remedy)
    if differ := true_condition(ring, "MembersDiffer"):
        yield warning(f"{name} has members that watch different things: {differ['message']}", _DIFFERENT)


def from_members(name: str, ring: Manifest, members: list[Manifest]) -> Iterator[CheckResult]:
    """Report each kind of problem that the conditions leave out.

    A condition has only one reason at a time, and none is updated while there is no planner.
    """
    seen = {condition(ring, "Ready").get("reason"), true_condition(ring, "Degraded").get("reason")}
    remedies = _MEMBER_REMEDIES | {"KeysFailing": _list_failing(ring), "Backlog": _BACKLOG}
    for member in members:
        for reason, text in _problems(health_of(member)):
            if reason not in seen:
                seen.add(reason)
                yield warning(f"{name}: {member['metadata']['name']} reports that {text}", remedies[reason])


def _problems(health: MemberHealth) -> Iterator[tuple[str, str]]:
    if health.stalled:
        yield "MemberStalled", f"it is stalled: {health.stalled}"
    if health.unopened:
        yield "SlicesNotOpen", f"{health.unopened[0].slice} is not open: {health.unopened[0].cause}"
    if health.failing_watches:
        watch = health.failing_watches[0]
        yield "WatchFailing", f"it cannot read {watch.resource}: {watch.error}"
    if health.failing_count:
        yield "KeysFailing", f"keys keep failing, {health.failing_count:,} in all"
    if health.backlog:
        yield "Backlog", f"keys wait over a minute for a worker, in a queue of {health.queued:,}"


def _message(name: str, summary: str, found: Manifest) -> str:
    return f"{name} {summary} ({found['reason']}): {found['message']}"


def _list_failing(ring: Manifest) -> str:
    metadata = ring["metadata"]
    return (
        f"`vnodeslice why {metadata['name']} --failing -n {metadata['namespace']}` lists the keys and errors."
    )
