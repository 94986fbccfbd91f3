"""Reads JSON pages from a member's health port.

A member chooses its own address, so the address is untrusted. No credentials are sent, redirects are not
followed, and a response is used only if it is a valid page.
"""

import asyncio
import re
from typing import TypeVar

import aiohttp
import msgspec

from vnodeslice_tools.errors import ToolError

_Page = TypeVar("_Page")

ANOTHER_MEMBER = "the address belongs to another member"

_ADDRESS = re.compile(r"(?:[A-Za-z0-9_][A-Za-z0-9._-]*|\[[0-9A-Fa-f:.]+\]):[0-9]{1,5}")
_TIMEOUT_SECONDS = 3


class NoPage(Exception):
    """The message says why the page could not be read."""


def check_address(address: str | None) -> None:
    if address is not None and not _ADDRESS.fullmatch(address):
        raise ToolError(f"--address must be HOST:PORT, not {address!r}")


async def fetch_page(
    address: str, path: str, params: dict[str, str], kind: type[_Page], max_bytes: int = 1 << 20
) -> _Page:
    if not _ADDRESS.fullmatch(address):
        raise NoPage("the address is not HOST:PORT")
    try:
        async with (
            asyncio.timeout(_TIMEOUT_SECONDS),
            aiohttp.ClientSession() as session,
            session.get(f"http://{address}{path}", params=params, allow_redirects=False) as response,
        ):
            page = _decode(await _read(response, max_bytes), kind) if response.status == 200 else None
    except TimeoutError:
        raise NoPage(f"no answer within {_TIMEOUT_SECONDS} s") from None
    except (aiohttp.ClientConnectorError, aiohttp.InvalidURL, UnicodeError):
        raise NoPage("cannot connect") from None
    except (aiohttp.ClientError, OSError):
        page = None
    if page is None:
        raise NoPage("the address is not a member's health port")
    return page


async def _read(response: aiohttp.ClientResponse, max_bytes: int) -> bytearray:
    body = bytearray()
    while chunk := await response.content.read(max_bytes - len(body)):
        body += chunk
    return body


def _decode(body: bytearray, kind: type[_Page]) -> _Page | None:
    try:
        return msgspec.json.decode(body, type=kind)
    except (msgspec.MsgspecError, UnicodeError, RecursionError):
        return None
