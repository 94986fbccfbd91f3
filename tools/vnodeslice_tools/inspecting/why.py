"""`vnodeslice why`: collects facts about one key from the cluster, and then from the key's owner."""

import asyncio
import re
from typing import Any

import aiohttp
import msgspec

from vnodeslice._api.hashing import format_bound
from vnodeslice._api.kinds import resource_path, slice_name
from vnodeslice._api.ranges import point_of
from vnodeslice._informer.resource import Resource
from vnodeslice._kube.discovery import ApiResource
from vnodeslice_tools.cluster import Cluster
from vnodeslice_tools.errors import ToolError
from vnodeslice_tools.inspecting.diagnosis import KeyFacts, KeyPage
from vnodeslice_tools.shipped import Manifest

_ADDRESS = re.compile(r"(?:[A-Za-z0-9_][A-Za-z0-9._-]*|\[[0-9A-Fa-f:.]+\]):[0-9]{1,5}")
_KEY = re.compile(r"(?:[^/\s]*/)?[^/\s]+")
_HEALTH_SECONDS = 3
_MAX_PAGE_BYTES = 1 << 20


def collect_key_facts(
    cluster: Cluster, ring: Manifest, key: str, *, resource: str | None, address: str | None
) -> KeyFacts:
    if not _KEY.fullmatch(key) or not key.isprintable():
        raise ToolError(f"{key!r} is not a valid key: use NAMESPACE/NAME, or NAME if it is cluster-scoped")
    if address is not None and not _ADDRESS.fullmatch(address):
        raise ToolError(f"--address must be HOST:PORT, not {address!r}")
    namespace, spec = ring["metadata"]["namespace"], ring["spec"]
    if spec["shardBy"] == "UID" and (resource or "/" in key):
        key = _uid_of(cluster, resource, key)
    elif spec["shardBy"] == "Name" and "/" not in key:
        key = f"/{key}"
    point = point_of(spec["shardBy"], key)
    name = slice_name(ring["metadata"]["name"], point * spec["slices"] >> 64)
    vslice = cluster.find(resource_path("virtualnodeslices", namespace, name))
    facts = KeyFacts(ring=ring, key=key, hash=format_bound(point), slice_name=name, vslice=vslice)
    if holder := facts.status.get("owner"):
        member = cluster.find(resource_path("members", namespace, holder["name"]))
        if member and member["metadata"]["uid"] == holder["uid"]:
            facts.owner = member
            facts.address = address or member["spec"].get("address", "")
    if facts.owner and facts.address:
        answer = asyncio.run(_fetch_key_page(facts.address, key, facts.owner["metadata"]["name"]))
        facts.page, facts.health_error = (None, answer) if isinstance(answer, str) else (answer, "")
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


async def _fetch_key_page(address: str, key: str, member: str) -> KeyPage | str:
    """Fetch the owner's page on the key, or return the reason why that failed.

    A member chooses its own address, so the address is untrusted. No credentials are sent, redirects are not
    followed, and a response is shown only if it is a valid page.
    """
    if not _ADDRESS.fullmatch(address):
        return "the address is not HOST:PORT"
    params = {"key": key, "format": "json"}
    try:
        async with (
            asyncio.timeout(_HEALTH_SECONDS),
            aiohttp.ClientSession() as session,
            session.get(f"http://{address}/key", params=params, allow_redirects=False) as response,
        ):
            page = _decode(await _read(response)) if response.status == 200 else None
    except TimeoutError:
        return f"no answer within {_HEALTH_SECONDS} s"
    except (aiohttp.ClientConnectorError, aiohttp.InvalidURL, UnicodeError):
        return "cannot connect"
    except (aiohttp.ClientError, OSError):
        page = None
    if page is None:
        return "the address is not a member's health port"
    return page if page.member.name == member else "the address belongs to another member"


async def _read(response: aiohttp.ClientResponse) -> bytes:
    body = b""
    while len(body) < _MAX_PAGE_BYTES and (chunk := await response.content.read(_MAX_PAGE_BYTES)):
        body += chunk
    return body


def _decode(body: bytes) -> KeyPage | None:
    try:
        return msgspec.json.decode(body, type=KeyPage)
    except (msgspec.MsgspecError, UnicodeError, RecursionError):
        return None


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
        "cause": cause,
    }
