"""Finds the breaking changes between two descriptions of an interface.

A description is a tree of dicts. Everything in the old one must be in the new one with the same value. The
new one may have more, unless the addition is marked `"required": True`, which would break existing callers.
"""


def breaking_changes(old, new, path=""):
    """Return one sentence for each breaking change."""
    if not (isinstance(old, dict) and isinstance(new, dict)):
        same = old == new and isinstance(old, bool) == isinstance(new, bool)
        return [] if same else [f"{path} changed from {old!r} to {new!r}"]
    changes = []
    if _is_required(new) and not _is_required(old):
        changes.append(f"{path} became required")
    for name in sorted(old.keys() | new.keys()):
        child = f"{path} > {name}" if path else name
        if name == "required" and (_is_required(old) or _is_required(new)):
            continue
        if name not in new:
            changes.append(f"{child} was removed")
        elif name in old:
            changes += breaking_changes(old[name], new[name], child)
        elif _is_required(new[name]):
            changes.append(f"{child} is new and required")
    return changes


def _is_required(description):
    return isinstance(description, dict) and description.get("required") is True
