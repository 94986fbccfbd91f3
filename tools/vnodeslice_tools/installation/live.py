"""Reads the live objects of an installation from a cluster."""

import base64

from vnodeslice_tools import shipped
from vnodeslice_tools.cluster import Cluster, check_name
from vnodeslice_tools.errors import ToolError
from vnodeslice_tools.installation.rendering import base_in, etcd_servers, secret_name
from vnodeslice_tools.shipped import Manifest

_WORKLOADS = {"Deployment": shipped.NAME, "StatefulSet": shipped.ETCD}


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
    return etcd_servers(deployment) if deployment and etcd_servers(deployment) != own else None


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
