"""API errors in Kubernetes' form: a Status, with one cause for each invalid field."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

_MAX_SHOWN_VALUE = 256
MAX_CAUSES = 100


class StatusError(Exception):
    def __init__(self, code: int, reason: str, message: str, details: dict[str, Any] | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.reason = reason
        self.message = message
        self.details = details or {}
        self.metadata: dict[str, Any] = {}
        self.warnings: list[str] = []

    @property
    def retry_after_seconds(self) -> int:
        return int(self.details.get("retryAfterSeconds", 0))

    def status(self) -> dict[str, Any]:
        return {
            "kind": "Status",
            "apiVersion": "v1",
            "metadata": self.metadata,
            "status": "Failure",
            "message": self.message,
            "reason": self.reason,
            **({"details": self.details} if self.details else {}),
            "code": self.code,
        }


def quoted(value: object) -> str:
    """Quote, escape and truncate a user's value, so that it is safe in a message."""
    text = json.dumps(value, default=str)
    return text if len(text) <= _MAX_SHOWN_VALUE else text[:_MAX_SHOWN_VALUE] + "..."


def escaped(text: str) -> str:
    """Escape and truncate a user's text without quoting it, as for a key in a field path."""
    return quoted(text)[1:].removesuffix('"')


@dataclass(frozen=True, slots=True)
class FieldError:
    reason: str
    field: str
    message: str

    @classmethod
    def invalid(cls, field: str, value: object, why: str) -> "FieldError":
        return cls("FieldValueInvalid", field, f"Invalid value: {quoted(value)}: {why}")

    @classmethod
    def each(cls, field: str, value: object, problems: Iterable[str]) -> list["FieldError"]:
        """Return one error for each problem with the value."""
        return [cls.invalid(field, value, why) for why in problems]

    @classmethod
    def required(cls, field: str, why: str = "") -> "FieldError":
        return cls("FieldValueRequired", field, f"Required value: {why}" if why else "Required value")

    @classmethod
    def forbidden(cls, field: str, why: str) -> "FieldError":
        return cls("FieldValueForbidden", field, f"Forbidden: {why}")

    @classmethod
    def unsupported(cls, field: str, value: object, supported: Iterable[str]) -> "FieldError":
        choices = ", ".join(map(quoted, supported))
        message = f"Unsupported value: {quoted(value)}: supported values: {choices}"
        return cls("FieldValueNotSupported", field, message)

    @classmethod
    def wrong_type(cls, field: str, found: str, wanted: str) -> "FieldError":
        why = f"{field} in body must be of type {wanted}: {quoted(found)}"
        return cls("FieldValueTypeInvalid", field, f"Invalid value: {quoted(found)}: {why}")

    @classmethod
    def too_long(cls, field: str, limit: int) -> "FieldError":
        return cls("FieldValueTooLong", field, f"Too long: may not be more than {limit} bytes")

    @classmethod
    def too_many(cls, field: str, count: int, limit: int) -> "FieldError":
        return cls("FieldValueTooMany", field, f"Too many: {count}: must have at most {limit} items")

    @classmethod
    def immutable(cls, field: str, value: object) -> "FieldError":
        return cls.invalid(field, value, "field is immutable")


@dataclass(frozen=True, slots=True)
class ResourceOrKind:
    """What an error is about: a resource (`rings`), or for `invalid` a kind (`Ring`), and its group."""

    group: str
    name: str

    def __str__(self) -> str:
        return f"{self.name}.{self.group}" if self.group else self.name

    def details(self, name: str) -> dict[str, Any]:
        fields = {"name": name[:_MAX_SHOWN_VALUE], "group": self.group, "kind": self.name}
        return {key: value for key, value in fields.items() if value}


def bad_request(message: str) -> StatusError:
    return StatusError(400, "BadRequest", message)


def unauthorized() -> StatusError:
    return StatusError(401, "Unauthorized", "Unauthorized")


def forbidden(resource: ResourceOrKind, name: str, why: str) -> StatusError:
    what = f"{resource} {quoted(name)}" if name else str(resource)
    message = f"{what} is forbidden: {why}" if what else f"forbidden: {why}"
    return StatusError(403, "Forbidden", message, resource.details(name))


def not_found(resource: ResourceOrKind, name: str) -> StatusError:
    return StatusError(404, "NotFound", f"{resource} {quoted(name)} not found", resource.details(name))


def method_not_allowed(resource: ResourceOrKind, verb: str) -> StatusError:
    message = f"{verb} is not supported on resources of kind {quoted(str(resource))}"
    return StatusError(405, "MethodNotAllowed", message, resource.details(""))


def already_exists(resource: ResourceOrKind, name: str, *, terminating: bool = False) -> StatusError:
    prefix = "object is being deleted: " if terminating else ""
    message = f"{prefix}{resource} {quoted(name)} already exists"
    return StatusError(409, "AlreadyExists", message, resource.details(name))


def conflict(resource: ResourceOrKind, name: str, why: str) -> StatusError:
    message = f"Operation cannot be fulfilled on {resource} {quoted(name)}: {why}"
    return StatusError(409, "Conflict", message, resource.details(name))


def expired(message: str) -> StatusError:
    return StatusError(410, "Expired", message)


def too_large(what: str) -> StatusError:
    return StatusError(413, "RequestEntityTooLarge", f"Request entity too large: {what}")


def unsupported_media_type(accepted: Iterable[str]) -> StatusError:
    message = "the body of the request was in an unknown format - accepted media types include: "
    return StatusError(415, "UnsupportedMediaType", message + ", ".join(accepted))


def invalid(kind: ResourceOrKind, name: str, errors: Sequence[FieldError]) -> StatusError:
    errors = errors[:MAX_CAUSES]
    listed = ", ".join(f"{error.field}: {error.message}" for error in errors)
    message = f"{kind} {quoted(name)} is invalid: " + (f"[{listed}]" if len(errors) > 1 else listed)
    causes = [{"reason": error.reason, "message": error.message, "field": error.field} for error in errors]
    return StatusError(422, "Invalid", message, {**kind.details(name), "causes": causes})


def too_many_requests(message: str, retry_after_seconds: int) -> StatusError:
    return StatusError(429, "TooManyRequests", message, {"retryAfterSeconds": retry_after_seconds})


def internal(why: str) -> StatusError:
    return StatusError(
        500, "InternalError", f"Internal error occurred: {why}", {"causes": [{"message": why}]}
    )


def unavailable(message: str) -> StatusError:
    return StatusError(503, "ServiceUnavailable", message, {"retryAfterSeconds": 1})


def timeout(why: str) -> StatusError:
    return StatusError(504, "Timeout", f"Timeout: {why}")
