"""The errors that a request to an API server can raise.

VnodesliceError
├── ConfigurationError   the user must fix an argument, a kubeconfig or RBAC
├── ApiError             the server answered with an error
└── Unreachable          no complete answer came; a write may or may not have happened
"""

from typing import Any

import msgspec

_MAX_MESSAGE_LENGTH = 2000
_MAX_DESCRIPTION_LENGTH = 500


def printable(text: str) -> str:
    """Escape control characters, so that untrusted text cannot forge a log line or control a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def describe_error(error: BaseException) -> str:
    """Describe a handler's error. This must not raise, or its key would stay held."""
    try:
        text = str(error)
    except Exception:
        text = "its message cannot be shown"
    return printable(f"{type(error).__name__}: {text}"[:_MAX_DESCRIPTION_LENGTH])


class VnodesliceError(Exception):
    """The base class of all of this library's exceptions."""


class ConfigurationError(VnodesliceError):
    """A mistake in the setup that retrying cannot fix. The message says what is wrong, and how to fix it."""


class Unreachable(VnodesliceError):
    """A transport failure or a timeout. The request may have taken effect all the same."""


class _Status(msgspec.Struct):
    kind: str
    code: int = 0
    reason: str = ""
    message: str = ""
    details: dict[str, Any] | None = None


class ApiError(VnodesliceError):
    """An error response from an API server. `reason` is empty if the response was not a Status."""

    def __init__(
        self,
        code: int,
        reason: str = "",
        message: str = "",
        *,
        details: dict[str, Any] | None = None,
        retry_after: float | None = None,
    ) -> None:
        super().__init__(code, reason, message)
        self.code = code
        self.reason = reason
        self.message = message
        self.details = details or {}
        self.retry_after = retry_after
        # A gated write sets this if the error looks like a lost race, but a retry will meet it again.
        self._lasting = False

    def __str__(self) -> str:
        head = f"{self.code} {self.reason}".rstrip()
        return printable(f"{head}: {self.message}" if self.message else head)


def parse_error(body: bytes, code: int = 500, retry_after: str | None = None) -> ApiError:
    """Parse the error in a response's body, or in the object of a watch's ERROR event."""
    delay = float(retry_after) if retry_after and retry_after.isascii() and retry_after.isdigit() else None
    try:
        status = msgspec.json.decode(body, type=_Status)
    except (msgspec.MsgspecError, UnicodeError, RecursionError):
        status = None
    if status is None or status.kind != "Status":
        text = body[:_MAX_MESSAGE_LENGTH].decode(errors="replace").strip()
        return ApiError(code, "", text, retry_after=delay)
    hint = (status.details or {}).get("retryAfterSeconds")
    if delay is None and isinstance(hint, int) and hint > 0:
        delay = float(hint)
    return ApiError(
        status.code or code, status.reason, status.message, details=status.details, retry_after=delay
    )


def first_cause(outcome: object) -> str:
    """The reason of the first cause in an ApiError's details, or ""."""
    match outcome:
        case ApiError(details={"causes": [{"reason": str(reason)}, *_]}):
            return reason
    return ""
