"""JSON patches, and the part of server-side apply that needs no schema. No function changes its arguments."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

from vnodeslice._api.merge_patch import merged
from vnodeslice._informer.resource import Object

# Every kind merges these lists of its metadata, by these functions of an item.
_MERGE_KEYS: dict[str, Callable[[Any], Any]] = {
    "finalizers": str,
    "ownerReferences": lambda reference: reference.get("uid"),
}


def json_patched(target: Object, operations: list[Object]) -> Object:
    """Raises LookupError, TypeError or ValueError if the patch does not fit the target."""
    root = {"": deepcopy(target)}
    for operation in deepcopy(operations):
        verb, path = operation["op"], operation["path"]
        if verb in ("copy", "move"):
            source, index = _locate(root, operation["from"])
            operation["value"] = source.pop(index) if verb == "move" else deepcopy(source[index])
        parent, index = _locate(root, path)
        if verb == "remove":
            del parent[index]
        elif verb == "test":
            if (parent.get(index) if isinstance(parent, dict) else parent[index]) != operation["value"]:
                raise ValueError(f"the test of {path} failed")
        elif verb not in ("add", "copy", "move", "replace"):
            raise ValueError(f"there is no operation {verb!r}")
        elif verb != "replace" and isinstance(parent, list):
            if index > len(parent):
                raise IndexError(path)
            parent.insert(index, operation["value"])
        else:
            parent[index] = operation["value"]
    return root[""]


def applied(target: Object, manifest: Object, earlier: Object, others: list[Object]) -> Object:
    """`earlier` is this field manager's last manifest, and `others` are those of the other managers."""
    result: Object = merged(_without(target, earlier, [manifest, *others]), manifest)
    for field, key in _MERGE_KEYS.items():
        old, new, kept = (_items([each], field) for each in (earlier, manifest, target))
        dropped = {*map(key, old)} - {*map(key, _items([manifest, *others], field))}
        if items := {key(item): item for item in [*kept, *new] if key(item) not in dropped}:
            result = merged(result, {"metadata": {field: list(items.values())}})
    return result


def _locate(root: Object, pointer: str) -> tuple[Any, Any]:
    """Return the dict or list that a JSON pointer leads into, and the key or index in it."""
    parent: Any = None
    index: Any = None
    for depth, token in enumerate(pointer.split("/")):
        parent = parent[index] if depth else root
        index = token.replace("~1", "/").replace("~0", "~")
        if isinstance(parent, list):
            index = len(parent) if token == "-" else int(token)
        elif not isinstance(parent, dict):
            raise TypeError(f"{pointer} leads into a value that has no fields")
    return parent, index


def _without(target: Object, earlier: Object, wanted: list[Any]) -> Object:
    """Remove the fields of `earlier` that no manifest in `wanted` has."""
    result = dict(target)
    for name in earlier.keys() & target.keys():
        holders = [each[name] for each in wanted if isinstance(each, dict) and name in each]
        nested = isinstance(earlier[name], dict) and isinstance(target[name], dict)
        if nested:
            result[name] = _without(target[name], earlier[name], holders)
        if not holders and not (nested and result[name]):
            del result[name]
    return result


def _items(values: list[Object], field: str) -> list[Any]:
    return [item for value in values for item in value.get("metadata", {}).get(field) or ()]
