"""Waits for the pods, and then registers the APIService. An unavailable one blocks namespace deletion."""

import time
from collections.abc import Callable

from vnodeslice._api.kinds import API_VERSION
from vnodeslice_tools import shipped
from vnodeslice_tools.cluster import Cluster, ClusterError, TimedOut, object_path, wait_until
from vnodeslice_tools.errors import ToolError
from vnodeslice_tools.installation import live, pod_problems, rendering, rollouts
from vnodeslice_tools.shipped import Manifest

Progress = Callable[[str], None]

_EXPLAIN_EVERY_SECONDS = 2.0


def wait_for_pods(cluster: Cluster, namespace: str, timeout_seconds: float, progress: Progress) -> None:
    """Wait until every pod is up to date and available. Each new obstacle is reported when it appears."""
    replaced: set[str] = set()

    def problem() -> str | None:
        for pod in live.blocking_etcd_pods(cluster, namespace):
            name = pod["metadata"]["name"]
            if name not in replaced and not rollouts.is_running(pod) and _delete_unchanged(cluster, pod):
                replaced.add(name)
                progress(f"Replacing the pod {name}, which is outdated and does not run")
        return live.unfinished_rollout(cluster, namespace)

    try:
        _wait_and_explain(
            problem,
            lambda: live.why_not_ready(cluster, namespace),
            "the pods",
            timeout_seconds,
            progress,
        )
    except TimedOut as error:
        state = "is unchanged" if cluster.find(shipped.API_SERVICE_PATH) else "is not registered"
        advice = (
            f"The APIService {state}. Find the cause with `kubectl describe pods -n {namespace}`, "
            "correct it, and run the installation again."
        )
        raise ToolError("\n".join([str(error), *live.why_not_ready(cluster, namespace), advice])) from None


def api_service_for(cluster: Cluster, namespace: str) -> Manifest:
    """Return the APIService for a server that something else has deployed, such as Helm."""
    base = rendering.base_in(namespace)
    secret = live.secret(cluster, namespace, "serving")
    if secret is None or live.workload(cluster, namespace, "Deployment") is None:
        raise ToolError(f"{namespace} needs the Deployment {shipped.NAME} and the Secret vnodeslice-serving")
    service = cluster.get(object_path(shipped.pick(base, "Service", shipped.NAME)))
    api_service = base[-1]
    api_service["spec"]["service"]["port"] = service["spec"]["ports"][0]["port"]
    api_service["spec"]["caBundle"] = rendering.encoded(live.secret_value(secret, "ca.crt"))
    if certificate := secret["metadata"].get("annotations", {}).get("cert-manager.io/certificate-name"):
        api_service["metadata"]["annotations"] = {
            "cert-manager.io/inject-ca-from": f"{namespace}/{certificate}"
        }
    # With an owner, the APIService does not outlast a removal that runs no hooks.
    owner = cluster.get(object_path(shipped.pick(base, "ClusterRoleBinding", "vnodeslice-server")))
    reference = {key: owner[key] for key in ("apiVersion", "kind")}
    api_service["metadata"]["ownerReferences"] = [
        reference | {key: owner["metadata"][key] for key in ("name", "uid")}
    ]
    return api_service


def register(
    cluster: Cluster, namespace: str, api_service: Manifest, timeout_seconds: float, progress: Progress
) -> None:
    """Apply the APIService and wait until the API answers. If it does not, a new APIService is removed."""

    def problem() -> str | None:
        # The Available condition is not enough: before Kubernetes 1.36, its probe accepts any certificate.
        try:
            cluster.get(f"/apis/{API_VERSION}/rings", limit=1)
        except ClusterError as error:
            return str(error)
        return None

    def explain() -> list[str]:
        available = shipped.condition(cluster.find(shipped.API_SERVICE_PATH) or {}, "Available")
        return [available["message"]] if available.get("reason") == "FailedDiscoveryCheck" else []

    progress("Registering the APIService")
    is_new = cluster.find(shipped.API_SERVICE_PATH) is None
    try:
        cluster.apply(api_service)
        _wait_and_explain(
            problem, explain, "the API to respond through kube-apiserver", timeout_seconds, progress
        )
    except BaseException as error:
        if is_new:
            cluster.delete(shipped.API_SERVICE_PATH)
            if isinstance(error, TimedOut):
                port = shipped.server_port(live.workload(cluster, namespace, "Deployment"))
                raise ToolError(
                    f"{error}\nThe APIService has been removed again. Can kube-apiserver reach the pods' "
                    f"port {port}? In a private GKE cluster, set the server's port to 10250."
                ) from None
        raise


def _delete_unchanged(cluster: Cluster, pod: Manifest) -> bool:
    """Delete a pod unless it has changed since it was read, as it does when its container starts."""
    preconditions = {key: pod["metadata"][key] for key in ("uid", "resourceVersion")}
    try:
        cluster.run(cluster.send("DELETE", object_path(pod), body={"preconditions": preconditions}))
    except ClusterError as error:
        if error.code not in {404, 409}:
            raise
        return False
    return True


def _wait_and_explain(
    problem: Callable[[], str | None],
    explain: Callable[[], list[str]],
    what: str,
    timeout_seconds: float,
    progress: Progress,
) -> None:
    said: set[str] = set()
    explain_at = time.monotonic() + _EXPLAIN_EVERY_SECONDS

    def poll() -> str | None:
        nonlocal explain_at
        if (found := problem()) and time.monotonic() >= explain_at:
            for reason in explain():
                if (key := pod_problems.cause(reason)) not in said:
                    said.add(key)
                    progress(f"  {reason}")
            explain_at = time.monotonic() + _EXPLAIN_EVERY_SECONDS
        return found

    wait_until(poll, what, timeout_seconds)
