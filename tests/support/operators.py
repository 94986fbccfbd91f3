"""Custom resources, accounts and one-off handlers, for tests of what a handler reads and writes."""

import asyncio
import uuid

from tests.support.waiting import wait_for

_CRDS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
_RBAC = "/apis/rbac.authorization.k8s.io/v1"
_OPEN = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}


class Things:
    """A new kind, Thing. Its status keeps any field, unless `status` is a schema."""

    def __init__(self, env, *, status=_OPEN, subresource=True):
        self._api, self.group = env.api, f"g{uuid.uuid4().hex[:8]}.example.com"
        self.resource = f"{self.group}/v1/things"
        self.path = f"/apis/{self.group}/v1/namespaces/{env.namespace}/things"
        schema = {"openAPIV3Schema": {"type": "object", "properties": {"spec": _OPEN, "status": status}}}
        subresources = {"status": {}} if subresource else {}
        version = {"name": "v1", "served": True, "storage": True, "schema": schema}
        spec = {
            "group": self.group,
            "scope": "Namespaced",
            "names": {"plural": "things", "kind": "Thing"},
            "versions": [{**version, "subresources": subresources}],
        }
        env.api.create(_CRDS, {"metadata": {"name": f"things.{self.group}"}, "spec": spec})
        wait_for(lambda: env.api.get(self.path).ok, "the CRD to be served")
        wait_for(lambda: "Thing" in env.api.get(f"/apis/{self.group}/v1").text, "the CRD to be discovered")

    def create(self, name, **metadata):
        body = {"apiVersion": f"{self.group}/v1", "kind": "Thing", "metadata": {"name": name, **metadata}}
        return self._api.create(self.path, {**body, "spec": {"size": 1}})

    def read(self, name):
        return self._api.read(f"{self.path}/{name}")

    def merge(self, name, patch):
        return self._api.merge(f"{self.path}/{name}", patch)


def new_namespace(api):
    return api.create("/api/v1/namespaces", {"metadata": {"generateName": "test-"}})["metadata"]["name"]


class Account:
    """A service account that may be a member of the ring, and do nothing else until it is granted more."""

    def __init__(self, sandbox, env):
        self._api, self._namespace = env.api, env.namespace
        self.kubeconfig = sandbox.service_account_kubeconfig(env.namespace, "app")
        sandbox.grant_member(env.namespace, "app")

    def grant(self, verbs, resource, *, group="", namespace=None):
        """The namespace "" grants it across the cluster."""
        namespace, verbs = self._namespace if namespace is None else namespace, verbs.split()
        base, kind = (
            (f"{_RBAC}/namespaces/{namespace}/", "Role") if namespace else (f"{_RBAC}/cluster", "ClusterRole")
        )
        metadata = {"name": f"test-{uuid.uuid4().hex[:8]}"}
        rule = {"apiGroups": [group], "resources": [resource], "verbs": verbs}
        self._api.create(f"{base}roles", {"metadata": metadata, "rules": [rule]})
        binding = {
            "metadata": metadata,
            "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": kind, **metadata},
            "subjects": [{"kind": "ServiceAccount", "name": "app", "namespace": self._namespace}],
        }
        self._api.create(f"{base}rolebindings", binding)
        resource, _, subresource = resource.partition("/")
        asked = {"verb": verbs[0], "group": group, "resource": resource, "subresource": subresource}
        user = f"system:serviceaccount:{self._namespace}:app"
        review = {"spec": {"user": user, "resourceAttributes": {**asked, "namespace": namespace}}}
        path = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
        wait_for(lambda: self._api.create(path, review)["status"]["allowed"], "the grant to take effect")


async def run_once(env, handler, *, name="a", **options):
    """Run an async handler in the first reconcile of the object `name`. Return or raise what it does."""
    outcome = asyncio.get_running_loop().create_future()

    async def reconcile(request):
        if request.name == name and not outcome.done():
            try:
                outcome.set_result(await handler(request))
            except Exception as error:
                outcome.set_exception(error)

    async with env.controller(reconcile, **options).member:
        return await asyncio.wait_for(outcome, 60)


def manifest(kind, name, **fields):
    return {"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, **fields}
