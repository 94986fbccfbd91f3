"""`vnodeslice why --failing`: collects failing keys from the Members and their health ports."""

import asyncio

from msgspec import Struct

from vnodeslice._api.kinds import FailingKey, resource_path
from vnodeslice_tools.cluster import Cluster
from vnodeslice_tools.errors import ToolError
from vnodeslice_tools.inspecting.diagnosis import KeyPage
from vnodeslice_tools.inspecting.failing import MemberFailures
from vnodeslice_tools.inspecting.health_port import ANOTHER_MEMBER, NoPage, check_address, fetch_page
from vnodeslice_tools.shipped import Manifest

_MAX_MEMBERS_ASKED = 32
_MAX_PAGE_BYTES = 16 << 20


class _FailingPage(Struct):
    """The response of a member's health port to `/failing`."""

    count: int
    keys: list[FailingKey]


def collect_failures(cluster: Cluster, ring: Manifest, address: str | None) -> list[MemberFailures]:
    check_address(address)
    path = resource_path("members", ring["metadata"]["namespace"])
    listed = cluster.get(path, fieldSelector=f"spec.ring={ring['metadata']['name']}")["items"]
    members = [MemberFailures.from_status(member) for member in listed]
    asyncio.run(complete_lists(members, address))
    return members


async def complete_lists(members: list[MemberFailures], address: str | None) -> None:
    """Replace each list that a Member's status cuts short. `address` is the health port of any one member."""
    others = members
    if address is not None:
        chosen = await _ask_at(address, members)
        others = [member for member in members if member is not chosen]
    cut = sorted((member for member in others if member.cut), key=lambda member: -member.count)
    for member in cut:
        member.cut_because = "it has no health_port"
    reachable = [member for member in cut if member.address]
    for member in reachable[_MAX_MEMBERS_ASKED:]:
        member.cut_because = (
            f"only {_MAX_MEMBERS_ASKED} members are asked, so give --address {member.address}"
        )
    await asyncio.gather(*map(_ask, reachable[:_MAX_MEMBERS_ASKED]))


async def _ask_at(address: str, members: list[MemberFailures]) -> MemberFailures:
    try:
        name = await _name_at(address)
        member = next((member for member in members if member.name == name), None)
        if member is None:
            raise NoPage("it does not belong to a member of this ring")
        if member.reports:
            await _read_list(address, member)
    except NoPage as error:
        raise ToolError(f"--address {address}: {error}") from None
    return member


async def _ask(member: MemberFailures) -> None:
    try:
        if await _name_at(member.address) != member.name:
            raise NoPage(ANOTHER_MEMBER)
        await _read_list(member.address, member)
    except NoPage as error:
        member.cut_because = (
            f"its health port {member.address} gave no list ({error}). "
            "From outside the cluster, port-forward to it and give --address"
        )


async def _name_at(address: str) -> str:
    """A pod's address can pass to another pod, and only the page on a key says which member answers."""
    return (await fetch_page(address, "/key", {"key": "any/key", "format": "json"}, KeyPage)).member.name


async def _read_list(address: str, member: MemberFailures) -> None:
    page = await fetch_page(address, "/failing", {}, _FailingPage, _MAX_PAGE_BYTES)
    member.count, member.keys = max(page.count, len(page.keys)), page.keys
    member.cut_because = "its health port lists no more"
