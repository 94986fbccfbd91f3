"""Reads the live objects of an installation from a cluster."""

import base64

from vnodeslice_tools import shipped
from vnodeslice_tools.cluster import Cluster, check_name, collection_path
from vnodeslice_tools.errors import ToolError
from vnodeslice_tools.installation import pod_problems, rollouts
from vnodeslice_tools.installation.rendering import base_in, etcd_servers, secret_name
from vnodeslice_tools.shipped import Manifest

_WORKLOADS = {"Deployment": shipped.NAME, "StatefulSet": shipped.ETCD}
_OURS = f"app.kubernetes.io/name={shipped.NAME}"


def server_namespace(cluster: Cluster, requested: str | None) -> str:
    """Find the cluster's only installation from its ClusterRoleBinding, which precedes the APIService."""
    if requested is not None:
        check_name("namespace", requested)
    binding = cluster.find("/apis/rbac.authorization.k8s.io/v1/clusterrolebindings/vnodeslice-server")
    if not binding or not binding.get("subjects"):
        return requested or shipped.NAMESPACE
    found = str(binding["subjects"][0]["namespace"])
    if requested not in {None, found}:
        raise ToolError(f"vnodeslice is installed in the namespace {found}, not {requested}")
    return found


def secret(cluster: Cluster, namespace: str, name: str) -> Manifest | None:
    return cluster.find(f"/api/v1/namespaces/{namespace}/secrets/{secret_name(name)}")


def secret_value(item: Manifest, key: str) -> bytes:
    if key not in item.get("data", {}):
        raise ToolError(f"the Secret {item['metadata']['name']} has no {key}")
    return base64.b64decode(item["data"][key])


def workload(cluster: Cluster, namespace: str, kind: str) -> Manifest | None:
    return cluster.find(f"/apis/apps/v1/namespaces/{namespace}/{kind.lower()}s/{_WORKLOADS[kind]}")


def workloads(cluster: Cluster, namespace: str) -> list[Manifest]:
    return [found for kind in _WORKLOADS if (found := workload(cluster, namespace, kind))]


def external_etcd_servers(cluster: Cluster, namespace: str) -> str | None:
    """Return the etcd addresses of an installed server, unless it uses the bundled etcd."""
    deployment = workload(cluster, namespace, "Deployment")
    own = etcd_servers(shipped.pick(base_in(namespace), "Deployment", shipped.NAME))
    servers = etcd_servers(deployment) if deployment else own
    return None if set(servers.split(",")) <= set(own.split(",")) else servers


def find_all(cluster: Cluster, api_version: str, kind: str, namespace: str, selector: str) -> list[Manifest]:
    blank = shipped.new_object(api_version, kind, namespace=namespace)
    return [blank | item for item in cluster.get(collection_path(blank), labelSelector=selector)["items"]]


def claims(cluster: Cluster, namespace: str) -> list[Manifest]:
    selector = f"{_OURS},app.kubernetes.io/component=etcd"
    return find_all(cluster, "v1", "PersistentVolumeClaim", namespace, selector)


def check_etcd_rollout(cluster: Cluster, namespace: str, template: Manifest | None = None) -> None:
    """Refuse to restart etcd's pods, for this template or any, if that could cost etcd its quorum.

    This is the rule of manifests/base/etcd-rollout.yaml, which an older installation does not have.
    """
    existing = workload(cluster, namespace, "StatefulSet")
    if existing is None or existing["spec"]["template"] == template:
        return
    spec, status = existing["spec"], existing["status"]
    ready, wanted = status.get("readyReplicas", 0), spec["replicas"]
    rolls_by_itself = spec["updateStrategy"]["type"] != "OnDelete"
    if rolls_by_itself and wanted / 2 < ready < wanted and status.get("updatedReplicas") != 1:
        problem = (
            f"only {ready} of {wanted} etcd members are ready, so restarting another would cost the quorum. "
            'Nothing was changed. See "Change etcd while a member is down" in docs/operations/runbooks.md.'
        )
        raise ToolError("\n".join([problem, *why_not_ready(cluster, namespace)]))


def why_not_ready(cluster: Cluster, namespace: str) -> list[str]:
    """Return what the pods that are not ready, their claims and their controllers report."""
    pods = find_all(cluster, "v1", "Pod", namespace, _OURS)
    unready = [pod for pod in pods if shipped.condition(pod, "Ready").get("status") != "True"]
    reasons = [reason for pod in unready for reason in pod_problems.in_status(pod)]
    subjects = [*unready, *(c for c in claims(cluster, namespace) if not c["spec"].get("volumeName"))]
    for item in workloads(cluster, namespace):
        if failure := shipped.condition(item, "ReplicaFailure"):
            reasons.append(f"Deployment {shipped.NAME}: {failure['reason']}: {failure['message']}")
        elif item["status"].get("replicas", 0) < item["spec"]["replicas"]:
            subjects.append(item)
    for subject in subjects:
        selector = f"involvedObject.uid={subject['metadata']['uid']}"
        events = cluster.get(f"/api/v1/namespaces/{namespace}/events", fieldSelector=selector)
        reasons += pod_problems.in_events(events["items"])
    if running := list(filter(rollouts.is_running, blocking_etcd_pods(cluster, namespace))):
        reasons.append(rollouts.advice(running))
    return pod_problems.without_repeats(reasons)


def blocking_etcd_pods(cluster: Cluster, namespace: str) -> list[Manifest]:
    existing = workload(cluster, namespace, "StatefulSet")
    if existing is None or existing["status"].get("readyReplicas"):
        return []
    return rollouts.blocking_pods(existing, find_all(cluster, "v1", "Pod", namespace, _OURS))


def unfinished_rollout(cluster: Cluster, namespace: str) -> str | None:
    """Return the reason, if any, why not every server and etcd pod is up to date and available."""
    for item in workloads(cluster, namespace):
        status, wanted = item.get("status", {}), item["spec"]["replicas"]
        name = f"the {item['kind']} {item['metadata']['name']}"
        if status.get("observedGeneration", 0) < item["metadata"]["generation"]:
            return f"{name} has not begun its rollout"
        total, updated, available = (
            status.get(key, 0) for key in ("replicas", "updatedReplicas", "availableReplicas")
        )
        if not total == updated == available == wanted:
            return f"{name} wants {wanted} pods and has {total}: {updated} up to date, {available} available"
    return None
