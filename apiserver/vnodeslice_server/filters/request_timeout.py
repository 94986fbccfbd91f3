"""Ends a request when its client disconnects and, unless it is a watch, after a minute or its `timeout`."""

import asyncio
import re

from starlette.types import ASGIApp, Receive, Scope, Send

from vnodeslice_server.endpoints.request_context import DISCONNECTED_STATE_KEY, MAX_SECONDS, Call
from vnodeslice_server.machinery import errors

_UNITS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1.0, "m": 60.0, "h": 3_600.0}
_PART = re.compile(rf"([0-9]+(?:\.[0-9]*)?|\.[0-9]+)({'|'.join(_UNITS)})")
_MAX_LENGTH = 64


class RequestTimeout:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        call, seconds = Call.of(scope), None
        if call.info.verb != "watch":
            seconds = call.timeout_seconds = timeout_seconds(call.query.get("timeout", ""))
        disconnected: asyncio.Future[None] = scope["state"][DISCONNECTED_STATE_KEY]
        timeout, running = asyncio.timeout(seconds), True

        def cancel(_: object) -> None:
            if running and not timeout.expired():
                timeout.reschedule(0)

        try:
            async with timeout:
                disconnected.add_done_callback(cancel)
                await self._app(scope, receive, send)
        except TimeoutError:
            if not disconnected.done():
                raise errors.timeout("request did not complete within the allotted timeout") from None
        finally:
            running = False
            disconnected.remove_done_callback(cancel)


def timeout_seconds(text: str) -> float:
    """Parse a Go duration, such as `1m30s`."""
    if text in ("", "0"):
        return MAX_SECONDS
    if len(text) > _MAX_LENGTH or _PART.sub("", text):
        raise errors.bad_request(
            f"invalid timeout specified in the request URL: {errors.quoted(text)} is not a duration"
        )
    return min(
        sum(float(number) * _UNITS[unit] for number, unit in _PART.findall(text)) or MAX_SECONDS, MAX_SECONDS
    )
