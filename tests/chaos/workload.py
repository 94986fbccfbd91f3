"""Creates the Ring and its ConfigMaps, and keeps changing objects and weights while faults run."""

import asyncio
import contextlib
import itertools

from tests.chaos.api_checker import BASE
from tests.chaos.control_plane import FAILURES, ROUTES
from tests.chaos.faults import LEASE_SECONDS
from tests.chaos.member import NAMESPACE, RING
from vnodeslice._api.hashing import hash_key
from vnodeslice._kube.errors import ApiError
from vnodeslice_tools.fleet.namespace import prepare_namespace

SLICES = 96
_RING = {
    "slices": SLICES,
    "leaseDurationSeconds": LEASE_SECONDS,
    "drainTimeoutSeconds": 5,
    "warmTimeoutSeconds": 12,
}
_CONFIGMAPS = f"/api/v1/namespaces/{NAMESPACE}/configmaps"


def _one_in_each_slice(prefix):
    names, candidates = {}, (f"{prefix}-{number}" for number in itertools.count())
    while len(names) < SLICES:
        name = next(candidates)
        names.setdefault(hash_key("Name", f"{NAMESPACE}/{name}") * SLICES >> 64, name)
    return [names[index] for index in range(SLICES)]


BUSY, QUIET = _one_in_each_slice("busy"), _one_in_each_slice("quiet")


class Workload:
    def __init__(self, plane, api_checker, rng):
        self._plane, self._api_checker, self._rng = plane, api_checker, rng
        self._drained = set()

    async def create(self):
        """Create the Ring and the ConfigMaps, and return the members' kubeconfig."""
        sandbox = self._plane.sandbox
        return await asyncio.to_thread(prepare_namespace, sandbox, NAMESPACE, RING, _RING, BUSY + QUIET)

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
        """Return the identity of the owner of each key whose slice is Active."""
        owners = {}
        for item in (await self._plane.call("GET", f"{BASE}/virtualnodeslices"))["items"]:
            if item["status"]["phase"] == "Active":
                index, identity = item["spec"]["index"], item["status"]["owner"]["identity"]
                owners |= {f"{NAMESPACE}/{names[index]}": identity for names in (BUSY, QUIET)}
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
        """Change a weight, so that faults hit slices that are moving. Then read the write back at once."""
        rng = self._rng
        if members := await self.members():
            to_drain = [m for m in members if m["spec"]["identity"] in self._drained and m["spec"]["weight"]]
            member = rng.choice(to_drain or members)
            weight = 0 if member["spec"]["identity"] in self._drained else rng.randint(20, 300)
            path, patch = f"{BASE}/members/{member['metadata']['name']}", {"spec": {"weight": weight}}
            written = await self._plane.call("PATCH", path, patch, route=rng.choice(ROUTES))
            await self._api_checker.read_after(written)
