"""Continue tokens for paged lists. A token holds a revision and a key, so it works on any replica."""

import base64
from typing import Annotated, Literal, NamedTuple

import msgspec

from vnodeslice_server.machinery.errors import StatusError, bad_request

LATEST = -1
"""A token with this revision continues at the newest revision, so the whole list is not consistent."""
_MAX_TOKEN_LENGTH = 2048


class _Token(msgspec.Struct):
    v: Literal["meta.k8s.io/v1"]
    rv: Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]
    start: str


class Continuation(NamedTuple):
    revision: int
    start: str

    def encode(self) -> str:
        token = msgspec.json.encode(_Token("meta.k8s.io/v1", self.revision, self.start))
        return base64.urlsafe_b64encode(token).rstrip(b"=").decode()

    @classmethod
    def decode(cls, text: str) -> "Continuation":
        if len(text) > _MAX_TOKEN_LENGTH:
            raise _invalid("it is too long")
        try:
            data = base64.b64decode(text + "=" * (-len(text) % 4), altchars=b"-_", validate=True)
            token = msgspec.json.decode(data, type=_Token)
        except (ValueError, msgspec.DecodeError, RecursionError):
            raise _invalid("it was not issued by this server") from None
        if token.rv == 0:
            raise _invalid("incorrect encoded start resourceVersion")
        start = token.start.removeprefix("/")
        # normpath is avoided: before Python 3.11.5 it cuts a path at the NUL that ends every start key.
        if {"", ".", ".."} & set(start.split("/")):
            raise _invalid("its start key is empty or not a clean path")
        return cls(max(token.rv, LATEST), start)


def _invalid(why: str) -> StatusError:
    return bad_request(f"invalid continue token: continue key is not valid: {why}")
