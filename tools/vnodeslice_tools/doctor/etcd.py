"""Checks of etcd, from what the server knows of each member. So they need no way to etcd, nor its keys."""

import re
from collections import defaultdict
from collections.abc import Iterator

from vnodeslice_tools.doctor.facts import Facts, Unknown
from vnodeslice_tools.doctor.findings import RUNBOOKS, Finding, failed, ok, or_ok, warning

SPACE_WARNING, SPACE_FAILURE = 0.8, 0.95
FSYNC_WARNING_SECONDS = 0.016
"""etcd asks for a p99 of 10 ms, and this is the next bound of its histogram."""

_FREE_SPACE = f'Follow "etcd is out of space" in {RUNBOOKS}.'


def members(facts: Facts) -> Iterator[Finding]:
    up = {sample.labels["member"]: sample.value for sample in facts.metric("etcd_up")}
    if not up:
        raise Unknown("the server has not asked etcd yet", "Run the doctor again.")
    silent = sorted(member for member, answers in up.items() if not answers)
    remedy = "See etcd's pods and logs, their NetworkPolicy, and the server's log for a TLS error."
    if not all(sample.value for sample in facts.metric("cache_in_touch")):
        yield failed(f"the server cannot read from etcd; silent: {', '.join(silent) or 'none'}", remedy)
    elif silent:
        severity = failed if 2 * len(silent) >= len(up) else warning
        yield severity(f"{len(silent)} of {len(up)} do not answer: {', '.join(silent)}", remedy)
    else:
        yield ok(f"{len(up)} of {len(up)} answer")


def version(facts: Facts) -> Iterator[Finding]:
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


def alarms(facts: Facts) -> Iterator[Finding]:
    raised = {labels["alarm"] for labels, value in _of_live_members(facts, "etcd_alarm") if value}
    if "NOSPACE" in raised:
        yield failed(
            "NOSPACE: owners go on, but nobody can join, and no slice moves or fails over", _FREE_SPACE
        )
    if "CORRUPT" in raised:
        yield failed("CORRUPT: the members' data differ", f'Follow "Restore" in {RUNBOOKS}.')
    if not raised:
        yield ok("none")


def space(facts: Facts) -> Iterator[Finding]:
    quotas, sizes, in_use = (
        {labels["member"]: value for labels, value in _of_live_members(facts, f"etcd_{name}_bytes")}
        for name in ("quota", "db_size", "db_size_in_use")
    )
    shares = {member: sizes[member] / quota for member, quota in quotas.items() if quota > 0}
    if not shares:
        raise Unknown("etcd has no quota")
    fullest = max(shares, key=shares.__getitem__)
    message = (
        f"the fullest, {fullest}, has {shares[fullest]:.0%} of its {quotas[fullest] / 2**20:,.0f} MiB; "
        f"defragmenting would leave {in_use[fullest] / quotas[fullest]:.0%}"
    )
    if shares[fullest] < SPACE_WARNING:
        yield ok(message)
    else:
        yield (warning if shares[fullest] < SPACE_FAILURE else failed)(message, _FREE_SPACE)


def fsync(facts: Facts) -> Iterator[Finding]:
    buckets: defaultdict[str, dict[float, float]] = defaultdict(dict)
    for labels, count in _of_live_members(facts, "etcd_wal_fsync_duration_seconds_bucket"):
        buckets[labels["member"]][float(labels["le"])] = count
    p99, slowest = max(
        (min(bound for bound, count in counts.items() if count >= 0.99 * max(counts.values())), member)
        for member, counts in buckets.items()
    )
    message = f"the slowest, {slowest}, has a p99 of up to {p99 * 1000:g} ms since it started"
    if p99 <= FSYNC_WARNING_SECONDS:
        yield ok(message)
    else:
        yield warning(message, "Every handoff waits for this. Give etcd's WAL a fast volume of its own.")


def _of_live_members(facts: Facts, name: str) -> list[tuple[dict[str, str], float]]:
    """A silent member's figures are old."""
    live = {sample.labels["member"] for sample in facts.metric("etcd_up") if sample.value}
    if not live:
        raise Unknown("no member of etcd answers the server", "Mend what failed above.")
    if not (found := [(s.labels, s.value) for s in facts.metric(name) if s.labels["member"] in live]):
        raise Unknown(
            "the server could not read this from etcd", "Let it read /metrics on etcd's client port."
        )
    return found
