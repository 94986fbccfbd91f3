"""`vnodeslice why`: collects facts about one key from the cluster, and then from the key's owner."""

import asyncio
import re
from typing import Any

import msgspec

from vnodeslice._api.hashing import format_bound
from vnodeslice._api.kinds import resource_path, slice_name
from vnodeslice._api.ranges import point_of
from vnodeslice._informer.resource import Resource
from vnodeslice._kube.discovery import ApiResource
from vnodeslice_tools.cluster import Cluster
from vnodeslice_tools.errors import ToolError
from vnodeslice_tools.inspecting.diagnosis import KeyFacts, KeyPage
from vnodeslice_tools.inspecting.health_port import ANOTHER_MEMBER, NoPage, check_address, fetch_page
from vnodeslice_tools.shipped import Manifest

# Some kinds, such as Role, allow nearly any text in a name. A surrogate stands for a byte that is not UTF-8.
_KEY = re.compile(r"(?:[^/\s\ud800-\udfff]*/)?[^/\ud800-\udfff]+")


def collect_key_facts(
    cluster: Cluster, ring: Manifest, key: str, *, resource: str | None, address: str | None
) -> KeyFacts:
    if not _KEY.fullmatch(key):
        raise ToolError(f"{key!r} is not a valid key: use NAMESPACE/NAME, or NAME if it is cluster-scoped")
    check_address(address)
    namespace, spec = ring["metadata"]["namespace"], ring["spec"]
    object_key = key if "/" in key else f"/{key}"
    if spec["shardBy"] == "UID" and (resource or "/" in key):
        key = _uid_of(cluster, resource, key)
    elif spec["shardBy"] == "Name" and "/" not in key:
        key = object_key
    point = point_of(spec["shardBy"], key)
    name = slice_name(ring["metadata"]["name"], point * spec["slices"] >> 64)
    vslice = cluster.find(resource_path("virtualnodeslices", namespace, name))
    facts = KeyFacts(
        ring=ring, key=key, object_key=object_key, hash=format_bound(point), slice_name=name, vslice=vslice
    )
    if holder := facts.status.get("owner"):
        member = cluster.find(resource_path("members", namespace, holder["name"]))
        if member and member["metadata"]["uid"] == holder["uid"]:
            facts.owner = member
            facts.address = address or member["spec"].get("address", "")
    if facts.owner and facts.address:
        try:
            facts.page = asyncio.run(_fetch_key_page(facts.address, key, facts.owner["metadata"]["name"]))
        except NoPage as error:
            facts.health_error = str(error)
    return facts


def _uid_of(cluster: Cluster, resource: str | None, key: str) -> str:
    if resource is None:
        raise ToolError(
            "this Ring is sharded by UID: give the object's uid, or add its resource, "
            "as in --resource v1/configmaps"
        )
    api_version, _, plural = resource.rpartition("/")
    namespace, _, name = key.rpartition("/")
    try:
        Resource(resource)
        path = ApiResource(api_version, plural, "", namespaced=True).path(namespace, name)
    except ValueError as error:
        raise ToolError(str(error)) from None
    if (found := cluster.find(path)) is None:
        raise ToolError(f"{resource} has no object {key}, so its uid cannot be looked up")
    return str(found["metadata"]["uid"])


async def _fetch_key_page(address: str, key: str, member: str) -> KeyPage:
    page = await fetch_page(address, "/key", {"key": key, "format": "json"}, KeyPage)
    if page.member.name != member:
        raise NoPage(ANOTHER_MEMBER)
    return page


def report(facts: KeyFacts, cause: str) -> dict[str, Any]:
    """Return the output of `-o json`."""
    status = facts.status
    return {
        "namespace": facts.ring["metadata"]["namespace"],
        "ring": facts.ring["metadata"]["name"],
        "key": facts.key,
        "hash": facts.hash,
        "slice": facts.slice_name,
        "phase": status.get("phase"),
        "token": status["epoch"] if "owner" in status else None,
        "owner": status.get("owner", {}).get("name"),
        "ownerPhase": facts.owner and facts.owner["status"]["phase"],
        "target": status.get("target", {}).get("name"),
        "pinnedTo": facts.vslice and facts.vslice["spec"].get("pinnedTo"),
        "address": facts.address or None,
        "health": msgspec.to_builtins(facts.page),
        "healthError": facts.health_error or None,
        "deferrable": facts.deferred,
        "crashLoop": status.get("crashLoop"),
        "ownerHealth": facts.owner and facts.owner["status"].get("health"),
        "membersDiffer": facts.members_differ or None,
        "cause": cause,
    }
