"""The custom resource that the members own, and the changes that faults make to its definition."""

import contextlib

from tests.chaos.member import NAMESPACE, PARTS, RING
from vnodeslice._kube.errors import ApiError

_GROUP, _VERSION, PLURAL = PARTS.split("/")
_DEFINITIONS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
_DEFINITION = f"{_DEFINITIONS}/{PLURAL}.{_GROUP}"
_OBJECTS = f"/apis/{_GROUP}/{_VERSION}/namespaces/{NAMESPACE}/{PLURAL}"
_ROLE = f"/apis/rbac.authorization.k8s.io/v1/namespaces/{NAMESPACE}/roles/{RING}"


def _versions(served):
    schema = {"openAPIV3Schema": {"type": "object"}}
    return [
        {"name": _VERSION, "served": served, "storage": False, "schema": schema},
        {"name": "v2", "served": True, "storage": True, "schema": schema},
    ]


class Parts:
    def __init__(self, plane):
        self._call = plane.call

    async def define(self):
        names = {"plural": PLURAL, "kind": "Part"}
        spec = {"group": _GROUP, "scope": "Namespaced", "names": names, "versions": _versions(True)}
        await self._call("POST", _DEFINITIONS, {"metadata": {"name": f"{PLURAL}.{_GROUP}"}, "spec": spec})

    async def undefine(self):
        await self._call("DELETE", _DEFINITION)

    async def set_served(self, served):
        await self._call("PATCH", _DEFINITION, {"spec": {"versions": _versions(served)}})

    async def are_served(self):
        with contextlib.suppress(ApiError):
            return bool(await self._call("GET", _OBJECTS))
        return False

    async def let_members_watch(self):
        rule = {"apiGroups": [_GROUP], "resources": [PLURAL], "verbs": ["list", "watch"]}
        await self._call("PATCH", _ROLE, {"rules": [*(await self._call("GET", _ROLE))["rules"], rule]})

    async def create(self, parent):
        """Create a child of the ConfigMap with this name, and return the child's uid."""
        stored = await self._call("GET", f"/api/v1/namespaces/{NAMESPACE}/configmaps/{parent}")
        owner = {"apiVersion": "v1", "kind": "ConfigMap", "name": parent, "uid": stored["metadata"]["uid"]}
        metadata = {"name": parent, "ownerReferences": [owner | {"controller": True}]}
        body = {"apiVersion": f"{_GROUP}/{_VERSION}", "kind": "Part", "metadata": metadata}
        return (await self._call("POST", _OBJECTS, body, timeout=15))["metadata"]["uid"]

    async def delete_all(self):
        await self._call("DELETE", _OBJECTS)
