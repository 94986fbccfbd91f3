"""The rules of create, update and delete, which are the same for every kind. This module does no I/O."""

from dataclasses import dataclass
from typing import Any, Literal

import msgspec
from msgspec.structs import fields, replace

from vnodeslice._api.meta import Object
from vnodeslice._api.names import dns_label_problems
from vnodeslice_server.machinery import errors
from vnodeslice_server.machinery.errors import FieldError, escaped, quoted
from vnodeslice_server.machinery.metadata import validate_metadata
from vnodeslice_server.registry.strategy import HANDOVER_FINALIZER, Strategy, marked_deleted
from vnodeslice_server.storage.records import ObjectT, with_metadata

Propagation = Literal["Orphan", "Foreground", "Background"]
_PROPAGATION_FINALIZERS = {"Orphan": "orphan", "Foreground": "foregroundDeletion"}
_MODIFIED = "the object has been modified; please apply your changes to the latest version and try again"


@dataclass(frozen=True)
class DeleteOptions:
    uid: str | None = None
    resource_version: str | None = None
    propagation: Propagation | None = None


def created(strategy: Strategy[ObjectT], obj: ObjectT, uid: str, now: str) -> ObjectT:
    if obj.metadata.resource_version:
        raise errors.bad_request("resourceVersion should not be set on objects to be created")
    obj = with_metadata(
        obj,
        uid=uid,
        generation=1,
        creation_timestamp=now,
        deletion_timestamp=None,
        deletion_grace_period_seconds=None,
        finalizers=_user_finalizers(obj),
    )
    if problems := _name_problems(strategy, obj) + _problems(strategy, obj):
        raise errors.invalid(strategy.kind, obj.metadata.name, problems)
    return obj


def require_uid(strategy: Strategy[ObjectT], old: ObjectT, uid: object) -> None:
    """The uid in the body of a PUT is a precondition. In a patch it is just an immutable field."""
    meta = old.metadata
    if uid and uid != meta.uid:
        why = f"Precondition failed: UID in precondition: {escaped(str(uid))}, UID in object meta: {meta.uid}"
        raise errors.conflict(strategy.resource, meta.name, why)


def updated(strategy: Strategy[ObjectT], new: ObjectT, old: ObjectT) -> ObjectT:
    """Validate an update, and return `new` with the server-owned fields taken from `old`."""
    sent, kept = new.metadata, old.metadata
    if not sent.resource_version:
        problem = FieldError.invalid("metadata.resourceVersion", 0, "must be specified for an update")
        raise errors.invalid(strategy.resource, kept.name, [problem])
    if sent.resource_version != kept.resource_version:
        raise errors.conflict(strategy.resource, kept.name, _MODIFIED)
    finalizers = sent.finalizers
    if (HANDOVER_FINALIZER in finalizers) != (HANDOVER_FINALIZER in kept.finalizers):
        finalizers = _user_finalizers(new) + [name for name in kept.finalizers if name == HANDOVER_FINALIZER]
    new = strategy.prepare_update(new, old)
    new = with_metadata(
        replace(new, status=old.status) if hasattr(old, "status") else new,
        uid=sent.uid or kept.uid,
        generation=kept.generation + (_content(new) != _content(old)),
        creation_timestamp=kept.creation_timestamp,
        deletion_timestamp=kept.deletion_timestamp or sent.deletion_timestamp,
        deletion_grace_period_seconds=(
            kept.deletion_grace_period_seconds
            if sent.deletion_grace_period_seconds is None
            else sent.deletion_grace_period_seconds
        ),
        finalizers=finalizers,
    )
    if problems := _problems(strategy, new) + _change_problems(strategy, new, old):
        raise errors.invalid(strategy.kind, kept.name, problems)
    return old if _without_manager_times(new) == _without_manager_times(old) else new


def deleted(strategy: Strategy[ObjectT], obj: ObjectT, options: DeleteOptions, now: str) -> ObjectT | None:
    """Return the object as it is after a delete request, or None if it is removed at once."""
    _check_preconditions(strategy, obj, options)
    if options.propagation and not strategy.finalizers_refused:
        wanted = _PROPAGATION_FINALIZERS.get(options.propagation)
        unwanted = set(_PROPAGATION_FINALIZERS.values()) - {wanted}
        finalizers = [name for name in obj.metadata.finalizers if name not in unwanted]
        if wanted and wanted not in finalizers:
            finalizers.append(wanted)
        obj = with_metadata(obj, finalizers=finalizers)
    obj = marked_deleted(strategy, obj, now)
    return None if is_finalized(obj) else obj


def is_finalized(obj: Object) -> bool:
    return bool(obj.metadata.deletion_timestamp) and not obj.metadata.finalizers


def _user_finalizers(obj: Object) -> list[str]:
    return [name for name in obj.metadata.finalizers if name != HANDOVER_FINALIZER]


def _without_manager_times(obj: Object) -> Object:
    """Reapplying `labels: {}` changes only its manager's timestamp, which must not count as an update."""
    entries = (replace(entry, time=None) for entry in obj.metadata.managed_fields)
    return with_metadata(
        obj,
        managed_fields=sorted(entries, key=lambda entry: (entry.manager, entry.operation, entry.subresource)),
    )


def _content(obj: Object) -> list[Any]:
    return [getattr(obj, name) for name in obj.__struct_fields__ if name not in ("metadata", "status")]


def _check_preconditions(strategy: Strategy[Any], obj: Object, options: DeleteOptions) -> None:
    meta = obj.metadata
    for what, expected, actual, likely_cause in (
        ("UID", options.uid, meta.uid, "deleted and then recreated"),
        ("ResourceVersion", options.resource_version, meta.resource_version, "modified"),
    ):
        if expected is not None and expected != actual:
            why = (
                f"the {what} in the precondition ({escaped(expected)}) does not match the {what} in record "
                f"({actual}). The object might have been {likely_cause}"
            )
            raise errors.conflict(strategy.kind, meta.name, why)


def _name_problems(strategy: Strategy[Any], obj: Object) -> list[FieldError]:
    meta = obj.metadata
    if not meta.name:
        return [FieldError.required("metadata.name", "name or generateName is required")]
    prefix = meta.generate_name[: strategy.max_name_prefix]
    return [
        *FieldError.each("metadata.generateName", meta.generate_name, strategy.name_problems(prefix + "x")),
        *FieldError.each("metadata.name", meta.name, strategy.name_problems(meta.name)),
        *FieldError.each("metadata.namespace", meta.namespace, dns_label_problems(meta.namespace)),
    ]


def _problems(strategy: Strategy[ObjectT], obj: ObjectT) -> list[FieldError]:
    problems = validate_metadata(obj.metadata) + strategy.validate(obj)
    if strategy.finalizers_refused and _user_finalizers(obj):
        problems.append(FieldError.forbidden("metadata.finalizers", strategy.finalizers_refused))
    return problems


def _change_problems(strategy: Strategy[Any], new: Any, old: Any) -> list[FieldError]:
    problems = _immutable_problems(
        "metadata", ("uid", "deletion_timestamp", "deletion_grace_period_seconds"), new, old
    )
    if strategy.immutable:
        problems += _immutable_problems("spec", strategy.immutable, new, old)
    added = sorted(set(new.metadata.finalizers) - set(old.metadata.finalizers))
    if old.metadata.deletion_timestamp and added:
        why = (
            "no new finalizers can be added if the object is being deleted, "
            f"found new finalizers {quoted(added)}"
        )
        problems.append(FieldError.forbidden("metadata.finalizers", why))
    return problems


def _immutable_problems(part: str, attributes: tuple[str, ...], new: Object, old: Object) -> list[FieldError]:
    after: msgspec.Struct = getattr(new, part)
    before = getattr(old, part)
    changed = [name for name in attributes if getattr(after, name) != getattr(before, name)]
    wire_names = {field.name: field.encode_name for field in fields(after)} if changed else {}
    return [FieldError.immutable(f"{part}.{wire_names[name]}", getattr(after, name)) for name in changed]
