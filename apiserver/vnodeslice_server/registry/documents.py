"""From a client's JSON document to a typed object, with Kubernetes' checks on the way."""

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
    """What a request wants done about unknown and duplicate fields, and the warnings that came of it."""

    mode: Validation = "Warn"
    duplicates: list[str] = field(default_factory=list)
    in_patch: bool = False
    warnings: list[str] = field(default_factory=list)

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """A refusal carries the warnings too: a misspelt field is often its cause."""
        if isinstance(error, errors.StatusError):
            error.warnings = self.warnings

    def judge(self, unknown: list[str], info: ResourceInfo) -> None:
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
    """The known fields of a document that was sent to this URL. `name` is empty on a create."""
    if not isinstance(value, dict):
        if check.in_patch:
            raise _invalid_patch(f"the result must be an object of kind {info.kind}, not {quoted(value)}")
        raise errors.bad_request(f"the body must be an object of kind {info.kind}, not {quoted(value)}")
    api_version = f"{info.group}/{info.version}"
    for what, key, expected in (("API version", "apiVersion", api_version), ("kind", "kind", info.kind)):
        if value.get(key) not in (None, "", expected):
            raise errors.bad_request(
                f"the {what} in the data ({quoted(value[key])}) does not match "
                f"the expected {what} ({expected})"
            )
    document, unknown = prune(schema_of(info.type), value)
    check.judge(unknown, info)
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
    document.pop("status", None)  # it belongs to the server
    metadata = {**metadata, "namespace": namespace}
    if isinstance(owners := metadata.get("ownerReferences"), list):
        distinct = {msgspec.json.encode(owner, order="sorted"): owner for owner in owners}
        if len(distinct) < len(owners):
            metadata["ownerReferences"] = list(distinct.values())
            check.warnings.append(".metadata.ownerReferences contains duplicate entries, which were dropped")
    return {**document, "apiVersion": api_version, "kind": info.kind, "metadata": metadata}


def check_values(document: Document) -> None:
    """Refuse an object so intricate that each write to it would hold up heartbeats."""
    values, _ = measure(document)
    if values > MAX_OBJECT_VALUES:
        tracking, _ = measure(document["metadata"].get("managedFields"))
        if values > MAX_TRACKED_OBJECT_VALUES or values - tracking > MAX_OBJECT_VALUES:
            raise errors.too_large(
                f"an object may hold {MAX_OBJECT_VALUES} values, "
                f"and {MAX_TRACKED_OBJECT_VALUES} with its managedFields"
            )


def check_types(info: ResourceInfo, config: Document) -> None:
    """An applied document may be incomplete, but a wrong type is reported before any conflict."""
    problems = validate(schema_of(info.type), config)
    _refuse(info, config, [problem for problem in problems if problem.reason == "FieldValueTypeInvalid"])


def typed(info: ResourceInfo, cls: type[ObjectT], document: Document) -> ObjectT:
    """The object, defaults filled in, or a 422 that names each bad field."""
    _refuse(info, document, validate(schema_of(cls), document))
    return msgspec.convert(document, cls)


def _refuse(info: ResourceInfo, document: Document, problems: list[FieldError]) -> None:
    if problems:
        name = document["metadata"].get("name", "")
        raise errors.invalid(
            ResourceOrKind(info.group, info.kind), name if isinstance(name, str) else "", problems
        )


def _invalid_patch(why: str) -> errors.StatusError:
    return errors.invalid(ResourceOrKind("", ""), "", [FieldError.invalid("patch", "", why)])
