"""The doctor: `gathering` asks the cluster, and the checks, which are pure, judge its answers."""

from collections.abc import Callable, Iterator

from vnodeslice_tools.doctor import access, api, certificates, etcd, rings
from vnodeslice_tools.doctor.facts import Facts, Unknown
from vnodeslice_tools.doctor.findings import Finding, Status

CHECKS: dict[str, Callable[[Facts], Iterator[Finding]]] = {
    "apiservice": api.registration,
    "request": api.real_request,
    "pods": api.pods,
    "certificate-name": certificates.name,
    "certificate-expiry": certificates.expiry,
    "rbac": access.rbac,
    "flowschema": access.flow_schema,
    "etcd-members": etcd.members,
    "etcd-version": etcd.version,
    "etcd-alarms": etcd.alarms,
    "etcd-space": etcd.space,
    "etcd-fsync": etcd.fsync,
    "rings": rings.stuck,
}


def examine(facts: Facts) -> list[tuple[str, Finding]]:
    """At least one finding for each check. One that lacks a fact keeps what it had found, and says so."""
    results = []
    for name, check in CHECKS.items():
        try:
            for finding in check(facts):
                results.append((name, finding))
        except Unknown as lack:
            results.append((name, Finding(Status.SKIPPED, lack.why, lack.remedy)))
    return results
