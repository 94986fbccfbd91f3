"""Field management: recording who set what on each write, and server-side apply.

Documents must already be pruned. No manager owns `status`, and an apply leaves it unchanged.
"""

import json
from itertools import groupby
from typing import Any

from vnodeslice_server.machinery import fieldsets
from vnodeslice_server.machinery.bodies import decode_json
from vnodeslice_server.machinery.errors import StatusError, bad_request
from vnodeslice_server.machinery.fieldsets import CONTAINER, Path, is_granular, members
from vnodeslice_server.machinery.managed_fields import ManagedFields, Manager, is_ownable
from vnodeslice_server.machinery.metadata import annotations_fit
from vnodeslice_server.machinery.schema import Schema

Document = dict[str, Any]

_KUBECTL = "kubectl"
_LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"
_MAX_CONFLICTS_SHOWN = 100


def record_update(
    schema: Schema, live: Document | None, new: Document, *, manager: str, now: str
) -> Document:
    """Return `new` with its managedFields updated for a create, an update, or a patch other than apply."""
    api_version = _api_version(live, new)
    sent, stored = _entries(new), _entries(live)
    if sent in ([], [{}]):
        managed = ManagedFields(api_version)
    else:
        managed = ManagedFields.decode(api_version, sent)
        if not managed.fields:
            managed = ManagedFields.decode(api_version, stored)
    if live is not None and not managed.fields:
        return _with_entries(new, [])  # An untracked object stays untracked until its first apply.

    changed, removed = fieldsets.compare(_fields(schema, live), _fields(schema, new))
    if (
        stored
        and not (changed or removed)
        and managed.fields == ManagedFields.decode(api_version, stored).fields
    ):
        return _with_entries(new, stored)
    managed.record_update(manager, changed, removed, now)
    return _with_entries(new, managed.encode())


def apply(
    schema: Schema, live: Document | None, config: Document, *, manager: str, force: bool, now: str
) -> Document:
    """Merge an applied configuration into the object. The caller must validate and default the result."""
    if _entries(config):
        raise bad_request("metadata.managedFields must be nil")
    api_version = _api_version(live, config)
    before = _fields(schema, live)
    managed = ManagedFields.decode(api_version, _entries(live))
    if not managed.fields:
        managed.record_update("before-first-apply", set(before), set(), now)

    applier = Manager(manager, "Apply")
    previous = managed.fields.get(applier, set())
    managed.fields[applier] = _intent(schema, config)
    owned: set[Path] = set().union(*managed.fields.values())
    claimed = owned | fieldsets.ancestors(owned)
    merged = _merge(schema, live or {}, {key: value for key, value in config.items() if key != "status"}, ())
    if abandoned := previous - claimed:
        merged = _remove(schema, merged, (), abandoned, claimed)

    changed, removed = fieldsets.compare(before, _fields(schema, merged))
    if not force:
        contested = changed - _set_by_client_side_apply(schema, live) if manager == _KUBECTL else changed
        _refuse_conflicts(managed, applier, contested)
    managed.disown(changed | removed, keep=applier)
    if changed or removed:
        managed.times[applier] = now
    if manager == _KUBECTL:
        merged = _refresh_last_applied(merged, config)
    return _with_entries(merged, managed.encode())


def _api_version(live: Document | None, new: Document) -> str:
    return str((live or {}).get("apiVersion") or new.get("apiVersion", ""))


def _metadata(document: Document | None) -> Document:
    metadata = (document or {}).get("metadata")
    return metadata if isinstance(metadata, dict) else {}


def _entries(document: Document | None) -> Any:
    return _metadata(document).get("managedFields")


def _with_entries(document: Document, entries: list[Document]) -> Document:
    if not isinstance(document.get("metadata", {}), dict):
        return document  # Validation will refuse it.
    metadata = {key: value for key, value in _metadata(document).items() if key != "managedFields"}
    return {**document, "metadata": {**metadata, "managedFields": entries} if entries else metadata}


def _fields(schema: Schema, document: Document | None) -> dict[Path, Any]:
    fields = fieldsets.flatten(schema, document or {})
    return {path: value for path, value in fields.items() if is_ownable(path)}


def _intent(schema: Schema, config: Document) -> set[Path]:
    """The paths that an applier owns: values, list items and empty objects, but not their parents."""
    fields = _fields(schema, config)
    parents = fieldsets.ancestors(fields)
    return {
        path
        for path, value in fields.items()
        if value is not CONTAINER
        or path[-1].startswith("k:")
        or (path not in parents and _schema_at(schema, path).type == "object")
    }


def _schema_at(schema: Schema, path: Path) -> Schema:
    for step in path:
        schema = schema.items or schema.child(step[2:])
    return schema


def _merge(schema: Schema, live: Any, config: Any, path: Path) -> Any:
    if not is_granular(schema, config):
        return config
    if type(live) is not type(config):
        live = type(config)()
    existing = {step: value for step, _, value in members(schema, live)}
    given = {}
    for step, child, value in members(schema, config):
        if step in given:
            raise bad_request(
                f"the applied object has duplicate entries: {fieldsets.describe((*path, step))}"
            )
        given[step] = _merge(child, existing.get(step), value, (*path, step))
    merged = existing | given
    if isinstance(config, dict):
        return {step[2:]: value for step, value in merged.items()}
    return [merged[step] for step in _interleave(list(existing), list(given))]


def _interleave(live: list[str], config: list[str]) -> list[str]:
    """Order a merged list as in the config. Any other item stays before the applied item that followed it."""
    place = {step: index for index, step in enumerate(live)}
    applied = set(config)
    stops = iter([place[step] for step in config if step in place])
    order: list[str] = []
    cursor, stop = 0, next(stops, len(live))
    for step in config:
        if stop < cursor:
            stop = len(live)
        order += [other for other in live[cursor:stop] if other not in applied]
        order.append(step)
        cursor = stop
        if step in place:
            stop = next(stops, len(live))
    return order + [other for other in live[cursor:] if other not in applied]


def _remove(schema: Schema, value: Any, path: Path, abandoned: set[Path], claimed: set[Path]) -> Any:
    """Drop abandoned fields, and unclaimed objects and lists that this leaves empty.

    A field that no manager ever owned stays, even beside abandoned fields, because the server set it.
    """
    kept = []
    for step, child, member in members(schema, value):
        here = (*path, step)
        if here in abandoned and not (step.startswith("f:") and is_granular(child, member)):
            continue
        rest = _remove(child, member, here, abandoned, claimed) if is_granular(child, member) else member
        emptied = is_granular(child, member) and not rest and (member or here in abandoned)
        if here in claimed or not emptied:
            kept.append((step, rest))
    if isinstance(value, dict):
        return {step[2:]: member for step, member in kept}
    return [member for _, member in kept]


def _refuse_conflicts(managed: ManagedFields, applier: Manager, changed: set[Path]) -> None:
    found = sorted(
        (manager, path)
        for manager, owned in managed.fields.items()
        if manager != applier
        for path in owned & changed
    )
    if not found:
        return
    shown = [
        (manager.describe(managed.api_version), fieldsets.describe(path))
        for manager, path in found[:_MAX_CONFLICTS_SHOWN]
    ]
    if len(found) == 1:
        summary = f"1 conflict: conflict with {shown[0][0]}: {shown[0][1]}"
    else:
        summary = f"{len(found)} conflicts: " + "\n".join(
            f"conflicts with {who}:" + "".join(f"\n- {field}" for _, field in conflicts)
            for who, conflicts in groupby(shown, key=lambda conflict: conflict[0])
        )
    causes = [
        {"reason": "FieldManagerConflict", "message": f"conflict with {who}", "field": field}
        for who, field in shown
    ]
    raise StatusError(409, "Conflict", f"Apply failed with {summary}", {"causes": causes})


def _annotations(document: Document | None) -> Document:
    annotations = _metadata(document).get("annotations")
    return annotations if isinstance(annotations, dict) else {}


def _set_by_client_side_apply(schema: Schema, live: Document | None) -> set[Path]:
    """The fields unchanged since a client-side `kubectl apply`, which a server-side one may take over."""
    try:
        last_applied = decode_json(str(_annotations(live).get(_LAST_APPLIED, "")).encode()).value
    except StatusError:
        return set()
    if not isinstance(last_applied, dict):
        return set()
    applied = _fields(schema, last_applied)
    changed_since, _ = fieldsets.compare(_fields(schema, live), applied)
    return applied.keys() - changed_since


def _refresh_last_applied(merged: Document, config: Document) -> Document:
    """Update kubectl's last-applied annotation, if present, so that users can return to client-side apply."""
    if not _annotations(merged).get(_LAST_APPLIED):
        return merged
    if _LAST_APPLIED in _annotations(config):
        config = _with_annotations(config, _without_last_applied(config))
    recorded = json.dumps(config, separators=(",", ":"), sort_keys=True, ensure_ascii=False) + "\n"
    annotations = {**_annotations(merged), _LAST_APPLIED: recorded}
    return _with_annotations(
        merged, annotations if annotations_fit(annotations) else _without_last_applied(merged)
    )


def _without_last_applied(document: Document) -> Document:
    return {key: value for key, value in _annotations(document).items() if key != _LAST_APPLIED}


def _with_annotations(document: Document, annotations: Document) -> Document:
    return {**document, "metadata": {**_metadata(document), "annotations": annotations}}
