"""`vnodeslice why`: asks the cluster, and then the owner, what they know of one key."""

import asyncio
import re
from typing import Any

import aiohttp
import msgspec

from vnodeslice._api.hashing import format_bound
from vnodeslice._api.kinds import resource_path, slice_name
from vnodeslice._core.ranges import point_of
from vnodeslice._kube.discovery import ApiResource
from vnodeslice._resource import Resource
from vnodeslice_tools.cluster import Cluster
from vnodeslice_tools.errors import ToolError
from vnodeslice_tools.inspecting.causes import Case, Page
from vnodeslice_tools.shipped import Manifest

_ADDRESS = re.compile(r"(?:[A-Za-z0-9_][A-Za-z0-9._-]*|\[[0-9A-Fa-f:.]+\]):[0-9]{1,5}")
_KEY = re.compile(r"(?:[^/\s]*/)?[^/\s]+")
_HEALTH_SECONDS = 3
_MAX_PAGE_BYTES = 1 << 20


def gather(cluster: Cluster, ring: Manifest, key: str, *, resource: str | None, address: str | None) -> Case:
    if not _KEY.fullmatch(key) or not key.isprintable():
        raise ToolError(f"{key!r} is not a key: give NAMESPACE/NAME, or NAME if it is cluster-scoped")
    if address is not None and not _ADDRESS.fullmatch(address):
        raise ToolError(f"--address must be HOST:PORT, unlike {address!r}")
    namespace, spec = ring["metadata"]["namespace"], ring["spec"]
    if spec["shardBy"] == "UID" and (resource or "/" in key):
        key = _uid_of(cluster, resource, key)
    elif spec["shardBy"] == "Name" and "/" not in key:
        key = f"/{key}"
    point = point_of(spec["shardBy"], key)
    name = slice_name(ring["metadata"]["name"], point * spec["slices"] >> 64)
    piece = cluster.find(resource_path("virtualnodeslices", namespace, name))
    case = Case(ring=ring, key=key, hash=format_bound(point), slice_name=name, piece=piece)
    if holder := case.status.get("owner"):
        member = cluster.find(resource_path("members", namespace, holder["name"]))
        if member and member["metadata"]["uid"] == holder["uid"]:
            case.owner = member
            case.address = address or member["spec"].get("address", "")
    if case.owner and case.address:
        answer = asyncio.run(_ask(case.address, key, case.owner["metadata"]["name"]))
        case.page, case.silence = (None, answer) if isinstance(answer, str) else (answer, "")
    return case


def _uid_of(cluster: Cluster, resource: str | None, key: str) -> str:
    if resource is None:
        raise ToolError(
            "this Ring is sharded by UID: give the object's uid, or its resource too, "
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
        raise ToolError(f"{resource} has no object {key}, so there is no uid to look for")
    return str(found["metadata"]["uid"])


async def _ask(address: str, key: str, member: str) -> Page | str:
    """The owner's page on the key, or why there is none. A member names its address, so it is not trusted:
    it is sent no credentials, is followed nowhere, and nothing of an answer but such a page is shown."""
    if not _ADDRESS.fullmatch(address):
        return "that is not HOST:PORT"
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
        return "what answers there is not a member's health port"
    return page if page.member.name == member else "another member answers there"


async def _read(response: aiohttp.ClientResponse) -> bytes:
    body = b""
    while len(body) < _MAX_PAGE_BYTES and (chunk := await response.content.read(_MAX_PAGE_BYTES)):
        body += chunk
    return body


def _decode(body: bytes) -> Page | None:
    try:
        return msgspec.json.decode(body, type=Page)
    except (msgspec.MsgspecError, UnicodeError, RecursionError):
        return None


def report(case: Case, cause: str) -> dict[str, Any]:
    """For `-o json`."""
    status = case.status
    return {
        "namespace": case.ring["metadata"]["namespace"],
        "ring": case.ring["metadata"]["name"],
        "key": case.key,
        "hash": case.hash,
        "slice": case.slice_name,
        "phase": status.get("phase"),
        "token": status["epoch"] if "owner" in status else None,
        "owner": status.get("owner", {}).get("name"),
        "ownerPhase": case.owner and case.owner["status"]["phase"],
        "target": status.get("target", {}).get("name"),
        "pinnedTo": case.piece and case.piece["spec"].get("pinnedTo"),
        "address": case.address or None,
        "health": msgspec.to_builtins(case.page),
        "healthError": case.silence or None,
        "cause": cause,
    }
