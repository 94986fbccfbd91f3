"""The ring and its objects, and the outside changes that keep both in motion while faults run."""

import asyncio
import contextlib
import itertools

from tests.chaos.faults import LEASE_SECONDS
from tests.chaos.member import NAMESPACE, RING
from tests.chaos.observers import BASE
from tests.chaos.plane import FAILURES, ROUTES
from vnodeslice._api.hashing import hash_key
from vnodeslice._api.kinds import API_VERSION
from vnodeslice._kube.errors import ApiError

SLICES = 96
_RING = {
    "slices": SLICES,
    "leaseDurationSeconds": LEASE_SECONDS,
    "drainTimeoutSeconds": 5,
    "warmTimeoutSeconds": 12,
}
_CONFIGMAPS = f"/api/v1/namespaces/{NAMESPACE}/configmaps"
_RBAC = "rbac.authorization.k8s.io"


def _one_in_each_slice(stem):
    names, candidates = {}, (f"{stem}-{number}" for number in itertools.count())
    while len(names) < SLICES:
        name = next(candidates)
        names.setdefault(hash_key("Name", f"{NAMESPACE}/{name}") * SLICES >> 64, name)
    return [names[index] for index in range(SLICES)]


BUSY, QUIET = _one_in_each_slice("busy"), _one_in_each_slice("quiet")


class Workload:
    def __init__(self, plane, observers, rng):
        self._plane, self._observers, self._rng = plane, observers, rng
        self._drained = set()

    async def create(self):
        """Returns the kubeconfig of an account with the member role and rights to the ConfigMaps."""
        sandbox, named = self._plane.sandbox, {"metadata": {"name": NAMESPACE}}

        async def post(path, body):
            await self._plane.call("POST", path, body, timeout=60)

        rbac = f"/apis/{_RBAC}/v1/namespaces/{NAMESPACE}"
        rule = {"apiGroups": [""], "resources": ["configmaps"], "verbs": ["list", "watch", "patch"]}
        role = {"apiGroup": _RBAC, "kind": "Role", "name": NAMESPACE}
        account = {"kind": "ServiceAccount", "namespace": NAMESPACE, "name": NAMESPACE}
        await post("/api/v1/namespaces", named)
        await post(f"{rbac}/roles", named | {"rules": [rule]})
        await post(f"{rbac}/rolebindings", named | {"roleRef": role, "subjects": [account]})
        kubeconfig = await asyncio.to_thread(sandbox.service_account_kubeconfig, NAMESPACE, NAMESPACE)
        await asyncio.to_thread(sandbox.grant_member, NAMESPACE, NAMESPACE)
        ring = {"apiVersion": API_VERSION, "kind": "Ring", "metadata": {"name": RING}, "spec": _RING}
        await post(f"{BASE}/rings", ring)
        for name in BUSY + QUIET:
            await post(_CONFIGMAPS, {"metadata": {"name": name}})
        return kubeconfig

    def jobs(self):
        return [self._every(0.4, self._change_quiet_key), self._every(2, self._change_weight)]

    @contextlib.contextmanager
    def draining(self, identity):
        self._drained.add(identity)
        try:
            yield
        finally:
            self._drained.remove(identity)

    async def versions(self):
        items = (await self._plane.call("GET", _CONFIGMAPS))["items"]
        return {f"{NAMESPACE}/{i['metadata']['name']}": int(i["metadata"]["resourceVersion"]) for i in items}

    async def members(self):
        return (await self._plane.call("GET", f"{BASE}/members"))["items"]

    async def owners(self):
        """For each key of an Active slice, its owner's identity."""
        owners = {}
        for item in (await self._plane.call("GET", f"{BASE}/virtualnodeslices"))["items"]:
            if item["status"]["phase"] == "Active":
                for names in (BUSY, QUIET):
                    owners[f"{NAMESPACE}/{names[item['spec']['index']]}"] = item["status"]["owner"][
                        "identity"
                    ]
        return owners

    async def _every(self, seconds, change):
        while True:
            with contextlib.suppress(*FAILURES):
                await change()
            await asyncio.sleep(seconds)

    async def _change_quiet_key(self):
        name, change = self._rng.choice(QUIET), {"data": {"value": str(self._rng.random())}}
        try:
            if self._rng.random() < 0.1:
                await self._plane.call("DELETE", f"{_CONFIGMAPS}/{name}")
            else:
                await self._plane.call("PATCH", f"{_CONFIGMAPS}/{name}", change)
        except ApiError as error:
            if error.code == 404:
                await self._plane.call("POST", _CONFIGMAPS, {"metadata": {"name": name}})

    async def _change_weight(self):
        """So that faults meet slices in mid-move. A consistent read follows each write at once."""
        rng = self._rng
        if members := await self.members():
            heavy = [m for m in members if m["spec"]["identity"] in self._drained and m["spec"]["weight"]]
            member = rng.choice(heavy or members)
            weight = 0 if member["spec"]["identity"] in self._drained else rng.randint(20, 300)
            path, patch = f"{BASE}/members/{member['metadata']['name']}", {"spec": {"weight": weight}}
            written = await self._plane.call("PATCH", path, patch, route=rng.choice(ROUTES))
            await self._observers.read_after(written)
