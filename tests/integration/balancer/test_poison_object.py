"""Real replicas meet an object that ends the process of whoever reconciles it."""

from tests.integration.balancer.ring_client import RingClient
from tests.support import wait_for
from vnodeslice._api.hashing import hash_key, parse_bound

CONTROLLER = """
import os, sys
from vnodeslice import Controller

async def reconcile(request):
    if request.object and request.object.get("data", {}).get("poison"):
        os._exit(9)
    print("reconciled", request.name)

namespace, identity = sys.argv[1:]
options = {"namespace": namespace, "watch_namespace": namespace, "identity": identity}
Controller(ring="web", resource="v1/configmaps", reconcile=reconcile, **options).run()
"""


def test_a_poison_object_costs_one_slice_until_it_is_lifted(sandbox, api, namespace, python):
    ring = RingClient(api, namespace, slices=32, leaseDurationSeconds=2, settleSeconds=1)
    config_maps, deaths = f"/api/v1/namespaces/{namespace}/configmaps", []

    def start(identity):
        return python(sandbox.kubeconfig, "-c", CONTROLLER, namespace, identity)

    def reason(name):
        """Restart the replicas that have ended, and return the reason of one of the Ring's conditions."""
        for identity, process in replicas.items():
            if process.poll() is not None:
                deaths.append(process.returncode)
                replicas[identity] = start(identity)
        conditions = api.read(f"{ring.base}/rings/web")["status"].get("conditions", [])
        return next((each["reason"] for each in conditions if each["type"] == name), None)

    def reconciled(name):
        return any(f"reconciled {name}\n" in process.output() for process in replicas.values())

    def events():
        return {each["reason"] for each in api.read(f"/api/v1/namespaces/{namespace}/events")["items"]}

    replicas = {f"web-{number}": start(f"web-{number}") for number in range(4)}
    wait_for(
        lambda: len(ring.table("members")) == 4 and reason("Balanced") == "Even", "the replicas", timeout=60
    )
    api.create(config_maps, {"metadata": {"name": "poison"}, "data": {"poison": "yes"}})
    wait_for(
        lambda: reason("CrashLoop") == "HeldBack", "the slice to be held back", timeout=180, interval=0.2
    )
    wait_for(lambda: reason("Ready") == "HeldBack", "the other slices to have owners")
    (held,) = ring.wait_for(1, "status.phase=Pending")
    start_of, end_of = (parse_bound(held["spec"][bound]) for bound in ("start", "end"))
    names = [f"good-{number}" for number in range(64)]
    others = [name for name in names if not start_of <= hash_key("Name", f"{namespace}/{name}") < end_of]
    for name in others:
        api.create(config_maps, {"metadata": {"name": name}})
    wait_for(lambda: reason("Ready") and all(map(reconciled, others)), "the other keys to be reconciled")
    assert 5 <= deaths.count(9) <= 10

    api.merge(f"{config_maps}/poison", {"data": None})
    message = api.read(f"{ring.base}/rings/web")["status"]["conditions"][-1]["message"]
    sandbox.kubectl(*message.split("`")[1].removeprefix("kubectl ").split())
    wait_for(lambda: reason("Ready") == "AllOwned" and reconciled("poison"), "the slice to be served")
    assert (
        "annotations" not in api.read(f"{ring.base}/virtualnodeslices/{held['metadata']['name']}")["metadata"]
    )
    wait_for(lambda: {"SlicesSuspected", "SliceHeldBack", "SliceCleared"} <= events(), "the Events")
