"""Creates the Ring and its ConfigMaps, and keeps changing objects and weights while faults run."""

import asyncio
import contextlib
import itertools

from tests.chaos.api_checker import BASE
from tests.chaos.control_plane import FAILURES, ROUTES
from tests.chaos.member import LEASE_SECONDS, NAMESPACE, RING
from tests.chaos.parts import Parts
from tests.support import wait_for_async
from vnodeslice._api.hashing import hash_key
from vnodeslice._api.kinds import RETRY_ANNOTATION
from vnodeslice._kube.errors import ApiError
from vnodeslice_tools.fleet.namespace import prepare_namespace

SLICES = 96
DRAIN_SECONDS = 5
_RING = {
    "slices": SLICES,
    "leaseDurationSeconds": LEASE_SECONDS,
    "drainTimeoutSeconds": DRAIN_SECONDS,
    "warmTimeoutSeconds": 12,
}
_CONFIGMAPS = f"/api/v1/namespaces/{NAMESPACE}/configmaps"


def index_of(name):
    """Return the index of the slice that the ConfigMap with this name is in."""
    return hash_key("Name", f"{NAMESPACE}/{name}") * SLICES >> 64


def _one_in_each_slice(prefix):
    names, candidates = {}, (f"{prefix}-{number}" for number in itertools.count())
    while len(names) < SLICES:
        name = next(candidates)
        names.setdefault(index_of(name), name)
    return [names[index] for index in range(SLICES)]


BUSY, QUIET = _one_in_each_slice("busy"), _one_in_each_slice("quiet")


class Workload:
    def __init__(self, plane, api_checker, rng):
        self._plane, self._api_checker, self._rng = plane, api_checker, rng
        self._drained = set()
        self.parts = Parts(plane)

    async def create(self):
        """Create the Ring, the ConfigMaps and the owned resource, and return the members' kubeconfig."""
        await self.parts.define()
        kubeconfig = await asyncio.to_thread(
            prepare_namespace, self._plane.sandbox, NAMESPACE, RING, _RING, BUSY + QUIET
        )
        await self.parts.let_members_watch()
        await wait_for_async(self.parts.are_served, "the owned resource to be served")
        return kubeconfig

    def jobs(self):
        return [self._every(0.4, self._change_quiet_key), self._every(2, self._change_weight)]

    @contextlib.contextmanager
    def draining(self, *identities):
        self._drained.update(identities)
        try:
            yield
        finally:
            self._drained.difference_update(identities)

    async def create_object(self, name):
        return await self._plane.call("POST", _CONFIGMAPS, {"metadata": {"name": name}})

    async def delete_object(self, name):
        await self._plane.call("DELETE", f"{_CONFIGMAPS}/{name}")

    async def change(self, name):
        """Change a ConfigMap, or create it if it has been deleted, and return its new version."""
        try:
            stored = await self._plane.call(
                "PATCH", f"{_CONFIGMAPS}/{name}", {"data": {"value": str(self._rng.random())}}
            )
        except ApiError as error:
            if error.code != 404:
                raise
            stored = await self.create_object(name)
        return int(stored["metadata"]["resourceVersion"])

    async def lift_holds(self):
        """Free each slice that is suspected or held back, as an operator would. Return their number."""
        held = [each for each in await self.slices() if "crashLoop" in each["status"]]
        for each in held:
            patch = {"metadata": {"annotations": {RETRY_ANNOTATION: "now"}}}
            await self._plane.call("PATCH", f"{BASE}/virtualnodeslices/{each['metadata']['name']}", patch)
        return len(held)

    async def ring(self):
        return await self._plane.call("GET", f"{BASE}/rings/{RING}")

    async def slices(self):
        return (await self._plane.call("GET", f"{BASE}/virtualnodeslices"))["items"]

    async def versions(self):
        items = (await self._plane.call("GET", _CONFIGMAPS))["items"]
        return {f"{NAMESPACE}/{i['metadata']['name']}": int(i["metadata"]["resourceVersion"]) for i in items}

    async def members(self):
        return (await self._plane.call("GET", f"{BASE}/members"))["items"]

    async def owners(self):
        """Return the identity of the owner of each key whose slice is Active."""
        owners = {}
        for item in await self.slices():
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
        name = self._rng.choice(QUIET)
        await (self.delete_object(name) if self._rng.random() < 0.1 else self.change(name))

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
