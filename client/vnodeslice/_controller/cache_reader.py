"""The informers' caches as one reconcile may see them."""

from vnodeslice._controller.informer import check_filled
from vnodeslice._informer.cache import Entry
from vnodeslice._informer.factory import InformerFactory
from vnodeslice._informer.resource import Object, Resource
from vnodeslice._informer.shared import SharedInformer
from vnodeslice._membership.work_queue import WorkItem


class KeyReader:
    """Of the sharded objects, this shows only those that have the same hash as the key.

    Other objects may be cached by chance. Hiding them makes a handler that works on one replica work on ten.
    """

    def __init__(
        self, informers: InformerFactory, primary: SharedInformer, owned: list[SharedInformer], item: WorkItem
    ) -> None:
        self._informers = informers
        self._primary = primary
        self._owned = owned
        self._item = item
        self.entry: Entry | None = None

    def load(self) -> None:
        """Take the version of the key's object that this reconcile will see."""
        entry = self._primary.store.cache.entries.get(self._item.key)
        self.entry = entry if entry is not None and entry.point == self._item.point else None

    def uid(self) -> str:
        return self._item.uid if self.entry is None else self.entry.uid

    def own(self) -> Object | None:
        return None if self.entry is None else self._primary.decode(self.entry)

    def cached(self, resource: str | Resource, namespace: str, name: str) -> Object | None:
        informers = self._informers_of(resource)
        found = self._find(informers, namespace, name, strict=True)
        return None if found is None else found[0].decode(found[1])

    def cached_version(self, api_version: str, kind: str, key: str) -> tuple[str, str] | None:
        informers = [each for each in self._in_order() if each.serves(api_version, kind)]
        namespace, _, name = key.partition("/")
        found = self._find(informers, namespace, name, strict=False)
        return None if found is None else (found[1].uid, str(found[1].version))

    def children(self, resource: str) -> list[Object]:
        informer = next((each for each in self._owned if each.resource.name == resource), None)
        if informer is None:
            raise LookupError(f"{resource!r} is not in this controller's owns=")
        entries = informer.store.cache.children(self._item.key)
        children = [informer.decode(entry) for entry in entries if entry.point == self._item.point]
        if self.entry is None or informer.resource.key is not None:
            return children
        # Children of an earlier object with this name are left to the garbage collector.
        uid = self.entry.uid
        return [c for c in children if any(owner["uid"] == uid for owner in c["metadata"]["ownerReferences"])]

    def _in_order(self) -> list[SharedInformer]:
        """The controller's own informers come first, then those behind the barrier, then whole objects."""
        own = [*self._owned, self._primary]
        others = (each for each in self._informers if each not in own)
        return own + sorted(others, key=lambda each: (not each.store.sharded, each.resource.metadata_only))

    def _informers_of(self, resource: str | Resource) -> list[SharedInformer]:
        """A Resource selects the informers that were made from an equal one, if there are any."""
        name = resource if isinstance(resource, str) else resource.name
        informers = [each for each in self._in_order() if each.resource.name == name]
        if not informers:
            raise LookupError(
                f"{name!r} is not cached: add it to owns=, or call member.informer({name!r}, sharded=False)"
            )
        informers = [each for each in informers if each.resource == resource] or informers
        # An informer that was refused must not make the reads of the working ones fail.
        return [each for each in informers if each.reflector is not None or not each.refusal] or informers

    def _find(
        self, informers: list[SharedInformer], namespace: str, name: str, *, strict: bool
    ) -> tuple[SharedInformer, Entry] | None:
        point = self._item.point
        for informer in informers:
            scope = namespace if informer.api is None or informer.api.namespaced else ""
            if strict and informer.covers(scope):
                check_filled(informer, point)
            entry = informer.store.cache.get(f"{scope}/{name}")
            if entry is None or (strict and informer.store.sharded and entry.point != point):
                continue
            # An unsharded informer may lag, and still hold a child that the last owner has deleted.
            behind_barrier = (each for each in informers if each in self._owned and each.covers(scope))
            if informer.store.sharded or all(each.point_of(entry) != point for each in behind_barrier):
                return informer, entry
        return None
