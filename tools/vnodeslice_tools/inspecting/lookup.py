"""Finds the Ring that a command names. If it does not exist, the error suggests others."""

from vnodeslice._api.kinds import API_VERSION, MAX_RING_NAME_LENGTH, resource_path
from vnodeslice_tools.cluster import Cluster, ClusterError, check_name
from vnodeslice_tools.errors import ToolError
from vnodeslice_tools.shipped import Manifest

_MAX_SUGGESTIONS = 5


def find_ring(cluster: Cluster, namespace: str | None, name: str) -> Manifest:
    namespace = namespace or cluster.credentials.namespace
    check_name("namespace", namespace)
    check_name("Ring", name, MAX_RING_NAME_LENGTH)
    try:
        ring = cluster.find(resource_path("rings", namespace, name))
    except ClusterError as error:
        if error.code != 503:
            raise
        raise ToolError(f"vnodeslice's API is unavailable ({error}). Run `vnodeslice doctor`.") from None
    if ring is None:
        raise ToolError(
            f"there is no Ring {name} in the namespace {namespace}. {_suggestions(cluster, name)}"
        )
    return ring


def _suggestions(cluster: Cluster, name: str) -> str:
    try:
        listed = cluster.get(f"/apis/{API_VERSION}/rings", limit=500)["items"]
    except ClusterError as error:
        return "vnodeslice is not installed in this cluster." if error.code == 404 else "Check the -n flag."
    found = sorted((ring["metadata"] for ring in listed), key=lambda metadata: metadata["name"] != name)
    named = ", ".join(f"{each['name']} in {each['namespace']}" for each in found[:_MAX_SUGGESTIONS])
    more = ", and more" if len(found) > _MAX_SUGGESTIONS else ""
    return f"These Rings exist: {named}{more}." if named else "The cluster has no Rings."
