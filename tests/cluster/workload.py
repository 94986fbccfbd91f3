"""Runs manifests/workload with a controller that records its work, and checks those records."""

import contextlib
import json
import shutil
from collections import Counter
from dataclasses import dataclass

from tests.cluster import machine, shell
from vnodeslice._api.kinds import resource_path
from vnodeslice_tools import shipped
from vnodeslice_tools.cluster import ClusterError
from vnodeslice_tools.demo.fleet import DemoFleet
from vnodeslice_tools.fleet.records import RecordReader, now

NAMESPACE = "default"
RING = "web"
DEPLOYMENT = "deployment/web-controller"
_NAMES = [f"item-{index:02}" for index in range(30)]
_RECORDS = machine.VAR_LIB / "records"


@dataclass
class _Pod:
    records: RecordReader
    exited_at: float | None = None


class Workload(DemoFleet):
    """A DemoFleet whose replicas are pods. No container of theirs may restart."""

    def __init__(self, cluster):
        self.namespace = NAMESPACE
        self.keys = [f"{NAMESPACE}/{name}" for name in _NAMES]
        self._cluster = cluster
        self.replicas = {}

    def deploy(self, image):
        machine.run("sh", "-c", "rm -rf /var/lib/records && mkdir -m 777 /var/lib/records")
        shell.create([shipped.new_object("v1", "ConfigMap", name=name) for name in _NAMES], NAMESPACE)
        self.apply(image)

    def apply(self, image):
        """Apply the shipped files, with only this image and a volume for the records added."""
        folder = shell.HOME / "workload"
        shutil.copytree(shipped.directory() / "workload", folder / "shipped", dirs_exist_ok=True)
        mount = {"name": "records", "mountPath": "/records"}
        pod = {
            "containers": [{"name": "controller", "image": image, "volumeMounts": [mount]}],
            "volumes": [{"name": "records", "hostPath": {"path": "/var/lib/records"}}],
        }
        patch = shipped.new_object("apps/v1", "Deployment", name="web-controller", namespace=NAMESPACE)
        patch["spec"] = {"template": {"spec": pod}}
        kustomization = {"resources": ["shipped"], "patches": [{"patch": json.dumps(patch)}]}
        (folder / "kustomization.yaml").write_text(json.dumps(kustomization))
        shell.kubectl("apply", "--kustomize", folder, namespace=NAMESPACE)
        self.await_rollout()

    def await_rollout(self):
        shell.kubectl("rollout", "status", DEPLOYMENT, "--timeout=5m", namespace=NAMESPACE)
        self.settle()

    def settle(self, timeout_seconds=300):
        super().settle(timeout_seconds)

    def pods(self):
        """Return the pods by name, and start to follow the records of new ones."""
        listing = self._cluster.get(f"/api/v1/namespaces/{NAMESPACE}/pods")
        pods = {pod["metadata"]["name"]: pod for pod in listing["items"]}
        for path in _RECORDS.iterdir():
            self.replicas.setdefault(path.stem, _Pod(RecordReader(path, path.stem)))
        for name, replica in self.replicas.items():
            if name in pods:
                statuses = pods[name]["status"].get("containerStatuses", ())
                assert not any(status["restartCount"] for status in statuses), statuses
                replica.exited_at = None
            else:
                replica.exited_at = replica.exited_at or now()
        return pods

    def slices(self):
        return self._cluster.get(resource_path("virtualnodeslices", NAMESPACE))["items"]

    def members(self):
        """Return the uid of each identity's Member, which changes when it loses its lease."""
        members = self._cluster.get(resource_path("members", NAMESPACE))["items"]
        return {member["spec"]["identity"]: member["metadata"]["uid"] for member in members}

    def ring(self):
        return self._cluster.get(resource_path("rings", NAMESPACE, RING))

    def epochs(self):
        return [vslice["status"]["epoch"] for vslice in self.slices()]

    def paused_since(self, time):
        """Return the members that have had to give up a reconcile."""
        read_at = now()
        return {work.member for work in self.history() if not work.finished and time < work.end < read_at}

    @contextlib.contextmanager
    def undisturbed(self):
        """Fail if a member pauses, loses its lease or hands over a slice during the block."""
        began, members, epochs = now(), self.members(), self.epochs()
        yield
        self.settle()
        assert self.paused_since(began) == set()
        assert (self.members(), self.epochs()) == (members, epochs)

    def _unbalanced(self):
        pods = self.pods()
        try:
            ring, statuses = self.ring(), [vslice["status"] for vslice in self.slices()]
        except ClusterError as error:
            return str(error)
        if any(shipped.condition(ring, name).get("status") != "True" for name in ("Ready", "Balanced")):
            return f"the Ring's status is {ring.get('status')}"
        counts = Counter(s["owner"]["identity"] if s["phase"] == "Active" else s["phase"] for s in statuses)
        return None if counts.keys() == pods.keys() else f"the slices are {dict(counts)}"
