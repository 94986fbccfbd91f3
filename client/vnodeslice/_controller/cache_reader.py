"""A controller's caches, and what one key may see of them."""

from collections.abc import Callable, Iterator

from vnodeslice._api.hashing import ShardBy
from vnodeslice._api.ranges import point_of
from vnodeslice._controller.backend import ObjectId
from vnodeslice._controller.informer import check_filled
from vnodeslice._informer.cache import Entry
from vnodeslice._informer.codec import parse_version
from vnodeslice._informer.factory import InformerFactory
from vnodeslice._informer.group import InformerGroup
from vnodeslice._informer.resource import Object, Resource
from vnodeslice._informer.shared import SharedInformer
from vnodeslice._logging import LIBRARY_LOGGER, WorkLogger
from vnodeslice._membership.work_queue import WorkItem


def hidden_object_warning(resource: str, key: str) -> str:
    return (
        f"request.cached gives None for {key!r} of {resource} even if it exists, because that object "
        "belongs to another key, which may be on another replica. Read it with request.get instead"
    )


def not_cached(resource: str) -> LookupError:
    return LookupError(
        f"{resource!r} is not cached: read it with request.get, add it to owns=, "
        f"or call member.informer({resource!r}, sharded=False)"
    )


def not_cached_whole(resource: str) -> LookupError:
    return LookupError(
        f"no unsharded informer has all of {resource!r}: read it with request.list, "
        f"or call member.informer({resource!r}, sharded=False)"
    )


class ControllerCaches:
    def __init__(
        self,
        name: str,
        informers: InformerFactory,
        primary: InformerGroup,
        owned: list[InformerGroup],
        shard_by: Callable[[], ShardBy],
    ) -> None:
        self.name = name
        self.informers = informers
        self.primary = primary
        self.owned = owned
        self.shard_by = shard_by
        self.groups = [primary, *owned]
        self.warned_of: set[str] = set()  # A handler has looked in these resources for another key's object.

    def __iter__(self) -> Iterator[SharedInformer]:
        return (informer for group in self.groups for informer in group.parts)

    def is_filled(self, point: int) -> bool:
        for group in self.groups:
            for informer in group.parts:
                if not informer.is_filled(point):
                    return False
        return True

    def point(self, key: str) -> int | None:
        """Return the hash of a reconciled object. On a ring sharded by UID, the object must be cached."""
        if (shard_by := self.shard_by()) != "UID":
            return point_of(shard_by, key)
        entry = self.primary.entry(key)
        return None if entry is None else entry.point

    def exists(self, item: WorkItem) -> bool:
        return self.entry_of(item) is not None

    def entry_of(self, item: WorkItem) -> Entry | None:
        entry = self.primary.entry(item.key)
        return entry if entry is not None and entry.point == item.point else None


class KeyReader:
    """Of the sharded objects, this shows only those that have the same hash as the key.

    Other objects may be cached by chance. Hiding them makes a handler that works on one replica work on ten.
    """

    def __init__(self, caches: ControllerCaches, item: WorkItem) -> None:
        self._caches = caches
        self._primary = caches.primary.of(item.key)
        self._item = item
        self.entry: Entry | None = None

    def load(self) -> None:
        """Take the version of the key's object that this reconcile will see."""
        entry = self._primary.store.cache.entries.get(self._item.key)
        self.entry = entry if entry is not None and entry.point == self._item.point else None

    @property
    def metadata_only(self) -> bool:
        return self._primary.resource.metadata_only

    def uid(self) -> str:
        return self._item.uid if self.entry is None else self.entry.uid

    def own_id(self) -> ObjectId:
        api, (namespace, _, name) = self._primary.api, self._item.key.partition("/")
        return ObjectId(api.api_version if api else "", api.kind if api else "", namespace, name)

    def own(self) -> Object | None:
        return None if self.entry is None else self._primary.decode(self.entry)

    def newer_own(self, version: str) -> Object | None:
        entry = self._current_entry()
        if entry is None or not entry.may_be_newer_than(parse_version(version)):
            return None
        self.entry = entry
        return self.own()

    def is_behind(self) -> bool:
        if (entry := self.entry) is None or not isinstance(entry.version, int):
            return False
        return entry.version < (self._current_entry() or entry).written

    def note_own_write(self, version: str) -> None:
        if (entry := self._current_entry()) is not None and isinstance(number := parse_version(version), int):
            entry.written = max(entry.written, number)

    def is_selected(self, own: Object) -> bool:
        view = self._primary.view
        return view is None or view.selects(own["metadata"].get("labels"))

    def is_child(self, target: ObjectId) -> bool:
        by_reference = (each for each in self._owned() if each.resource.key is None)
        informers = (each for each in by_reference if each.serves(target.api_version, target.kind))
        entries = (each.store.cache.get(target.key) for each in informers)
        return any(entry is not None and entry.parent == self._item.key for entry in entries)

    def cached(self, resource: str | Resource, namespace: str, name: str) -> Object | None:
        informers = self._informers_of(resource)
        if not informers:
            raise not_cached(_name(resource))
        if (found := self._find(informers, namespace, name, strict=True)) is not None:
            return found[0].decode(found[1])
        self._warn_if_hidden(informers, namespace, name)
        return None

    def cached_list(self, resource: str | Resource) -> list[Object]:
        informers = [each for each in self._informers_of(resource) if not each.store.sharded]
        if not informers:
            raise not_cached_whole(_name(resource))
        values: dict[str, Object] = {}
        for informer in (each for each in informers if each.resource == informers[0].resource):
            check_filled(informer)
            values |= informer.decode_readable()
        return [values[key] for key in sorted(values)]

    def cached_version(self, api_version: str, kind: str, key: str) -> tuple[str, str] | None:
        informers = [each for each in self._in_order() if each.serves(api_version, kind)]
        namespace, _, name = key.partition("/")
        found = self._find(informers, namespace, name, strict=False)
        return None if found is None else (found[1].uid, str(found[1].version))

    def children(self, resource: str) -> list[Object]:
        group = next((each for each in self._caches.owned if each.resource.name == resource), None)
        if group is None:
            raise LookupError(f"{resource!r} is not in this controller's owns=")
        children = [
            informer.decode(entry)
            for informer in group
            for entry in informer.store.cache.children(self._item.key)
            if entry.point == self._item.point
        ]
        if self.entry is None or group.resource.key is not None:
            return children
        # Children of an earlier object with this name are left to the garbage collector.
        uid = self.entry.uid
        return [c for c in children if any(owner["uid"] == uid for owner in c["metadata"]["ownerReferences"])]

    def _current_entry(self) -> Entry | None:
        entry = self._caches.entry_of(self._item)
        return entry if entry is not None and entry.uid == self.uid() else None

    def _owned(self) -> list[SharedInformer]:
        return [informer for group in self._caches.owned for informer in group]

    def _in_order(self) -> list[SharedInformer]:
        """The controller's own informers come first, then those behind the barrier, then whole objects."""
        own = [*self._owned(), *self._caches.primary]
        others = (each for each in self._caches.informers if each not in own)
        return own + sorted(others, key=lambda each: (not each.store.sharded, each.resource.metadata_only))

    def _informers_of(self, resource: str | Resource) -> list[SharedInformer]:
        """A Resource selects the informers that were made from an equal one, if there are any."""
        informers = [each for each in self._in_order() if each.resource.name == _name(resource)]
        informers = [each for each in informers if each.resource == resource] or informers
        # An informer that was refused must not make the reads of the working ones fail.
        return [each for each in informers if each.reflector is not None or not each.refusal] or informers

    def _find(
        self, informers: list[SharedInformer], namespace: str, name: str, *, strict: bool
    ) -> tuple[SharedInformer, Entry] | None:
        point, owned = self._item.point, self._owned()
        for informer in informers:
            scope = informer.scope(namespace)
            if strict and informer.covers(scope):
                check_filled(informer, point)
            entry = informer.store.cache.get(f"{scope}/{name}")
            if entry is None or (strict and informer.store.sharded and entry.point != point):
                continue
            # An unsharded informer may lag, and still hold a child that the last owner has deleted.
            behind_barrier = (each for each in informers if each in owned and each.covers(scope))
            if informer.store.sharded or all(each.point_of(entry) != point for each in behind_barrier):
                return informer, entry
        return None

    def _warn_if_hidden(self, informers: list[SharedInformer], namespace: str, name: str) -> None:
        """A child that has yet to be made also reads as None, so this warns only when it can be sure."""
        caches, item, first = self._caches, self._item, informers[0]
        resource, scope = first.resource.name, first.scope(namespace)
        if resource in caches.warned_of or any(not e.store.sharded and e.covers(scope) for e in informers):
            return
        key, shard_by = f"{scope}/{name}", caches.shard_by()
        placed_by_itself = all(not each.owner and each.resource.key is None for each in informers)
        elsewhere = key != item.key if shard_by == "UID" else point_of(shard_by, key) != item.point
        entries = (each.store.cache.entries.get(key) for each in informers)
        if (placed_by_itself and elsewhere) or any(e is not None and e.point != item.point for e in entries):
            caches.warned_of.add(resource)
            logger = WorkLogger(LIBRARY_LOGGER, caches.name, item.key, item.ownership.epoch)
            logger.warning("%s", hidden_object_warning(resource, key))


def _name(resource: str | Resource) -> str:
    return resource if isinstance(resource, str) else resource.name
