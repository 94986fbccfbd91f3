"""JSON patch (RFC 6902), merge patch (RFC 7386) and Kubernetes' strategic merge patch.

These functions never modify their arguments, but a result may share parts with them.
"""

import copy
from collections import deque
from typing import Any

import jsonpatch
import jsonpointer
import msgspec

from vnodeslice._api.merge_patch import merged as apply_merge_patch
from vnodeslice_server.machinery.errors import StatusError, bad_request, escaped, quoted, too_large
from vnodeslice_server.machinery.limits import MAX_BODY_BYTES, MAX_DEPTH, MAX_VALUES, measure, too_deep
from vnodeslice_server.machinery.schema import ANY, Schema

MAX_OPERATIONS = 10_000

_OPERATIONS = ("add", "remove", "replace", "move", "copy", "test")
_ORDER = "$setElementOrder/"
_DELETE_FROM = "$deleteFromPrimitiveList/"


def json_patch(document: Any, patch: Any) -> Any:
    if not isinstance(patch, list) or not all(isinstance(operation, dict) for operation in patch):
        raise bad_request("a JSON patch must be an array of objects")
    if len(patch) > MAX_OPERATIONS:
        raise too_large(
            f"The allowed maximum operations in a JSON patch is {MAX_OPERATIONS}, got {len(patch)}"
        )
    patcher = _JsonPatcher(document)
    for index, operation in enumerate(patch):
        try:
            patcher.apply(operation)
        except _InvalidOperation as error:
            raise _failed(index, operation, str(error)) from None
        except (jsonpatch.JsonPatchTestFailed, RecursionError):
            raise _failed(index, operation, "the value differs or is missing") from None
        except jsonpatch.InvalidJsonPatch:
            raise _failed(index, operation, "it is malformed") from None
        except (
            jsonpatch.JsonPatchException,
            jsonpointer.JsonPointerException,
            LookupError,
            TypeError,
            ValueError,
        ):
            raise _failed(index, operation, "the path does not fit the object") from None
    if measure(patcher.document)[1] > MAX_DEPTH:
        raise too_deep()
    return patcher.document


class _InvalidOperation(Exception):
    pass


def _failed(index: int, operation: dict[str, Any], why: str) -> StatusError:
    what = f"{quoted(operation.get('op'))} at {quoted(operation.get('path'))}"
    return StatusError(422, "Invalid", f"operation {index} of the JSON patch, {what}, failed: {why}")


class _JsonPatcher:
    def __init__(self, document: Any) -> None:
        self.document = copy.deepcopy(document)
        self._copied_values = 0
        self._copied_bytes = 0

    def apply(self, operation: dict[str, Any]) -> None:
        kind = operation.get("op")
        if kind not in _OPERATIONS:
            raise _InvalidOperation(f"op must be one of {', '.join(_OPERATIONS)}")
        for member in ("path", "from") if kind in ("move", "copy") else ("path",):
            pointer = operation.get(member)
            if not isinstance(pointer, str) or pointer.count("/") > MAX_DEPTH:
                raise _InvalidOperation(f"{member} must be a JSON pointer of at most {MAX_DEPTH} steps")
        if kind == "copy":
            self._charge(jsonpointer.resolve_pointer(self.document, operation["from"]))
        elif kind in ("replace", "test") and "value" in operation and self._is_absent(operation["path"]):
            # Unlike the RFC, Kubernetes treats an absent member as null, and its users rely on that.
            if kind == "replace":
                operation = {**operation, "op": "add"}
            elif operation["value"] is None:
                return
        self.document = jsonpatch.apply_patch(self.document, [copy.deepcopy(operation)], in_place=True)

    def _is_absent(self, path: str) -> bool:
        parent, key = jsonpointer.JsonPointer(path).to_last(self.document)
        return isinstance(parent, dict) and key is not None and key not in parent

    def _charge(self, copied: Any) -> None:
        """Count a copy against the size limits, because each copy can double the document."""
        values, depth = measure(copied)
        if depth > MAX_DEPTH:
            raise too_deep()
        self._copied_values += values
        self._copied_bytes += len(msgspec.json.encode(copied))
        if self._copied_values > MAX_VALUES or self._copied_bytes > MAX_BODY_BYTES:
            raise _InvalidOperation(f"copies may add at most {MAX_BODY_BYTES} bytes and {MAX_VALUES} values")


def merge_patch(document: Any, patch: Any) -> Any:
    if not isinstance(patch, dict):
        raise bad_request("a merge patch must be an object")
    return apply_merge_patch(document, patch)


def strategic_merge_patch(schema: Schema, document: Any, patch: Any) -> Any:
    """Apply a merge patch that also merges lists marked as sets or maps, and obeys `$` directives."""
    if not isinstance(patch, dict):
        raise bad_request("a strategic merge patch must be an object")
    return _merge_object(schema, document, patch)


def _merge_object(schema: Schema, value: Any, patch: dict[str, Any]) -> dict[str, Any]:
    directive = _directive(patch)
    if directive == "delete":
        return {}
    merged = dict(value) if isinstance(value, dict) and directive != "replace" else {}
    changes = {key: change for key, change in patch.items() if not _is_directive(key)}
    if "$retainKeys" in patch:
        retained = set(_scalars(patch["$retainKeys"], "$retainKeys"))
        if any(change is not None and key not in retained for key, change in changes.items()):
            raise bad_request("$retainKeys must list every field that the patch sets")
        merged = {key: member for key, member in merged.items() if key in retained}

    before = dict(merged)
    for key, change in changes.items():
        child = schema.child(key)
        if change is None:
            merged.pop(key, None)
        elif isinstance(change, dict):
            merged[key] = _merge_object(child, merged.get(key), change)
        elif isinstance(change, list) and child.list_type != "atomic":
            merged[key] = _merge_list(child, merged.get(key) or [], change)
        else:
            merged[key] = change

    for name, argument in patch.items():
        key = name.partition("/")[2]
        if not isinstance(merged.get(key), list):
            continue
        if name.startswith(_DELETE_FROM):
            unwanted = set(_scalars(argument, name))
            merged[key] = [item for item in _scalars(merged[key], key) if item not in unwanted]
        elif name.startswith(_ORDER) and (child := schema.child(key)).list_type != "atomic":
            if not isinstance(argument, list):
                raise bad_request(f"{escaped(name)} must be a list")
            items = {_identity(child, item): item for item in merged[key]}
            merged[key] = _ordered(child, items, argument, before.get(key) or [])
    return merged


def _merge_list(schema: Schema, live: list[Any], patch: list[Any]) -> list[Any]:
    items = {_identity(schema, item): item for item in live}
    changes = []
    for change in patch:
        directive = _directive(change) if isinstance(change, dict) else None
        if directive == "replace":
            items.clear()
        elif directive == "delete":
            items.pop(_identity(schema, change), None)
        elif change != {"$patch": "merge"}:
            changes.append(change)
    for change in changes:
        identity = _identity(schema, change)
        is_object = isinstance(change, dict)
        items[identity] = (
            _merge_object(schema.items or ANY, items.get(identity), change) if is_object else change
        )
    return _ordered(schema, items, changes, live)


def _ordered(schema: Schema, items: dict[Any, Any], order: list[Any], live: list[Any]) -> list[Any]:
    """Sort the items that `order` names. Any other item stays before the named item that followed it."""
    named = dict.fromkeys(identity for item in order if (identity := _identity(schema, item)) in items)
    others = deque(identity for identity in items if identity not in named)
    place = {_identity(schema, item): index for index, item in enumerate(live)}
    identities = []
    for identity in named:
        while others and place.get(others[0], len(live)) < place.get(identity, -1):
            identities.append(others.popleft())
        identities.append(identity)
    return [items[identity] for identity in (*identities, *others)]


def _identity(schema: Schema, item: Any) -> tuple[Any, ...]:
    if schema.list_type == "set":
        return tuple(_scalars([item], "a list that merges as a set"))
    for key in schema.list_keys:
        if not isinstance(item, dict) or item.get(key) is None:
            raise bad_request(f"map: {quoted(item)} does not contain declared merge key: {key}")
    return tuple(_scalars([item[key] for key in schema.list_keys], "a merge key"))


def _scalars(values: Any, what: str) -> list[Any]:
    if not isinstance(values, list) or any(isinstance(value, dict | list) for value in values):
        raise bad_request(f"{escaped(what)} takes only plain values, not {quoted(values)}")
    return values


def _directive(patch: dict[str, Any]) -> Any:
    directive = patch.get("$patch", "merge")
    if directive not in ("merge", "replace", "delete"):
        raise bad_request(f"unknown patch type: {quoted(directive)}")
    return directive


def _is_directive(key: str) -> bool:
    return key in ("$patch", "$retainKeys") or key.startswith((_ORDER, _DELETE_FROM))
