"""`vnodeslice doctor`. `collector` reads facts from the cluster, and pure check functions evaluate them."""

from collections.abc import Callable, Iterator

from vnodeslice_tools.doctor import access, api, budgets, certificates, etcd, rings, workloads
from vnodeslice_tools.doctor.check_results import CheckResult, CheckStatus
from vnodeslice_tools.doctor.facts import Facts, Unknown

CHECKS: dict[str, Callable[[Facts], Iterator[CheckResult]]] = {
    "apiservice": api.registration,
    "request": api.real_request,
    "pods": workloads.pods,
    "certificate-name": certificates.name,
    "certificate-expiry": certificates.expiry,
    "renewal": workloads.renewal,
    "rbac": access.rbac,
    "flowschema": access.flow_schema,
    "etcd-members": etcd.members,
    "etcd-version": etcd.version,
    "etcd-alarms": etcd.alarms,
    "etcd-space": etcd.space,
    "etcd-fsync": etcd.fsync,
    "budgets": budgets.usage,
    "rings": rings.stuck,
}


def run_checks(facts: Facts) -> list[tuple[str, CheckResult]]:
    """Run every check. One that needs an unknown fact keeps its results so far, and is marked as skipped."""
    results = []
    for name, check in CHECKS.items():
        try:
            for result in check(facts):
                results.append((name, result))
        except Unknown as unknown:
            results.append((name, CheckResult(CheckStatus.SKIPPED, unknown.reason, unknown.remedy)))
    return results
