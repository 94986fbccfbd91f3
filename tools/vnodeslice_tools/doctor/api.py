"""Checks that the APIService is available, that requests reach the server, and that its pods are ready."""

from collections.abc import Iterator

from vnodeslice_tools import shipped
from vnodeslice_tools.doctor.check_results import CheckResult, failed, ok, or_ok, warning
from vnodeslice_tools.doctor.facts import Facts, Unknown, known
from vnodeslice_tools.installation import pod_problems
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


def pods(facts: Facts) -> Iterator[CheckResult]:
    deployment, etcd = known(facts.deployment), known(facts.stateful_set)
    if deployment is None:
        missing = f"there is no Deployment {facts.namespace}/{shipped.NAME}"
        if facts.request_failure is None:
            raise Unknown(f"{missing}, so the server must be deployed in another way")
        yield failed(missing, "Run `vnodeslice install`, or start the server if you deploy it yourself.")
        return
    needs = [(deployment, "server", 1, 2)]
    if etcd:
        members = [a for a in shipped.container(etcd).get("args", ()) if a.startswith("--initial-cluster=")]
        size = members[-1].count(",") + 1 if members else etcd["spec"]["replicas"]
        needs.append((etcd, "etcd", size // 2 + 1, size))
    problems, counts = [], []
    for workload, component, minimum, recommended in needs:
        ready, wanted = workload.get("status", {}).get("readyReplicas", 0), workload["spec"]["replicas"]
        counts.append(f"{ready} of {wanted} {component} pods are ready")
        if ready >= max(wanted, recommended):
            continue
        selector = f"-n {facts.namespace} -l app.kubernetes.io/component={component}"
        remedy = f"See `kubectl describe pods {selector}` and `kubectl logs --previous {selector}`."
        if wanted < recommended:
            remedy = f"Scale {workload['metadata']['name']} to {recommended} replicas."
        message = "; ".join([counts[-1], *_pod_problems(facts, component)])
        problems.append((failed if ready < minimum else warning)(message, remedy))
    yield from or_ok(problems, "; ".join(counts))


def _pod_problems(facts: Facts, component: str) -> Iterator[str]:
    for pod in () if isinstance(facts.pods, Unknown) else facts.pods:
        if pod["metadata"]["labels"].get("app.kubernetes.io/component") == component:
            yield from pod_problems.in_status(pod)


def _unreachable_remedy(facts: Facts) -> str:
    port = shipped.server_port(facts.deployment if isinstance(facts.deployment, dict) else None)
    return (
        "Start with the pods check. A server is ready only while it can reach etcd. If the pods are ready, "
        f"allow kube-apiserver through any firewall to their port {port}, and trigger a new probe: "
        f"`kubectl annotate service {shipped.NAME} -n {facts.namespace} --overwrite probed=$RANDOM`."
    )
