"""Checks etcd through the server's metrics, so the doctor needs no route to etcd and no etcd credentials."""

import re
from collections import defaultdict
from collections.abc import Iterator

from vnodeslice_tools.doctor.check_results import RUNBOOKS, CheckResult, failed, ok, or_ok, warning
from vnodeslice_tools.doctor.facts import Facts, Unknown

SPACE_WARNING, SPACE_FAILURE = 0.8, 0.95
FSYNC_WARNING_SECONDS = 0.016
"""etcd recommends a p99 below 10 ms. This is the next bucket boundary of its histogram."""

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
    problems = (
        warning(
            f"etcd {each} can revoke healthy leases after its leader has stalled (etcd#15247)",
            "For production, run etcd 3.4.31, 3.5.13 or later.",
        )
        for each in versions
        if (numbers := tuple(map(int, re.findall(r"\d+", each)[:3]))) < (3, 4, 31)
        or (3, 5) <= numbers < (3, 5, 13)
    )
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
