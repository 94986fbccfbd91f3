"""The informers of one resource in several namespaces, read as if they were one."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from vnodeslice._informer.cache import Change, Entry
from vnodeslice._informer.resource import Resource
from vnodeslice._informer.shared import SharedInformer


class InformerSpec(NamedTuple):
    """Callers that give equal specs share a group. The namespace "" stands for all namespaces."""

    resource: Resource
    namespaces: tuple[str, ...]
    sharded: bool
    owner: str = ""
    finalizer: str = ""


class InformerGroup:
    """There is an informer for each namespace. A cluster-scoped resource keeps only the first."""

    def __init__(self, spec: InformerSpec, *, shard_selector: bool) -> None:
        self.spec = spec
        self.resource = spec.resource
        self.parts = [
            SharedInformer(
                spec.resource,
                namespace,
                spec.sharded,
                spec.owner,
                shard_selector=shard_selector,
                finalizer=spec.finalizer,
                namespaces=spec.namespaces,
            )
            for namespace in spec.namespaces
        ]

    def __iter__(self) -> Iterator[SharedInformer]:
        return iter(self.parts)

    @property
    def first(self) -> SharedInformer:
        return self.parts[0]

    @property
    def refusal(self) -> str:
        """Why some informer could not even start, or ""."""
        return next((each.refusal for each in self if each.refusal and not each.reflector), "")

    def of(self, key: str) -> SharedInformer:
        """Return the informer that would have the object."""
        if len(self.parts) == 1:
            return self.parts[0]
        namespace = key.partition("/")[0]
        return next((each for each in self.parts if each.namespace == namespace), self.parts[0])

    def entry(self, key: str) -> Entry | None:
        return self.of(key).store.cache.entries.get(key)

    def readable(self) -> list[Entry]:
        return [entry for each in self for entry in each.store.cache.readable()]

    def subscribe(self, listener: Callable[[Change], None]) -> None:
        for each in self:
            each.store.cache.subscribe(listener)

    def discard(self, informer: SharedInformer) -> None:
        # A handler's thread may be iterating over the old list.
        self.parts = [each for each in self.parts if each is not informer]
