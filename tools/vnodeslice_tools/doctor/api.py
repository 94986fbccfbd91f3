"""Checks that the APIService is available, and that requests reach the server."""

from collections.abc import Iterator

from vnodeslice_tools import shipped
from vnodeslice_tools.doctor.check_results import CheckResult, failed, ok
from vnodeslice_tools.doctor.facts import Facts, known
from vnodeslice_tools.shipped import condition

INSTALL = "Run `vnodeslice install` or `helm upgrade` again, or apply the manifests."
_REJECTED = "kube-apiserver rejects the server's certificate: see the certificate checks."


def registration(facts: Facts) -> Iterator[CheckResult]:
    api_service = known(facts.api_service)
    if api_service is None:
        yield failed(f"there is no APIService {shipped.API_SERVICE}", "Run `vnodeslice install`.")
        return
    service = api_service["spec"].get("service")
    if not service:
        yield failed(
            "the APIService names no Service, so kube-apiserver serves the group itself",
            f"Delete any CustomResourceDefinition of that group. {INSTALL}",
        )
        return
    if service["namespace"] != facts.namespace:
        yield failed(
            f"the APIService points at the namespace {service['namespace']}, not {facts.namespace}",
            "Omit -n, or reinstall in the intended namespace.",
        )
    available = condition(api_service, "Available")
    if available.get("status") == "True":
        yield ok(f"available, at the Service {service['namespace']}/{service['name']}")
    else:
        remedy = _unreachable_remedy(facts)
        if available.get("reason") in {"ServiceNotFound", "ServicePortError"}:
            remedy = INSTALL
        elif "x509" in available.get("message", ""):
            remedy = _REJECTED
        yield failed(
            f"unavailable ({available.get('reason', 'not probed yet')}): {available.get('message', '')}. "
            "Every member is paused, and no namespace can finish deleting",
            remedy,
        )


def real_request(facts: Facts) -> Iterator[CheckResult]:
    """Check a real request, since the Available condition lags, and before 1.36 accepts any certificate."""
    failure = facts.request_failure
    if failure is None:
        yield ok("the server responds through kube-apiserver")
        return
    if failure.code == 404:
        remedy = "Run `vnodeslice install`."
    elif "x509" in failure.reason:
        remedy = _REJECTED
    elif failure.code == 401:
        remedy = (
            "The server cannot authenticate kube-apiserver as the front proxy. Check kube-apiserver's "
            "--requestheader-* and --proxy-client-* flags."
        )
    elif failure.code == 429:
        remedy = "A server is overloaded. See apiserver_flowcontrol_rejected_requests_total for the source."
    elif "storage is unavailable" in failure.reason:
        remedy = "The server cannot use its etcd: see the etcd checks."
    else:
        remedy = _unreachable_remedy(facts)
    yield failed(failure.reason, remedy)


def _unreachable_remedy(facts: Facts) -> str:
    port = shipped.server_port(facts.deployment if isinstance(facts.deployment, dict) else None)
    return (
        "Start with the pods check. A server is ready only while it can reach etcd. If the pods are ready, "
        f"allow kube-apiserver through any firewall to their port {port}, and trigger a new probe: "
        f"`kubectl annotate service {shipped.NAME} -n {facts.namespace} --overwrite probed=$RANDOM`."
    )
