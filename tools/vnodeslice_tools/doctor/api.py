"""Checks that the API is registered and answers, and that pods stand behind it."""

from collections.abc import Iterator

from vnodeslice_tools import shipped
from vnodeslice_tools.doctor.facts import Facts, Unknown, known
from vnodeslice_tools.doctor.findings import Finding, failed, ok, or_ok, warning
from vnodeslice_tools.shipped import Manifest

INSTALL = "Run `vnodeslice install` again, or apply the manifests."


def condition(item: Manifest, name: str) -> Manifest:
    """Empty if the object has no such condition."""
    return next((each for each in item.get("status", {}).get("conditions") or () if each["type"] == name), {})


def registration(facts: Facts) -> Iterator[Finding]:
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
            "Leave out -n, or install again in the namespace that you mean.",
        )
    available = condition(api_service, "Available")
    if available.get("status") == "True":
        yield ok(f"available, at the Service {service['namespace']}/{service['name']}")
    else:
        missing = available.get("reason") in {"ServiceNotFound", "ServicePortError"}
        yield failed(
            f"unavailable ({available.get('reason', 'not probed yet')}): {available.get('message', '')}. "
            "Every member is paused, and no namespace can finish deleting",
            INSTALL if missing else _reach_the_server(facts),
        )


def real_request(facts: Facts) -> Iterator[Finding]:
    """The Available condition would not do: it lags, and its probe does not verify the certificate."""
    failure = facts.request_failure
    if failure is None:
        yield ok("the server answers through kube-apiserver")
        return
    if failure.code == 404:
        remedy = "Run `vnodeslice install`."
    elif "x509" in failure.why:
        remedy = "kube-apiserver refuses the server's certificate: see the certificate checks."
    elif failure.code == 401:
        remedy = (
            "The server does not take kube-apiserver for the front proxy. Check kube-apiserver's "
            "--requestheader-* and --proxy-client-* flags."
        )
    elif failure.code == 429:
        remedy = (
            "A server is overloaded. Find who floods it in apiserver_flowcontrol_rejected_requests_total."
        )
    elif "storage is unavailable" in failure.why:
        remedy = "The server cannot use its etcd: see the etcd checks."
    else:
        remedy = _reach_the_server(facts)
    yield failed(failure.why, remedy)


def pods(facts: Facts) -> Iterator[Finding]:
    deployment, etcd = known(facts.deployment), known(facts.stateful_set)
    if deployment is None:
        missing = f"there is no Deployment {facts.namespace}/{shipped.NAME}"
        if facts.request_failure is None:
            raise Unknown(f"{missing}, so the server runs in some other way")
        yield failed(missing, "Run `vnodeslice install`, or start the server in the way that you run it.")
        return
    needs = [(deployment, "server", 1, 2)]
    if etcd:
        size = shipped.pick(shipped.base(), "StatefulSet", shipped.ETCD)["spec"]["replicas"]
        needs.append((etcd, "etcd", size // 2 + 1, size))
    problems, counts = [], []
    for workload, component, least, enough in needs:
        ready, wanted = workload.get("status", {}).get("readyReplicas", 0), workload["spec"]["replicas"]
        counts.append(f"{ready} of {wanted} {component} pods are ready")
        if ready >= max(wanted, enough):
            continue
        selector = f"-n {facts.namespace} -l app.kubernetes.io/component={component}"
        remedy = f"See `kubectl describe pods {selector}` and `kubectl logs --previous {selector}`."
        if wanted < enough:
            remedy = f"Scale {workload['metadata']['name']} to {enough} replicas."
        message = "; ".join([counts[-1], *_troubles(facts, component)])
        problems.append((failed if ready < least else warning)(message, remedy))
    yield from or_ok(problems, "; ".join(counts))


def _troubles(facts: Facts, component: str) -> Iterator[str]:
    for pod in () if isinstance(facts.pods, Unknown) else facts.pods:
        if pod["metadata"]["labels"].get("app.kubernetes.io/component") != component:
            continue
        name, scheduled = pod["metadata"]["name"], condition(pod, "PodScheduled")
        if scheduled.get("status") == "False":
            yield f"{name} is not scheduled: {scheduled.get('message', '')}"
        for container in pod["status"].get("containerStatuses", ()):
            if waiting := container.get("state", {}).get("waiting"):
                ended = container.get("lastState", {}).get("terminated", {}).get("reason")
                yield f"{name} waits: {waiting.get('reason')}" + (f", after {ended}" if ended else "")


def _reach_the_server(facts: Facts) -> str:
    return (
        "Start with the pods check. A server is ready only while it reaches etcd. If the pods are ready, let "
        "kube-apiserver through any firewall to their port 8443, and have it probe at once: "
        f"`kubectl annotate service {shipped.NAME} -n {facts.namespace} --overwrite probed=$RANDOM`."
    )
