"""The discovery documents, legacy and aggregated, for the resources of one group and version."""

from collections.abc import Sequence
from typing import Any

from vnodeslice_server.machinery.resources import ResourceInfo


def group_list(resources: Sequence[ResourceInfo]) -> dict[str, Any]:
    """The document at /apis."""
    return {"kind": "APIGroupList", "apiVersion": "v1", "groups": [_group(resources[0])]}


def group(resources: Sequence[ResourceInfo]) -> dict[str, Any]:
    """The document at /apis/GROUP."""
    return {"kind": "APIGroup", "apiVersion": "v1", **_group(resources[0])}


def resource_list(resources: Sequence[ResourceInfo]) -> dict[str, Any]:
    """The document at /apis/GROUP/VERSION."""
    return {
        "kind": "APIResourceList",
        "apiVersion": "v1",
        "groupVersion": resources[0].api_version,
        "resources": [
            {
                "name": resource.plural,
                "singularName": resource.kind.lower(),
                "namespaced": True,
                "kind": resource.kind,
                **_usage(resource),
            }
            for resource in _by_name(resources)
        ],
    }


def aggregated(resources: Sequence[ResourceInfo]) -> dict[str, Any]:
    """The document at /apis, for a client that asks for apidiscovery.k8s.io/v2."""
    listed = [
        {
            "resource": resource.plural,
            "responseKind": {"group": resource.group, "version": resource.version, "kind": resource.kind},
            "scope": "Namespaced",
            "singularResource": resource.kind.lower(),
            **_usage(resource),
        }
        for resource in _by_name(resources)
    ]
    version = {"version": resources[0].version, "resources": listed, "freshness": "Current"}
    return {
        "kind": "APIGroupDiscoveryList",
        "apiVersion": "apidiscovery.k8s.io/v2",
        "metadata": {},
        "items": [{"metadata": {"name": resources[0].group}, "versions": [version]}],
    }


def _group(resource: ResourceInfo) -> dict[str, Any]:
    version = {"groupVersion": resource.api_version, "version": resource.version}
    return {"name": resource.group, "versions": [version], "preferredVersion": version}


def _by_name(resources: Sequence[ResourceInfo]) -> list[ResourceInfo]:
    return sorted(resources, key=lambda resource: resource.plural)


def _usage(resource: ResourceInfo) -> dict[str, list[str]]:
    short_names = {"shortNames": list(resource.short_names)} if resource.short_names else {}
    return {"verbs": sorted(resource.verbs), **short_names}
