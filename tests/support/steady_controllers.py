"""Checks that a fault of the control plane did not disturb running controllers."""

import contextlib

from tests.support import API, Api
from vnodeslice_tools.demo.fleet import DemoFleet


class SteadyControllers:
    """Two real controllers in a balanced ring. Any later write to their Members or slices fails the check."""

    def __init__(self, fleet, api, lease_seconds):
        self.fleet, self._api, self._lease_seconds = fleet, api, lease_seconds
        self.path = f"{API}/namespaces/{fleet.namespace}"
        self._versions = self._read()

    def assert_undisturbed(self):
        """Check that every key is being reconciled, under the original leases and epochs."""
        self.fleet.settle()
        assert self._read() == self._versions

    def assert_undisturbed_after_a_lease(self):
        """Wait for longer than a lease, so that one that is no longer renewed expires, and then check."""
        with self._api.watch(f"{self.path}/members", timeoutSeconds=self._lease_seconds + 1) as events:
            assert {event["type"] for event in events} == {"ADDED"}
        self.assert_undisturbed()

    def _read(self):
        return {
            item["metadata"]["uid"]: item["metadata"]["resourceVersion"]
            for plural in ("members", "virtualnodeslices")
            for item in self._api.read(f"{self.path}/{plural}")["items"]
        }


@contextlib.contextmanager
def steady_controllers(sandbox, lease_seconds):
    spec = {"slices": 8, "leaseDurationSeconds": lease_seconds}
    with DemoFleet(sandbox, "steady", objects=2, ring_spec=spec) as fleet, Api(sandbox) as api:
        fleet.start("a")
        fleet.start("b")
        fleet.settle()
        yield SteadyControllers(fleet, api, lease_seconds)
