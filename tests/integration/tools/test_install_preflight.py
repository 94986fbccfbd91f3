"""Tests what `install` checks and explains. Real controllers create the pods, and tests set their status."""

import json
import re
import subprocess

import pytest

from tests.integration.operations import runbook
from tests.support import Api, wait_for
from tests.support.commands import COMMAND, call
from tests.support.helm import HelmError, helm
from tests.support.kubelet import add_storage_class, loopback
from vnodeslice_tools import shipped
from vnodeslice_tools.cluster import Cluster
from vnodeslice_tools.errors import ToolError
from vnodeslice_tools.installation import registration


@pytest.fixture(scope="module")
def sandbox(new_module_sandbox):
    sandbox = new_module_sandbox(replicas=0, controller_manager=True)
    with Api(sandbox) as api:
        add_storage_class(api, "fast", default=False)
        add_storage_class(api, "slow", default=False)
    return sandbox


class Installation:
    def __init__(self, sandbox, api, namespace, directory):
        self.api, self.namespace = api, namespace
        self.access = ["--kubeconfig", sandbox.kubeconfig]
        self.flags = ["-n", namespace, *loopback(directory, sandbox.process("balancer").port), *self.access]
        self.core = f"/api/v1/namespaces/{namespace}"
        self.etcd = f"/apis/apps/v1/namespaces/{namespace}/statefulsets/{shipped.ETCD}"

    def apply(self, *args, image="vnodeslice:1"):
        """Install until the wait for the pods, which never start."""
        with pytest.raises(ToolError) as error:
            call("install", "--image", image, "--timeout=1", *self.flags, *args)
        if "for the pods" not in str(error.value):
            raise error.value
        return str(error.value)

    def claims(self):
        return self.api.read(f"{self.core}/persistentvolumeclaims")["items"]

    def members(self):
        pods = self.api.read(f"{self.core}/pods", labelSelector="app.kubernetes.io/component=etcd")["items"]
        return [pod["metadata"]["uid"] for pod in pods]

    def set_pod_ready(self, index, ready):
        condition = {"type": "Ready", "status": str(ready), "lastTransitionTime": "2020-01-01T00:00:00Z"}
        status = {"phase": "Running", "conditions": [condition]}
        self.api.merge(f"{self.core}/pods/{shipped.ETCD}-{index}/status", {"status": status})

    def set_ready(self, *ready):
        wait_for(lambda: len(self.members()) == 3, "etcd's pods")
        for index, is_ready in enumerate(ready):
            self.set_pod_ready(index, is_ready)
        wait_for(
            lambda: self.api.read(self.etcd)["status"].get("readyReplicas", 0) == sum(ready), "the status"
        )

    def etcd_image(self):
        return shipped.container(self.api.read(self.etcd))["image"]


@pytest.fixture
def installation(sandbox, api, namespace, tmp_path):
    call("uninstall", "--kubeconfig", sandbox.kubeconfig)
    return Installation(sandbox, api, namespace, tmp_path)


def test_the_storage_class_is_checked_and_can_be_corrected_until_a_volume_exists(installation, api):
    for flags, missing in (([], "default StorageClass"), (["--storage-class=typo"], "StorageClass 'typo'")):
        with pytest.raises(ToolError, match=f"has no {missing}. Set --storage-class to one of: fast, slow"):
            installation.apply(*flags)
    assert api.read(f"{installation.core}/secrets")["items"] == []

    def apply_and_await_claims(name):
        installation.apply(f"--storage-class={name}")
        wait_for(lambda: [c["spec"]["storageClassName"] for c in installation.claims()] == [name] * 6, name)

    apply_and_await_claims("slow")
    apply_and_await_claims("fast")
    call("uninstall", *installation.access)
    apply_and_await_claims("slow")

    claim = f"{installation.core}/persistentvolumeclaims/data-{shipped.ETCD}-0"
    uid = api.merge(claim, {"spec": {"volumeName": "with-data"}})["metadata"]["uid"]
    for _ in ("while installed", "after an uninstall"):
        with pytest.raises(ToolError, match="cannot be changed"):
            installation.apply("--storage-class=fast")
        with pytest.raises(ToolError, match="one of: fast, slow"):
            installation.apply("--storage-class=typo")
        call("uninstall", "-n", installation.namespace, *installation.access)
    installation.apply()
    assert api.read(claim)["metadata"]["uid"] == uid


def test_install_says_why_pods_do_not_come_while_it_still_waits(installation, api):
    """The quota's refusal and the claims' Events come from the real controllers."""
    quota = {"metadata": {"name": "none"}, "spec": {"hard": {"pods": "0"}}}
    api.create(f"{installation.core}/resourcequotas", quota)
    # A volume without a class needs no StorageClass, but this one is too small for any claim.
    spec = {"capacity": {"storage": "1Mi"}, "accessModes": ["ReadWriteOnce"], "hostPath": {"path": "/unused"}}
    volume = "/api/v1/persistentvolumes/small"
    api.create("/api/v1/persistentvolumes", {"metadata": {"name": "small"}, "spec": spec})
    wait_for(lambda: api.read(volume)["status"]["phase"] == "Available", "the volume")
    expected = {
        "Deployment vnodeslice: FailedCreate": "quota",
        "StatefulSet vnodeslice-etcd: FailedCreate": "quota",
        "PersistentVolumeClaim data-vnodeslice-etcd-0: FailedBinding": "no persistent volumes available",
    }
    command = [*COMMAND, "install", "--image=vnodeslice:1", "--timeout=120", *map(str, installation.flags)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as install:
        try:
            while expected:
                line = install.stderr.readline()
                assert line and not line.startswith("error"), expected
                expected = {who: why for who, why in expected.items() if not (who in line and why in line)}
        finally:
            install.terminate()
            api.delete(volume)


def test_etcd_keeps_its_image_and_is_not_rolled_while_a_member_is_down(installation, sandbox, api):
    def kubectl_roll(*flags):
        return sandbox.kubectl(
            "set", "env", f"sts/{shipped.ETCD}", "A=b", "-n", installation.namespace, *flags, check=False
        ).stderr

    installation.apply("--storage-class=fast")
    installation.set_ready(False, True, True)
    members = installation.members()
    wait_for(lambda: "would cost etcd its quorum" in kubectl_roll("--dry-run=server"), "the policy")
    assert "would cost etcd its quorum" in kubectl_roll()
    with pytest.raises(ToolError, match="would cost etcd its quorum"):
        installation.apply("--etcd-image=etcd:2")
    with pytest.raises(ToolError, match="has not reached every pod"):
        call("certs", "rotate", "etcd", "--ca", *installation.access)
    call("certs", "rotate", "etcd", *installation.access)
    installation.apply(image="vnodeslice:2")
    assert installation.etcd_image() == "vnodeslice:1"

    # An installation of release 0.1.0 has no policy.
    sandbox.kubectl("delete", "validatingadmissionpolicybinding", shipped.ETCD)
    wait_for(lambda: not kubectl_roll("--dry-run=server"), "the policy to end")
    with pytest.raises(ToolError, match="only 2 of 3 etcd members are ready"):
        installation.apply("--etcd-image=etcd:2")
    installation.apply()
    wait_for(lambda: kubectl_roll("--dry-run=server"), "the policy")
    assert (installation.members(), api.read(installation.etcd)["metadata"]["generation"]) == (members, 1)

    # A healthy etcd rolls, and a rollout that is stuck at its first pod can be corrected.
    installation.set_ready(True, True, True)
    for image in ("etcd:typo", "etcd:2"):
        members = installation.members()
        installation.apply(f"--etcd-image={image}")
        wait_for(
            lambda old=members[2]: installation.members()[2:] not in ([], [old]),
            "the last pod to be replaced",
        )
        wait_for(lambda: api.read(installation.etcd)["status"].get("updatedReplicas") == 1, "the status")
        assert installation.members()[:2] == members[:2]
    installation.apply(image="vnodeslice:3")
    assert installation.etcd_image() == "etcd:2"

    # Now the second pod is replaced and stays down, so the first must not be replaced again.
    installation.set_pod_ready(2, True)
    wait_for(lambda: api.read(installation.etcd)["status"].get("updatedReplicas") == 2, "the second pod")
    assert "would cost etcd its quorum" in kubectl_roll()
    members = installation.members()
    by_hand, automatic = re.findall(r"--patch '(.*)'", runbook.section("Change etcd while a member is down"))
    api.merge(installation.etcd, json.loads(by_hand))
    installation.apply("--etcd-image=etcd:3")
    assert (installation.etcd_image(), installation.members()) == ("etcd:3", members)
    with pytest.raises(AssertionError, match="would cost etcd its quorum"):
        api.merge(installation.etcd, json.loads(automatic))


def test_the_hooks_apiservice_follows_cert_manager_and_goes_with_its_owner(installation, sandbox, api):
    installation.apply("--storage-class=fast")
    namespace, port = installation.namespace, sandbox.process("balancer").port
    api.merge(f"{installation.core}/services/vnodeslice", {"spec": {"ports": [{"port": port}]}})
    issued = {"metadata": {"annotations": {"cert-manager.io/certificate-name": "vnodeslice-serving"}}}
    api.merge(f"{installation.core}/secrets/vnodeslice-serving", issued)
    with Cluster(sandbox.kubeconfig) as cluster:
        stored = cluster.apply(registration.api_service_for(cluster, namespace))
    assert (
        stored["metadata"]["annotations"]["cert-manager.io/inject-ca-from"]
        == f"{namespace}/vnodeslice-serving"
    )
    sandbox.kubectl("delete", "clusterrolebinding", "vnodeslice-server")
    wait_for(lambda: api.get(shipped.API_SERVICE_PATH).status_code == 404, "the garbage collector")


def test_a_corrected_installation_replaces_only_the_etcd_pods_that_do_not_run(installation, api):
    def start(index):
        status = {"containerStatuses": [{"name": "etcd", "state": {"running": {}}}]}
        api.merge(f"{installation.core}/pods/{shipped.ETCD}-{index}/status", {"status": status})

    def await_updated(count):
        wait_for(lambda: api.read(installation.etcd)["status"].get("updatedReplicas") == count, "new pods")
        wait_for(lambda: len(installation.members()) == 3, "etcd's pods")

    installation.apply("--storage-class=fast", image="vnodeslice:typo")
    await_updated(3)
    old = installation.members()
    installation.apply()
    await_updated(1)
    assert installation.members()[:2] == old[:2], "nothing shows yet that the new image works"
    start(0)
    start(2)
    assert f"`kubectl delete pod -n {installation.namespace} {shipped.ETCD}-0`" in installation.apply()
    await_updated(2)
    assert [uid in old for uid in installation.members()] == [True, False, False]

    api.merge(installation.etcd, {"spec": {"replicas": 5}})
    with pytest.raises(ToolError, match="etcd has 5 replicas, and this would scale it to 3"):
        installation.apply()


def test_the_small_profile_keeps_its_counts_and_volumes(installation, sandbox, api, tmp_path):
    namespace, chart = installation.namespace, shipped.directory()

    def run_helm(*args, **values):
        return helm(
            tmp_path, *args, "--no-hooks", "-n", namespace, values=values, kubeconfig=sandbox.kubeconfig
        )

    def upgrade(**etcd):
        values = {"image": {"repository": "vnodeslice"}, "etcd": {"storageClass": "fast"} | etcd}
        run_helm("upgrade", "--install", "v", chart, f"--values={chart}/values-small.yaml", **values)

    def counts(then=""):
        kubectl = f'kubectl() {{ {sandbox.directory}/bin/kubectl --kubeconfig={sandbox.kubeconfig} "$@"; }}'
        set_up = runbook.steps("Set up the shell").replace(shipped.NAMESPACE, namespace)
        script = f'{kubectl}\n{set_up}\necho "${{MEMBERS[*]}} $SERVERS"\n{then}'
        return subprocess.check_output(["bash", "-ec", script], text=True).splitlines()[0]

    with pytest.raises(HelmError, match="one of: fast, slow"):
        upgrade(storageClass="typo")
    upgrade()
    try:
        upgrade(dataSize="1024Mi")
        for name, value in (("dataSize", "30Gi"), ("walSize", "1G"), ("storageClass", "")):
            with pytest.raises(HelmError, match=f"etcd.{name} cannot be changed"):
                upgrade(**{name: value})
        api.merge(installation.etcd, {"spec": {"replicas": 3}})
        with pytest.raises(HelmError, match=r"etcd has 3 replicas, but etcd\.members is 1"):
            upgrade()
        stop = "stop_servers; stop_pods statefulset/vnodeslice-etcd etcd"
        assert counts(stop) == counts(stop) == counts() == f"{shipped.ETCD}-0 1"
    finally:
        run_helm("uninstall", "v")
