"""Installs, upgrades, renews and uninstalls with Helm. The chart's pods and Jobs run as local processes.

`make test-chart` runs this. It takes a minute, so this file's name keeps it out of `make test`.
"""

import base64
import json
import operator
import shutil
import socket
import ssl
import subprocess
from datetime import UTC, datetime, timedelta

import pytest
import yaml

from tests.integration.operations.doctor_client import doctor
from tests.support import API, wait_for
from tests.support.commands import call
from tests.support.helm import HelmError, helm
from tests.support.kubelet import Heartbeats, Kubelet, add_storage_class
from vnodeslice_tools import shipped
from vnodeslice_tools.cluster import Cluster
from vnodeslice_tools.errors import ToolError
from vnodeslice_tools.installation.certificates import SecretStore

NAMESPACE = "platform"


@pytest.fixture
def sandbox(new_sandbox):
    sandbox = new_sandbox(replicas=0)
    call("uninstall", "--kubeconfig", sandbox.kubeconfig)
    return sandbox


def on_loopback(tmp_path, port):
    """Return a copy of the chart whose Service keeps kube-apiserver from dialling a ClusterIP."""
    chart, objects = (
        shutil.copytree(shipped.directory(), tmp_path / "chart"),
        shipped.load("base/server.yaml"),
    )
    spec = {"type": "ExternalName", "externalName": "localhost", "ports": [{"port": port}]}
    shipped.pick(objects, "Service", shipped.NAME)["spec"] = spec
    (chart / "base" / "server.yaml").write_text(yaml.safe_dump_all(objects))
    return chart


def served_and_stored(kubelet):
    """Return the certificates that the server and etcd present, and those in their Secrets."""
    context = ssl.create_default_context(cafile=kubelet.mounted("vnodeslice-etcd", "ca.crt"))
    context.load_cert_chain(
        *(kubelet.mounted("vnodeslice-etcd-client", key) for key in ("tls.crt", "tls.key"))
    )
    with context.wrap_socket(socket.socket(), server_hostname="localhost") as etcd:
        etcd.connect(("127.0.0.1", kubelet.pod_port(2379, 0)))
        served = [ssl.DER_cert_to_PEM_cert(etcd.getpeercert(binary_form=True))]
    served.append(ssl.get_server_certificate(("127.0.0.1", kubelet.pod_port(8443, 0))))
    return served, [
        kubelet.mounted(f"vnodeslice-{name}", "tls.crt").read_text() for name in ("etcd", "serving")
    ]


def test_install_renew_upgrade_and_uninstall(sandbox, api, tmp_path):
    api.create("/api/v1/namespaces", {"metadata": {"name": NAMESPACE}})
    access = ["--kubeconfig", sandbox.kubeconfig]

    def run_helm(*args, **values):
        return helm(
            tmp_path, *args, "-n", NAMESPACE, "--timeout=90s", values=values, kubeconfig=sandbox.kubeconfig
        )

    def upgrade(*args, tag="1", **values):
        image = {"repository": "example.test/vnodeslice", "tag": tag}
        small = f"--values={chart}/values-small.yaml"
        run_helm(
            "upgrade", "--install", "v", chart, small, *args, image=image, server={"port": 10250}, **values
        )

    def renew():
        cron_job = api.read(f"/apis/batch/v1/namespaces/{NAMESPACE}/cronjobs/vnodeslice-renewal")
        command = [*kubelet.job_command(cron_job["spec"]["jobTemplate"]["spec"]), "-ojson"]
        return json.loads(subprocess.check_output(command))["issued"]

    with Kubelet(sandbox, NAMESPACE, tmp_path) as kubelet:
        chart = on_loopback(tmp_path, kubelet.port)
        with pytest.raises(HelmError, match="no default StorageClass"):
            upgrade()
        add_storage_class(api)
        with api.watch(shipped.API_SERVICE_PATH.rpartition("/")[0], timeoutSeconds=120) as events:
            upgrade("--wait")
            assert api.get(f"{API}/rings").ok
            registered = next(
                e["object"] for e in events if e["object"]["metadata"]["name"] == shipped.API_SERVICE
            )
        server = api.read(f"/apis/apps/v1/namespaces/{NAMESPACE}/deployments/vnodeslice")
        # The Deployment last changed when its pod became ready, and one etcd numbers both kinds' versions.
        assert int(server["metadata"]["resourceVersion"]) < int(registered["metadata"]["resourceVersion"])
        assert [owner["name"] for owner in registered["metadata"]["ownerReferences"]] == ["vnodeslice-server"]
        assert [result["status"] for result in doctor(sandbox.kubeconfig)["pods"]] == ["warning"]
        pods = dict(kubelet.pods)

        with Heartbeats(sandbox) as heartbeats:
            assert renew() == []
            with Cluster(sandbox.kubeconfig) as cluster:
                for authority in ("serving", "etcd"):
                    store = SecretStore(cluster, NAMESPACE, authority)
                    store.save(store.load().renewed(datetime.now(UTC) - timedelta(days=250)))
            assert renew() == ["serving", "etcd", "etcd-client"]
            stored = api.read(f"/api/v1/namespaces/{NAMESPACE}/secrets/vnodeslice-etcd")["data"]["tls.crt"]
            mounted = kubelet.mounted("vnodeslice-etcd", "tls.crt")
            wait_for(lambda: base64.b64encode(mounted.read_bytes()).decode() == stored, "the new Secrets")
            wait_for(
                lambda: operator.eq(*served_and_stored(kubelet)), "both to present their new certificates"
            )
        assert heartbeats.failures == []
        assert kubelet.pods == pods, "nothing needed a restart"

        upgrade(tag="2")
        assert [kind for kind, index in pods if kubelet.pods[kind, index] != pods[kind, index]] == [
            "Deployment"
        ]
        with pytest.raises(HelmError, match="runs on another etcd"):
            upgrade(externalEtcd={"servers": ["https://etcd.test:2379"]})
        with pytest.raises(HelmError, match=r"etcd\.members"):
            upgrade(etcd={"members": 3})
        for command in (["install", "--image=other"], ["uninstall"]):
            with pytest.raises(ToolError, match="belongs to the Helm release v"):
                call(*command, *access)

        run_helm("uninstall", "v")
        assert api.get(shipped.API_SERVICE_PATH).status_code == 404
        wait_for(lambda: not kubelet.pods, "the pods to exit")
    deleted = json.loads(call("uninstall", "--delete-data", "-n", NAMESPACE, "-ojson", *access))["deleted"]
    assert [name.partition("/")[0] for name in deleted] == ["Secret"] * 5
