"""What one key's caches show of the fake cluster."""

from collections.abc import Mapping
from dataclasses import dataclass

from vnodeslice._controller.backend import ObjectId
from vnodeslice._controller.cache_reader import hidden_object_warning, not_cached_whole
from vnodeslice._controller.objects import controller_of, finalizers_of, version_of
from vnodeslice._fake.cluster import Address, FakeCluster
from vnodeslice._fake.selection import Selection
from vnodeslice._informer.resource import Object, Resource, as_resource
from vnodeslice._logging import LIBRARY_LOGGER, WorkLogger

DEFAULT_UID = "fake-uid"


@dataclass(frozen=True)
class Setup:
    """The key and its controller, as the test describes them. They are the same for all its reconciles."""

    cluster: FakeCluster
    own_id: ObjectId
    address: Address
    token: int
    primary: Selection | None
    finalizer: str | None
    owned: Mapping[str, Selection]
    unsharded: Mapping[str, Selection]
    given_children: frozenset[Address]
    given_without_namespace: frozenset[Address]
    warned_of: set[str]

    @property
    def controller(self) -> str:
        return self.address.resource or "fake"


class FakeCache:
    def __init__(self, setup: Setup, objects: Mapping[Address, Object], uid: str) -> None:
        """`uid` is the one that the key had last."""
        self._setup = setup
        self._objects = objects
        own = objects.get(setup.address)
        self._uid: str = uid if own is None else own["metadata"]["uid"]

    @property
    def metadata_only(self) -> bool:
        return self._setup.primary is not None and self._setup.primary.resource.metadata_only

    def uid(self) -> str:
        return self._uid

    def own_id(self) -> ObjectId:
        return self._setup.own_id

    def own(self) -> Object | None:
        own, primary = self._objects.get(self._setup.address), self._setup.primary
        if own is None or primary is None or own["metadata"]["uid"] != self._uid:
            return None
        return primary.copy(own) if self._is_in_view(own) else None

    def newer_own(self, version: str) -> Object | None:
        """Only a daemon asks, and its cache is never behind."""
        own = self.own()
        return own if own is not None and version_of(own) != version else None

    def is_behind(self) -> bool:
        return False

    def note_own_write(self, version: str) -> None:
        """The next reconcile gets a cache that has caught up, so there is nothing to remember."""

    def is_selected(self, own: Object) -> bool:
        setup = self._setup
        return setup.finalizer is None or setup.primary is None or setup.primary.matches_labels(own)

    def is_child(self, target: ObjectId) -> bool:
        address = self._setup.cluster.address_of(target)
        value = self._objects.get(address)
        return value is not None and self._is_placed_here(address, value) and self._is_ours(value)

    def cached(self, resource: str | Resource, namespace: str, name: str) -> Object | None:
        setup = self._setup
        address = setup.cluster.address(as_resource(resource).name, namespace, name)
        # A test may give an object without a namespace, and not say that its kind is cluster-scoped.
        defaulted = address._replace(namespace=setup.address.namespace)
        if address not in self._objects and defaulted in setup.given_without_namespace:
            address = defaulted
        if (value := self._visible(address)) is not None or address.resource in setup.unsharded:
            return value
        value = self._objects.get(address)
        hidden = address.resource == setup.address.resource if value is None else not self._is_ours(value)
        if hidden and address != setup.address and address.resource not in setup.warned_of:
            setup.warned_of.add(address.resource)
            logger = WorkLogger(LIBRARY_LOGGER, setup.controller, setup.address.key, setup.token)
            logger.warning("%s", hidden_object_warning(address.resource, address.key))
        return None

    def cached_list(self, resource: str | Resource) -> list[Object]:
        name = as_resource(resource).name
        if (selection := self._setup.unsharded.get(name)) is None:
            raise not_cached_whole(name)
        return [selection.copy(value) for _, value in self._all(name) if selection.matches(value)]

    def cached_version(self, api_version: str, kind: str, key: str) -> tuple[str, str] | None:
        namespace, _, name = key.partition("/")
        value = self._visible(self._setup.cluster.address_of(ObjectId(api_version, kind, namespace, name)))
        metadata = {} if value is None else value["metadata"]
        versioned = metadata.keys() >= {"uid", "resourceVersion"}
        return (metadata["uid"], metadata["resourceVersion"]) if versioned else None

    def children(self, resource: str) -> list[Object]:
        return [
            self._owned(resource).copy(value)
            for address, value in self._all(resource)
            if self._is_placed_here(address, value) and not self._is_of_an_earlier_object(value)
        ]

    def wakes(self, address: Address, value: Object) -> bool:
        """Whether the key's own informers report a change of an object to this value."""
        versions = [value, *filter(None, [self._setup.cluster.objects.get(address)])]
        if address == self._setup.address:
            return any(map(self._is_in_view, versions))
        return address.resource in self._setup.owned and any(
            self._is_placed_here(address, each) for each in versions
        )

    def _all(self, resource: str) -> list[tuple[Address, Object]]:
        found = (each for each in self._objects.items() if each[0].resource == resource)
        return sorted(found, key=lambda each: each[0].key)

    def _visible(self, address: Address) -> Object | None:
        if (value := self._objects.get(address)) is None:
            return None
        if self._is_placed_here(address, value):
            return self._owned(address.resource).copy(value)
        if address == self._setup.address and (own := self.own()) is not None:
            return own
        selection = self._setup.unsharded.get(address.resource)
        return selection.copy(value) if selection is not None and selection.matches(value) else None

    def _owned(self, resource: str) -> Selection:
        """A resource that the test has not named is taken to be in `owns`."""
        return self._setup.owned.get(resource) or Selection(Resource(resource))

    def _is_in_view(self, own: Object) -> bool:
        primary = self._setup.primary
        if primary is None:
            return True
        kept = self._setup.finalizer in finalizers_of(own)
        return primary.matches_fields(own) and (kept or primary.matches_labels(own))

    def _is_placed_here(self, address: Address, value: Object) -> bool:
        selection = self._owned(address.resource)
        if not selection.matches(value):
            return False
        if selection.resource.key is not None:
            key = selection.resource.key(value) or ""
            return key.removeprefix("/") == self._setup.address.key.removeprefix("/")
        if self._parent(value) is None:
            return address in self._setup.given_children
        return self._is_ours(value)

    def _parent(self, value: Object) -> Object | None:
        """Return the controller reference, if it names an object of the reconciled resource."""
        if (owner := controller_of(value)) is None:
            return None
        resource = self._setup.cluster.discovery.resource_of(
            owner.get("apiVersion", ""), owner.get("kind", "")
        )
        return owner if resource == self._setup.address.resource else None

    def _is_ours(self, value: Object) -> bool:
        _, namespace, name = self._setup.address
        near = not namespace or value["metadata"].get("namespace", namespace) == namespace
        return near and (self._parent(value) or {}).get("name") == name

    def _is_of_an_earlier_object(self, value: Object) -> bool:
        """A test that gives its object no uid cannot mean that."""
        uid = (self._parent(value) or {}).get("uid", self._uid)
        return self._uid not in (uid, DEFAULT_UID) and self.own() is not None
