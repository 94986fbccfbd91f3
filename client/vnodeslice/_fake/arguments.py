"""Builds the fake cluster and the first cache from the arguments of a FakeRequest."""

from collections.abc import Iterable, Mapping
from typing import Any

from vnodeslice._api.merge_patch import merged
from vnodeslice._arguments import object_key
from vnodeslice._controller.backend import ObjectId
from vnodeslice._controller.objects import as_object, controller_of, key_of
from vnodeslice._fake.cache import DEFAULT_UID, FakeCache, Setup
from vnodeslice._fake.cluster import Address, FakeCluster
from vnodeslice._fake.discovery import FakeDiscovery, api_version_of, is_custom
from vnodeslice._fake.selection import Selection
from vnodeslice._informer.resource import Object, Resource, as_resource

ByResource = (
    Mapping[str, Iterable[Any]] | Mapping[Resource, Iterable[Any]] | Mapping[str | Resource, Iterable[Any]]
)
_Given = dict[Resource, list[Object]]


def set_up(
    object: Any,
    *,
    key: str | None,
    uid: str,
    resource: str | Resource | None,
    finalizer: str | None,
    status_subresource: bool,
    children: ByResource | None,
    cached: ByResource | None,
    objects: ByResource | None,
    cluster_scoped: Iterable[str],
    token: int,
) -> tuple[Setup, FakeCache]:
    own, own_id = _own(object, key, uid)
    owned, unsharded, others = (
        _given("children", children),
        _given("cached", cached),
        _given("objects", objects),
    )
    primary = None if resource is None else as_resource(resource)
    if primary and own and api_version_of(primary.name) != own_id.api_version:
        raise ValueError(f"the object's apiVersion is {own_id.api_version}, but resource= is {primary.name}")

    scoped = set(cluster_scoped)
    if own and not own_id.namespace and is_custom(f"{own_id.api_version}/"):
        scoped.add(own_id.kind)
    discovery = FakeDiscovery([each.name for each in (*owned, *unsharded, *others, primary) if each], scoped)
    for each, values in [*owned.items(), *unsharded.items(), *others.items()]:
        for kind in {value["kind"] for value in values if "kind" in value}:
            discovery.learn(each.name, kind)
    if own and primary:
        discovery.learn(primary.name, own_id.kind)
    elif own:
        primary = Resource(discovery.resource_of(own_id.api_version, own_id.kind))
    address = Address(primary.name if primary else "", own_id.namespace, own_id.name)
    cluster = FakeCluster(
        discovery, [each.name for each in others], [] if status_subresource else [address.resource]
    )

    # The first cache shows `children` and `cached` just as they were given, without the server's defaults.
    as_given: dict[Address, Object] = {}
    given_children, without_namespace = set(), set()
    for group in (others, unsharded, owned):
        for each, values in group.items():
            for value in values:
                if group is others and not {"apiVersion", "kind"} <= value.keys():
                    raise ValueError(f"each of objects= needs apiVersion and kind, unlike {key_of(value)!r}")
                metadata = value["metadata"]
                at = cluster.address(
                    each.name, metadata.get("namespace") or own_id.namespace, metadata["name"]
                )
                controlled = group is owned and own and each.key is None and controller_of(value) is None
                cluster.add(at, _controlled_by(own, value) if own and controlled else value)
                as_given[at] = cluster.objects[at] if group is others else value
                if group is owned:
                    given_children.add(at)
                if group is unsharded and not metadata.get("namespace"):
                    without_namespace.add(at)
    if own:
        cluster.add(address, own)
        as_given[address] = own
    else:
        cluster.deleted.add(address)

    setup = Setup(
        cluster,
        own_id,
        address,
        token,
        None if primary is None else Selection(primary),
        finalizer,
        {each.name: Selection(each) for each in owned},
        {each.name: Selection(each) for each in unsharded},
        frozenset(given_children),
        frozenset(without_namespace),
        set(),
    )
    return setup, FakeCache(setup, as_given, uid)


def _own(object: Any, key: str | None, uid: str) -> tuple[Object | None, ObjectId]:
    if object is None:
        if key is None:
            raise TypeError("FakeRequest needs an object, or the key= of a deleted one")
        namespace, _, name = object_key(key).partition("/")
        return None, ObjectId("", "", namespace, name)
    own = as_object(object)
    if not {"apiVersion", "kind"} <= own.keys() or "name" not in own.get("metadata", {}):
        raise ValueError("the object needs apiVersion, kind and metadata.name")
    metadata = own["metadata"] = {"uid": uid or DEFAULT_UID, "resourceVersion": "1", **own["metadata"]}
    return own, ObjectId(own["apiVersion"], own["kind"], metadata.get("namespace") or "", metadata["name"])


def _given(argument: str, objects: ByResource | None) -> _Given:
    if objects is not None and not isinstance(objects, Mapping):
        raise TypeError(
            f'{argument} must map resources to lists of objects, as in {{"v1/secrets": [secret]}}'
        )
    given: _Given = {}
    for resource, values in (objects or {}).items():
        given[as_resource(resource)] = copies = [as_object(value) for value in values]
        if not all(value.get("metadata", {}).get("name") for value in copies):
            raise ValueError(f"each of {argument}= needs metadata.name, unlike one of {resource}")
    return given


def _controlled_by(own: Object, child: Object) -> Object:
    """A test may leave out the controller reference that makes an object a child."""
    reference = {
        **{field: own[field] for field in ("apiVersion", "kind")},
        **{field: own["metadata"][field] for field in ("name", "uid")},
        "controller": True,
        "blockOwnerDeletion": True,
    }
    references = [*(child["metadata"].get("ownerReferences") or ()), reference]
    controlled: Object = merged(child, {"metadata": {"ownerReferences": references}})
    return controlled
