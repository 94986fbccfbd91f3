"""What the filters find out about a request, for one another and for the endpoints."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from starlette.types import Scope

_SCOPE_KEY = "vnodeslice.call"
HUNG_UP_STATE_KEY = "vnodeslice.hung-up"
"""In a connection's state: a future that is done once the client has gone."""
MAX_SECONDS = 60.0


class User(NamedTuple):
    name: str
    groups: tuple[str, ...] = ()
    uid: str = ""
    extra: tuple[tuple[str, tuple[str, ...]], ...] = ()
    proxied: bool = False
    """Whether the front proxy speaks for it."""


ANONYMOUS = User("system:anonymous", ("system:unauthenticated",))


class RequestInfo(NamedTuple):
    """What is asked for, in the terms of authorization. Without a `resource` it is only a path."""

    verb: str
    path: str
    group: str = ""
    version: str = ""
    resource: str = ""
    subresource: str = ""
    namespace: str = ""
    name: str = ""


Authorize = Callable[[User, RequestInfo], Awaitable[None]]
"""Returns if the user may, and raises a StatusError if not."""


def _nothing() -> None:
    pass


@dataclass
class Call:
    info: RequestInfo
    query: Mapping[str, str]
    """The first value of each parameter. It is parsed once, so that what is authorized is what is served."""
    user: User = ANONYMOUS
    timeout_seconds: float = MAX_SECONDS
    response_headers: list[tuple[bytes, bytes]] = field(default_factory=list)
    """Added to the response, whether it serves or refuses."""
    release_seats: Callable[[], None] = _nothing
    """For an endpoint that has done its work and will now mostly wait. It may be called more than once."""

    def attach(self, scope: Scope) -> None:
        scope[_SCOPE_KEY] = self

    @staticmethod
    def of(scope: Scope) -> "Call":
        call: Call = scope[_SCOPE_KEY]
        return call


def is_true(value: str | None) -> bool:
    """A boolean parameter as Kubernetes reads it: even an empty one is true."""
    return value is not None and value.lower() not in ("0", "false")
