"""Turns any exception from an inner filter or an endpoint into a Status response."""

import logging

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from vnodeslice_server.endpoints.responses import status_response
from vnodeslice_server.machinery import errors
from vnodeslice_server.machinery.errors import StatusError
from vnodeslice_server.storage.errors import StorageError

log = logging.getLogger(__name__)


def as_status(error: Exception) -> StatusError:
    if isinstance(error, StatusError):
        return error
    if isinstance(error, StorageError):
        return error.as_status()
    return errors.internal("the server's log has the cause")


class Recovery:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = False

        async def wrapped_send(message: Message) -> None:
            nonlocal started
            if message["type"] == "http.response.start":
                started = True
                headers = message["headers"] = list(message["headers"])
                if not any(name == b"cache-control" for name, _ in headers):
                    headers.append((b"cache-control", b"no-cache, private"))
            await send(message)

        try:
            await self._app(scope, receive, wrapped_send)
        except Exception as error:
            if not isinstance(error, StatusError | StorageError):
                log.exception("%s %r failed", scope["method"], scope["path"])
            elif started:
                log.info(
                    "%s %r failed after its response had started: %s", scope["method"], scope["path"], error
                )
            # A response that has started is left unfinished, so the client can tell that it is incomplete.
            if not started:
                await status_response(as_status(error))(scope, receive, wrapped_send)
