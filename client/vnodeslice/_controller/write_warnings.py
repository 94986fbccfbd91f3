"""Finds the mistakes in a write that the API server accepts all the same. Each is logged once."""

from collections.abc import Iterable, Iterator
from functools import lru_cache

from vnodeslice._api.labels import LabelSelector
from vnodeslice._api.merge_patch import merged
from vnodeslice._controller.backend import Write
from vnodeslice._controller.objects import controller_of
from vnodeslice._informer.resource import Object
from vnodeslice._informer.shared import SharedInformer

_MAX_WARNINGS = 256
_parse_selector = lru_cache(_MAX_WARNINGS)(LabelSelector.parse)


class WriteWarnings:
    def __init__(self) -> None:
        self._given: set[str] = set()

    def new(self, warnings: Iterable[str]) -> Iterator[str]:
        for warning in warnings:
            if warning not in self._given and len(self._given) < _MAX_WARNINGS:
                self._given.add(warning)
                yield warning


def ignored_part(write: Write, answer: Object) -> Iterator[str]:
    """With a status subresource, the server drops the half of a patch that goes to the other endpoint."""
    if write.patch_type not in ("merge", "strategic") or write.subresource not in ("", "status"):
        return
    part, remedy = ("spec", "Leave out subresource=") if write.subresource else ("status", "Use patch_status")
    if isinstance(sent := write.body.get(part), dict):
        kept = answer.get(part) or {}
        wanted = merged(kept, sent)
        if any(wanted.get(name) != kept.get(name) for name in sent if sent[name]):
            yield f"The API server did not keep the {part} in a patch of a {write.kind}. {remedy}"


def unwatched_child(
    write: Write, answer: Object, uid: str, informers: Iterable[SharedInformer]
) -> Iterator[str]:
    """A child that the selector in `owns` leaves out is not cached, and never wakes its key."""
    if write.verb not in ("apply", "create") or answer.get("kind") != write.kind:
        return
    selectors = [
        each.resource.label_selector
        for each in informers
        if each.owner and each.serves(write.api_version, write.kind)
    ]
    if selectors and all(selectors) and (controller_of(answer) or {}).get("uid") == uid:
        labels = answer["metadata"].get("labels") or {}
        if not any(_parse_selector(selector).matches(labels) for selector in selectors):
            yield (
                f"A {write.kind} was written as a child, but its labels do not match {selectors[0]!r} "
                "in owns=, so it is not cached and its changes wake no key"
            )
