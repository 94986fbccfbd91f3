"""Sets of field paths, as managedFields records them, and the conversion of a document to such a set.

A path is a tuple of steps in their FieldsV1 spelling: `f:name` for a member of an object, `k:{"uid":"u"}` for
an item of a list that merges by key, and `v:"x"` for an item of a set.
"""

import json
from collections.abc import Iterable
from typing import Any

from vnodeslice_server.machinery.errors import escaped, quoted
from vnodeslice_server.machinery.schema import ANY, Schema

Path = tuple[str, ...]

# `flatten` gives this value to an object or list whose members are owned one by one.
CONTAINER = object()

_canonical = json.JSONEncoder(separators=(",", ":"), sort_keys=True, ensure_ascii=False).encode


def is_granular(schema: Schema, value: Any) -> bool:
    """Whether the value's members are owned one by one. A value of the wrong type is owned whole."""
    if isinstance(value, dict):
        return schema.type == "object" and not schema.atomic
    return isinstance(value, list) and schema.list_type != "atomic"


def item_step(schema: Schema, item: Any) -> str:
    if schema.list_type == "map" and isinstance(item, dict):
        return "k:" + _canonical({key: item[key] for key in schema.list_keys if key in item})
    return "v:" + _canonical(item)


def members(schema: Schema, value: Any) -> list[tuple[str, Schema, Any]]:
    """The step, schema and value of each member of a granular value."""
    if isinstance(value, dict):
        return [(f"f:{key}", schema.child(key), member) for key, member in value.items()]
    return [(item_step(schema, item), schema.items or ANY, item) for item in value]


def flatten(schema: Schema, document: dict[str, Any]) -> dict[Path, Any]:
    """Every field of the document that can be owned, with its value or CONTAINER."""
    fields: dict[Path, Any] = {}
    _flatten_into(fields, schema, document, ())
    return fields


def _flatten_into(fields: dict[Path, Any], schema: Schema, value: Any, path: Path) -> None:
    for step, child, member in members(schema, value):
        if is_granular(child, member):
            fields[*path, step] = CONTAINER
            _flatten_into(fields, child, member, (*path, step))
        else:
            fields[*path, step] = member


def same(first: Any, second: Any) -> bool:
    """Compare two values. Unlike ==, this treats true and 1 as different."""
    return bool(first == second) and isinstance(first, bool) == isinstance(second, bool)


def compare(before: dict[Path, Any], after: dict[Path, Any]) -> tuple[set[Path], set[Path]]:
    """The fields that were added or changed, and those that were removed."""
    changed = {path for path, value in after.items() if path not in before or not same(before[path], value)}
    return changed, before.keys() - after.keys()


def ancestors(paths: Iterable[Path]) -> set[Path]:
    return {parent[:end] for parent in {path[:-1] for path in paths} for end in range(1, len(parent) + 1)}


def encode(paths: Iterable[Path]) -> dict[str, Any]:
    """Encode the paths as a FieldsV1 trie. A member of the set that also has children is marked by `.`."""
    owned = set(paths)
    parents = ancestors(owned)
    trie: dict[str, Any] = {}
    for path in sorted(owned):
        node = trie
        for step in path:
            node = node.setdefault(step, {})
        if path in parents:
            node["."] = {}
    return trie


def decode(trie: Any, path: Path = ()) -> set[Path]:
    """The reverse of `encode`. Raises ValueError for a malformed trie."""
    if not isinstance(trie, dict):
        raise ValueError("a node of FieldsV1 must be an object")
    paths = {path} if path and (not trie or "." in trie) else set()
    for step, child in trie.items():
        if step != ".":
            paths |= decode(child, (*path, _canonical_step(step)))
    return paths


def _canonical_step(step: str) -> str:
    if step.startswith("f:"):
        return step
    if not step.startswith(("k:{", "v:", "i:")):
        raise ValueError("unknown kind of step in FieldsV1")
    try:
        canonical = step[:2] + _canonical(json.loads(step[2:]))
    except RecursionError:
        raise ValueError("a step in FieldsV1 is nested too deeply") from None
    canonical.encode()  # An escape in the step can spell a lone surrogate.
    return canonical


def describe(path: Path) -> str:
    """Format a path for a conflict message, such as `.metadata.ownerReferences[uid="u"]`."""
    return "".join(map(_describe_step, path))


def _describe_step(step: str) -> str:
    if step.startswith("f:"):
        return f".{escaped(step[2:])}"
    value = json.loads(step[2:])
    if step.startswith("k:"):
        return "[" + ",".join(f"{escaped(key)}={quoted(member)}" for key, member in value.items()) + "]"
    return f"[={quoted(value)}]"
