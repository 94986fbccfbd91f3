"""Checks etcd through the server's metrics, so the doctor needs no route to etcd and no etcd credentials."""

import re
from collections import defaultdict
from collections.abc import Iterator

from vnodeslice_tools.doctor.check_results import RUNBOOKS, CheckResult, failed, ok, or_ok, warning
from vnodeslice_tools.doctor.facts import Facts, Unknown

SPACE_WARNING, SPACE_FAILURE = 0.8, 0.95
FSYNC_WARNING_SECONDS = 0.016
"""etcd recommends a p99 below 10 ms. This is the next bucket boundary of its histogram."""

_FIXED_IN_PATCH: dict[str, dict[tuple[int, ...], int]] = {
    "revoke healthy leases after its leader has stalled": {(3, 4): 31, (3, 5): 13},
    "confirm the renewal of a lease that it has revoked": {(3, 4): 38, (3, 5): 23, (3, 6): 5},
    "serve stale reads after its process was paused": {(3, 4): 42, (3, 5): 28, (3, 6): 9},
}
_UPGRADE = "For production, run etcd 3.4.42, 3.5.28, 3.6.9 or later."
_FREE_SPACE = f'Follow "etcd is out of space" in {RUNBOOKS}.'


def members(facts: Facts) -> Iterator[CheckResult]:
    up = {sample.labels["member"]: sample.value for sample in facts.metric("etcd_up")}
    if not up:
        raise Unknown("the server has not polled etcd yet", "Run the doctor again.")
    unreachable = sorted(member for member, reachable in up.items() if not reachable)
    remedy = "See etcd's pods and logs, their NetworkPolicy, and the server's log for a TLS error."
    if not all(sample.value for sample in facts.metric("cache_in_touch")):
        yield failed(
            f"the server cannot read from etcd; unreachable: {', '.join(unreachable) or 'none'}", remedy
        )
    elif unreachable:
        severity = failed if 2 * len(unreachable) >= len(up) else warning
        yield severity(
            f"{len(unreachable)} of {len(up)} members are unreachable: {', '.join(unreachable)}", remedy
        )
    else:
        yield ok(f"{len(up)} of {len(up)} members are reachable")


def version(facts: Facts) -> Iterator[CheckResult]:
    versions = sorted({labels["version"] for labels, _ in _of_live_members(facts, "etcd_info")})
    problems = []
    for each in versions:
        numbers = tuple(map(int, re.findall(r"\d+", each)[:3]))
        faults = [
            fault
            for fault, fixed in _FIXED_IN_PATCH.items()
            if numbers < (3, 4) or numbers < (*numbers[:2], fixed.get(numbers[:2], 0))
        ]
        if faults:
            problems.append(warning(f"etcd {each} can {', and can '.join(faults)}", _UPGRADE))
    yield from or_ok(problems, f"etcd {', '.join(versions)}")


def alarms(facts: Facts) -> Iterator[CheckResult]:
    raised = {labels["alarm"] for labels, value in _of_live_members(facts, "etcd_alarm") if value}
    if "NOSPACE" in raised:
        yield failed(
            "NOSPACE: owners keep working, but no member can join, and no slice moves or fails over",
            _FREE_SPACE,
        )
    if "CORRUPT" in raised:
        yield failed("CORRUPT: the etcd members hold different data", f'Follow "Restore" in {RUNBOOKS}.')
    if not raised:
        yield ok("none")


def space(facts: Facts) -> Iterator[CheckResult]:
    quotas, sizes, in_use = (
        {labels["member"]: value for labels, value in _of_live_members(facts, f"etcd_{name}_bytes")}
        for name in ("quota", "db_size", "db_size_in_use")
    )
    shares = {member: sizes[member] / quota for member, quota in quotas.items() if quota > 0}
    if not shares:
        raise Unknown("etcd has no quota")
    fullest = max(shares, key=shares.__getitem__)
    message = (
        f"the fullest member, {fullest}, uses {shares[fullest]:.0%} of {quotas[fullest] / 2**20:,.0f} MiB; "
        f"defragmenting would leave {in_use[fullest] / quotas[fullest]:.0%}"
    )
    if shares[fullest] < SPACE_WARNING:
        yield ok(message)
    else:
        yield (warning if shares[fullest] < SPACE_FAILURE else failed)(message, _FREE_SPACE)


def fsync(facts: Facts) -> Iterator[CheckResult]:
    buckets: defaultdict[str, dict[float, float]] = defaultdict(dict)
    for labels, count in _of_live_members(facts, "etcd_wal_fsync_duration_seconds_bucket"):
        buckets[labels["member"]][float(labels["le"])] = count
    p99, slowest = max(
        (min(bound for bound, count in counts.items() if count >= 0.99 * max(counts.values())), member)
        for member, counts in buckets.items()
    )
    message = f"the slowest member, {slowest}, has a p99 of up to {p99 * 1000:g} ms since it started"
    if p99 <= FSYNC_WARNING_SECONDS:
        yield ok(message)
    else:
        yield warning(
            message, "Every handoff waits for an fsync. Put etcd's WAL on a fast, dedicated volume."
        )


def _of_live_members(facts: Facts, name: str) -> list[tuple[dict[str, str], float]]:
    """Return a metric's samples, without those of unreachable members, which are stale."""
    live = {sample.labels["member"] for sample in facts.metric("etcd_up") if sample.value}
    if not live:
        raise Unknown("the server cannot reach any etcd member", "Fix the failures above.")
    if not (found := [(s.labels, s.value) for s in facts.metric(name) if s.labels["member"] in live]):
        raise Unknown(
            "the server could not read etcd's metrics", "Allow it to read /metrics on etcd's client port."
        )
    return found
