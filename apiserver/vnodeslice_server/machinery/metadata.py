"""Validates the metadata of an object of any kind."""

from collections.abc import Iterator, Mapping
from itertools import chain, islice

from vnodeslice._api.meta import ObjectMeta
from vnodeslice._api.names import label_value_problems, qualified_name_problems
from vnodeslice_server.machinery.errors import MAX_CAUSES, FieldError, escaped

MAX_ANNOTATION_BYTES = 256 * 1024
MAX_MANAGER_BYTES = 128


def validate_metadata(meta: ObjectMeta) -> list[FieldError]:
    """Validate everything except the name and the namespace, whose rules differ by kind."""
    errors = chain(_labels(meta), _annotations(meta), _owners(meta), _finalizers(meta))
    return list(islice(errors, MAX_CAUSES))


def manager_errors(field: str, manager: str) -> list[FieldError]:
    """Check the name of a field manager."""
    if not manager.isprintable():
        return [FieldError.invalid(field, manager, "must hold only printable characters")]
    return [FieldError.too_long(field, MAX_MANAGER_BYTES)] if _size(manager) > MAX_MANAGER_BYTES else []


def annotations_fit(annotations: Mapping[str, object]) -> bool:
    return sum(_size(key) + _size(str(value)) for key, value in annotations.items()) <= MAX_ANNOTATION_BYTES


def _size(text: str) -> int:
    return len(text.encode(errors="replace"))


def _labels(meta: ObjectMeta) -> Iterator[FieldError]:
    for key, value in meta.labels.items():
        yield from FieldError.each("metadata.labels", key, qualified_name_problems(key))
        yield from FieldError.each("metadata.labels", value, label_value_problems(value))


def _annotations(meta: ObjectMeta) -> Iterator[FieldError]:
    for key in meta.annotations:
        yield from FieldError.each("metadata.annotations", key, qualified_name_problems(key.lower()))
    if not annotations_fit(meta.annotations):
        yield FieldError.too_long("metadata.annotations", MAX_ANNOTATION_BYTES)


def _owners(meta: ObjectMeta) -> Iterator[FieldError]:
    field = "metadata.ownerReferences"
    controller = ""
    for owner in meta.owner_references:
        group, _, version = owner.api_version.rpartition("/")
        if not version or "/" in group:
            yield FieldError.invalid(f"{field}.apiVersion", owner.api_version, "version must not be empty")
        for name, value in (("kind", owner.kind), ("name", owner.name), ("uid", owner.uid)):
            if not value:
                yield FieldError.invalid(f"{field}.{name}", value, "must not be empty")
        if (group, version, owner.kind) == ("", "v1", "Event"):
            yield FieldError.invalid(field, owner.name, "/v1, Kind=Event is disallowed from being an owner")
        if owner.controller:
            this = escaped(f"{owner.kind}/{owner.name}")
            if controller:
                why = (
                    "Only one reference can have Controller set to true. "
                    f'Found "true" in references for {controller} and {this}'
                )
                yield FieldError.invalid(field, owner.name, why)
            controller = controller or this


def _finalizers(meta: ObjectMeta) -> Iterator[FieldError]:
    for finalizer in meta.finalizers:
        yield from FieldError.each("metadata.finalizers", finalizer, qualified_name_problems(finalizer))
    if "orphan" in meta.finalizers and "foregroundDeletion" in meta.finalizers:
        why = "finalizer orphan and foregroundDeletion cannot be both set"
        yield FieldError.invalid("metadata.finalizers", meta.finalizers, why)
