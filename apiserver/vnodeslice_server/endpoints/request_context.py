"""The request context: what the filters learn about a request, and pass to each other and the endpoints."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from starlette.types import Scope

_SCOPE_KEY = "vnodeslice.call"
DISCONNECTED_STATE_KEY = "vnodeslice.disconnected"
"""The key, in a connection's state, of a future that completes when the client disconnects."""
MAX_SECONDS = 60.0
"""The longest that any request except a watch may take."""


class User(NamedTuple):
    name: str
    groups: tuple[str, ...] = ()
    uid: str = ""
    extra: tuple[tuple[str, tuple[str, ...]], ...] = ()
    proxied: bool = False
    """Whether this identity came from the front proxy's request headers."""


ANONYMOUS = User("system:anonymous", ("system:unauthenticated",))


class RequestInfo(NamedTuple):
    """The attributes of a request, as authorization sees them. A non-resource request has no `resource`."""

    verb: str
    path: str
    group: str = ""
    version: str = ""
    resource: str = ""
    subresource: str = ""
    namespace: str = ""
    name: str = ""


Authorize = Callable[[User, RequestInfo], Awaitable[None]]
"""Raises a StatusError unless the user is allowed to make the request."""


def _nothing() -> None:
    pass


@dataclass
class Call:
    info: RequestInfo
    query: Mapping[str, str]
    """The first value of each parameter. It is parsed once, so that what is authorized is what is served."""
    user: User = ANONYMOUS
    timeout_seconds: float = MAX_SECONDS
    streams_seconds: float = 0.0
    """For a watch, how long its response is going to last."""
    write_bytes: int = 0
    """What a write is charged for: its body, and the object that it changes."""
    response_headers: list[tuple[bytes, bytes]] = field(default_factory=list)
    """These headers are added to the response, even if it is an error."""
    release_seats: Callable[[], None] = _nothing
    """Frees the request's flow control seats before a long wait. It may be called more than once."""

    def attach(self, scope: Scope) -> None:
        scope[_SCOPE_KEY] = self

    @staticmethod
    def of(scope: Scope) -> "Call":
        call: Call = scope[_SCOPE_KEY]
        return call


def is_true(value: str | None) -> bool:
    """Parse a boolean query parameter as Kubernetes does, which treats an empty value as true."""
    return value is not None and value.lower() not in ("0", "false")
