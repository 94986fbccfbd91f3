"""Decides in which slice an object is handled. It depends on the object alone, so all replicas agree."""

from collections.abc import Mapping
from typing import Any


def ring_key(body: Mapping[str, Any], *, by_uid: bool, with_owner: bool) -> str:
    """Return the key to hold: the object's own or, `with_owner`, that of its controller if it has one.

    A reference does not say whether the owner is cluster-scoped, so the object's namespace is assumed.
    """
    placed = metadata = body["metadata"]
    if with_owner:
        owners = metadata.get("ownerReferences") or ()
        placed = next((owner for owner in owners if owner.get("controller")), metadata)
    return str(placed.get("uid", "")) if by_uid else f"{metadata.get('namespace', '')}/{placed['name']}"
