"""Finds the Ring that a command names, or says what there is instead."""

import re

from vnodeslice._api.kinds import API_VERSION, MAX_RING_NAME_LENGTH, resource_path
from vnodeslice_tools.cluster import Cluster, ClusterError
from vnodeslice_tools.errors import ToolError
from vnodeslice_tools.shipped import Manifest

_LABEL = re.compile(r"[a-z0-9]([a-z0-9-]*[a-z0-9])?")
_RINGS_NAMED = 5


def find_ring(cluster: Cluster, namespace: str | None, name: str) -> Manifest:
    namespace = namespace or cluster.credentials.namespace
    for what, text, most in (("namespace", namespace, 63), ("Ring", name, MAX_RING_NAME_LENGTH)):
        if len(text) > most or not _LABEL.fullmatch(text):
            raise ToolError(f"{text!r} is not a {what}'s name: use up to {most} of a-z, 0-9 and '-'")
    try:
        ring: Manifest | None = cluster.find(resource_path("rings", namespace, name))
    except ClusterError as error:
        if error.code != 503:
            raise
        raise ToolError(f"vnodeslice's API does not answer ({error}). Run `vnodeslice doctor`.") from None
    if ring is None:
        raise ToolError(
            f"there is no Ring {name} in the namespace {namespace}. {_alternatives(cluster, name)}"
        )
    return ring


def _alternatives(cluster: Cluster, name: str) -> str:
    try:
        listed = cluster.get(f"/apis/{API_VERSION}/rings", limit=500)["items"]
    except ClusterError as error:
        return "vnodeslice is not installed in this cluster." if error.code == 404 else "Is -n right?"
    found = sorted((ring["metadata"] for ring in listed), key=lambda metadata: metadata["name"] != name)
    named = ", ".join(f"{each['name']} -n {each['namespace']}" for each in found[:_RINGS_NAMED])
    return f"Try: {named}" if named else "The cluster has none."
