"""Helpers that create small rings in one namespace, and wait for them."""

from tests.support import API, wait_for
from vnodeslice._api.kinds import API_VERSION, GROUP

HANDOVER = f"{GROUP}/handover"
JSON_PATCH = "application/json-patch+json"
MERGE_PATCH = "application/merge-patch+json"
STRATEGIC_PATCH = "application/strategic-merge-patch+json"
APPLY = "application/apply-patch+yaml"


def ring(name, spec=None, **metadata):
    spec = {"slices": 1, "settleSeconds": 0, **(spec or {})}
    return {"apiVersion": API_VERSION, "kind": "Ring", "metadata": {"name": name, **metadata}, "spec": spec}


class Rings:
    def __init__(self, api, namespace):
        self.api = api
        self.base = f"{API}/namespaces/{namespace}"
        self.path = f"{self.base}/rings"

    def at(self, name):
        return f"{self.path}/{name}"

    def create(self, name, spec=None, **metadata):
        self.api.create(self.path, ring(name, spec, **metadata))
        return self.settled(name)

    def settled(self, name):
        """Wait until the ring has its slices and the server has nothing more to write, and return it."""

        def observed():
            found = self.api.read(self.at(name))
            slices = self.api.read(f"{self.base}/virtualnodeslices", fieldSelector=f"spec.ring={name}")[
                "items"
            ]
            current = found["status"].get("observedGeneration") == found["metadata"]["generation"]
            return current and len(slices) == found["spec"]["slices"] and found

        return wait_for(observed, f"the status and slices of {name}")

    def handed_over(self, name):
        """Wait until only users' finalizers keep a deleted ring, and return it."""

        def released():
            found = self.api.read(self.at(name))
            return HANDOVER not in found["metadata"]["finalizers"] and found

        return wait_for(released, f"the handover of {name}")

    def wait_until_deleted(self, name):
        wait_for(lambda: self.api.get(self.at(name)).status_code == 404, f"{name} to be deleted")

    def names(self):
        return [item["metadata"]["name"] for item in self.api.read(self.path)["items"]]

    def join(self, ring_name, name):
        """Register a member that sends no heartbeats, so give the ring a long lease."""
        member = {"metadata": {"name": name}, "spec": {"ring": ring_name, "identity": name}}
        return self.api.create(f"{self.base}/members", member)
