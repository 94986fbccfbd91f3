"""Rejects the requests that arrive after the server has stopped listening."""

from collections.abc import Callable

from starlette.types import ASGIApp, Receive, Scope, Send

from vnodeslice_server.machinery import errors


class ShutdownGate:
    def __init__(self, app: ASGIApp, stopped: Callable[[], bool]) -> None:
        self._app = app
        self._stopped = stopped

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._stopped():
            raise errors.unavailable("this replica is shutting down")
        await self._app(scope, receive, send)
