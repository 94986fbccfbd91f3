"""Turns a client's JSON document into a typed object, with the same checks as kube-apiserver."""

from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec

from vnodeslice_server.machinery import errors
from vnodeslice_server.machinery.errors import FieldError, ResourceOrKind, quoted
from vnodeslice_server.machinery.limits import MAX_OBJECT_VALUES, MAX_TRACKED_OBJECT_VALUES, measure
from vnodeslice_server.machinery.resources import ResourceInfo
from vnodeslice_server.machinery.schema import prune, schema_of, validate
from vnodeslice_server.storage.records import ObjectT

Document = dict[str, Any]
Validation = Literal["Ignore", "Warn", "Strict"]


@dataclass
class FieldCheck:
    """A request's fieldValidation mode for unknown and duplicate fields, and the resulting warnings."""

    mode: Validation = "Warn"
    duplicates: list[str] = field(default_factory=list)
    in_patch: bool = False
    warnings: list[str] = field(default_factory=list)

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """Attach the warnings to an error response too, because a misspelt field is often its cause."""
        if isinstance(error, errors.StatusError):
            error.warnings = self.warnings

    def enforce(self, unknown: list[str], info: ResourceInfo) -> None:
        problems = [f"duplicate field {quoted(path)}" for path in self.duplicates]
        problems += [f"unknown field {quoted(path)}" for path in unknown]
        self.warnings = problems if self.mode == "Warn" else []
        if self.mode == "Strict" and problems:
            why = f"strict decoding error: {', '.join(problems[:100])}"
            if self.in_patch:
                raise _invalid_patch(why)
            kind = info.kind
            raise errors.bad_request(
                f"{kind} in version {quoted(info.version)} cannot be handled as a {kind}: {why}"
            )


def accept(info: ResourceInfo, value: Any, namespace: str, name: str, check: FieldCheck) -> Document:
    """Check a document against its URL, and return its known fields. `name` is empty on a create."""
    if not isinstance(value, dict):
        if check.in_patch:
            raise _invalid_patch(f"the result must be an object of kind {info.kind}, not {quoted(value)}")
        raise errors.bad_request(f"the body must be an object of kind {info.kind}, not {quoted(value)}")
    for what, key, expected in (("API version", "apiVersion", info.api_version), ("kind", "kind", info.kind)):
        if value.get(key) not in (None, "", expected):
            raise errors.bad_request(
                f"the {what} in the data ({quoted(value[key])}) does not match "
                f"the expected {what} ({expected})"
            )
    document, unknown = prune(schema_of(info.type), value)
    check.enforce(unknown, info)
    metadata = document.get("metadata", {})
    if not isinstance(metadata, dict):
        raise errors.bad_request(f"metadata must be an object, not {quoted(metadata)}")
    if metadata.get("namespace") not in (None, "", namespace):
        raise errors.bad_request(
            "the namespace of the provided object does not match the namespace sent on the request"
        )
    if name and metadata.get("name") != name:
        raise errors.bad_request(
            f"the name of the object ({quoted(metadata.get('name', ''))}) does not match the name on the URL "
            f"({quoted(name)})"
        )
    document.pop("status", None)  # Only the server writes the status.
    metadata = {**metadata, "namespace": namespace}
    if isinstance(owners := metadata.get("ownerReferences"), list):
        distinct = {msgspec.json.encode(owner, order="sorted"): owner for owner in owners}
        if len(distinct) < len(owners):
            metadata["ownerReferences"] = list(distinct.values())
            check.warnings.append(".metadata.ownerReferences contains duplicate entries, which were dropped")
    return {**document, "apiVersion": info.api_version, "kind": info.kind, "metadata": metadata}


def check_values(document: Document) -> None:
    """Reject an object with so many values that each write to it would delay heartbeats."""
    values, _ = measure(document)
    if values > MAX_OBJECT_VALUES:
        managed_values, _ = measure(document["metadata"].get("managedFields"))
        if values > MAX_TRACKED_OBJECT_VALUES or values - managed_values > MAX_OBJECT_VALUES:
            raise errors.too_large(
                f"an object may hold at most {MAX_OBJECT_VALUES} values, "
                f"and {MAX_TRACKED_OBJECT_VALUES} with its managedFields"
            )


def check_types(info: ResourceInfo, config: Document) -> None:
    """An applied document may be incomplete, but a wrong type is reported before any conflict."""
    problems = validate(schema_of(info.type), config)
    _raise_if_invalid(
        info, config, [problem for problem in problems if problem.reason == "FieldValueTypeInvalid"]
    )


def typed(info: ResourceInfo, cls: type[ObjectT], document: Document) -> ObjectT:
    """Return the typed object with its defaults, or raise a 422 that names each invalid field."""
    _raise_if_invalid(info, document, validate(schema_of(cls), document))
    return msgspec.convert(document, cls)


def _raise_if_invalid(info: ResourceInfo, document: Document, problems: list[FieldError]) -> None:
    if problems:
        name = document["metadata"].get("name", "")
        raise errors.invalid(
            ResourceOrKind(info.group, info.kind), name if isinstance(name, str) else "", problems
        )


def _invalid_patch(why: str) -> errors.StatusError:
    return errors.invalid(ResourceOrKind("", ""), "", [FieldError.invalid("patch", "", why)])
