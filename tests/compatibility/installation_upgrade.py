"""Run by `make test-upgrade`. It restarts every pod, so this file's name keeps it out of `make test`."""

import json

import pytest
import yaml

from tests.support import API, Api
from tests.support.commands import call
from tests.support.kubelet import Heartbeats, Kubelet, add_storage_class, loopback
from vnodeslice_tools import shipped


@pytest.mark.timeout(900)
def test_install_upgrades_a_releases_installation_and_no_lease_is_lost(released, new_sandbox, tmp_path):
    sandbox = new_sandbox(replicas=0)
    api, access = Api(sandbox), ["--kubeconfig", sandbox.kubeconfig, "-o", "json"]
    add_storage_class(api, "fast", default=False)
    call("uninstall", *access)

    def certificates():
        return json.loads(call("certs", "inspect", *access))["certificates"]

    def upgrade(image):
        """Return the kinds of the workloads that restarted."""
        before = dict(kubelet.pods)
        call(*install, "--image", image)
        return {kind for (kind, index), pod in before.items() if kubelet.pods[kind, index] is not pod}

    with Kubelet(sandbox, "platform", tmp_path) as kubelet:
        install = ["install", "--timeout", 150, *loopback(tmp_path, kubelet.port), *access]
        released.python(
            "-m", "vnodeslice_tools", *install, "--image=old", "-nplatform", "--storage-class=fast"
        )
        issued = certificates()
        with Heartbeats(sandbox) as heartbeats:
            assert upgrade("new") == {"Deployment", "StatefulSet"}
            assert upgrade("newer") == {"Deployment"}
        assert api.read(f"{API}/namespaces/default/members/m")["metadata"]["uid"] == heartbeats.uid
        assert certificates() == issued
        etcd = api.read(f"/apis/apps/v1/namespaces/platform/statefulsets/{shipped.ETCD}")
        assert shipped.container(etcd)["image"] == "new"
        assert api.get("/apis/batch/v1/namespaces/platform/cronjobs/vnodeslice-renewal").ok


@pytest.mark.parametrize("mode", ["--server-side=false", "--server-side=true"])
def test_kustomize_upgrades_a_releases_installation(released, new_sandbox, mode):
    sandbox = new_sandbox(replicas=0)
    call("uninstall", "--kubeconfig", sandbox.kubeconfig)
    for manifests in (released.root / "manifests", shipped.directory()):
        objects = yaml.safe_load_all(sandbox.kubectl("kustomize", str(manifests / "base")).stdout)
        # With the APIService, kube-apiserver would dial a ClusterIP.
        text = yaml.safe_dump_all(item for item in objects if item["kind"] != "APIService")
        sandbox.kubectl("apply", mode, "-f", "-", input=text)
    etcd = Api(sandbox).read(f"/apis/apps/v1/namespaces/{shipped.NAMESPACE}/statefulsets/{shipped.ETCD}")
    wanted = shipped.container(shipped.pick(shipped.base(), "StatefulSet", shipped.ETCD))
    assert all(shipped.container(etcd)[field] == wanted[field] for field in ("command", "args"))
