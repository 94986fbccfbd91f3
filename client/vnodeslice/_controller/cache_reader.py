"""The informers' caches as one reconcile may see them."""

from vnodeslice._informer.cache import Entry
from vnodeslice._informer.factory import InformerFactory
from vnodeslice._informer.resource import Object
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

    def own(self) -> Object | None:
        return None if self.entry is None else self._primary.decode(self.entry)

    def cached(self, resource: str, namespace: str, name: str) -> Object | None:
        informers = [informer for informer in self._informers if informer.resource.name == resource]
        if not informers:
            raise LookupError(
                f"{resource!r} is not cached: add it to owns=, "
                f"or call member.informer({resource!r}, sharded=False)"
            )
        for informer in informers:
            scope = namespace if informer.api is not None and informer.api.namespaced else ""
            entry = informer.store.cache.get(f"{scope}/{name}")
            if entry is not None and (not informer.store.sharded or entry.point == self._item.point):
                return informer.decode(entry)
        return None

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
