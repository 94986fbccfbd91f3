"""Describes what a member works on, so that the Ring can tell when its members differ."""

import hashlib
import re
from collections.abc import Iterable

from vnodeslice._api.kinds import MAX_LISTED_PROBLEMS, MAX_TEXT_LENGTH, Watches
from vnodeslice._informer.shared import SharedInformer
from vnodeslice._kube.errors import printable


def watches_of(informers: Iterable[SharedInformer], singletons: Iterable[str]) -> Watches:
    """Unsharded informers and those added later place no keys, and may well differ between replicas."""
    placing = (each for each in informers if each.store.sharded and each.store.status.needed)
    items = sorted({*map(_describe, placing), *(f"the singleton {name}" for name in singletons)})
    return Watches(
        fingerprint=hashlib.sha256(repr(items).encode()).hexdigest()[:16],
        items=[printable(item)[:MAX_TEXT_LENGTH] for item in items[:MAX_LISTED_PROBLEMS]],
    )


def _describe(informer: SharedInformer) -> str:
    resource = informer.resource
    parts = [resource.name]
    if informer.api is None or informer.api.namespaced:
        parts.append(f"in the namespace {informer.namespace}" if informer.namespace else "in all namespaces")
    if resource.label_selector:
        parts.append(f"with the labels {_sorted_terms(resource.label_selector)}")
    if informer.view is not None:
        parts.append(f"or the finalizer {informer.view.finalizer}")
    if resource.field_selector:
        parts.append(f"with the fields {_sorted_terms(resource.field_selector)}")
    if informer.owner:
        parts.append(f"for {informer.owner}")
    if resource.key is not None:
        parts.append("placed by key=")
    return " ".join(parts)


def _sorted_terms(selector: str) -> str:
    """The order of a selector's terms means nothing. A comma in parentheses does not end a term."""
    return ",".join(sorted(term.strip() for term in re.split(r",(?![^()]*\))", selector)))
