"""Run by `make test-rotation`. It restarts fifteen pods, so this file's name keeps it out of `make test`."""

import json

import pytest

from tests.support import API, Api, wait_for
from tests.support.commands import call
from tests.support.kubelet import Heartbeats, Kubelet, add_storage_class, loopback
from vnodeslice_tools import shipped
from vnodeslice_tools.cluster import Cluster
from vnodeslice_tools.installation.live import unfinished_rollout


@pytest.mark.timeout(900)
def test_etcds_ca_is_replaced_under_load_and_no_lease_is_lost(new_sandbox, tmp_path):
    sandbox = new_sandbox(replicas=0)
    add_storage_class(Api(sandbox))
    access = ["--kubeconfig", sandbox.kubeconfig, "-o", "json"]
    with Kubelet(sandbox, shipped.NAMESPACE, tmp_path) as kubelet, Cluster(sandbox.kubeconfig) as cluster:
        call("install", "--image", "vnodeslice", "--timeout", 120, *loopback(tmp_path, kubelet.port), *access)
        bundle = kubelet.mounted("vnodeslice-etcd", "ca.crt")
        old = bundle.read_text()
        with Heartbeats(sandbox) as heartbeats:
            for step in ("trust", "switch", "retire"):
                assert (
                    json.loads(call("certs", "rotate", "etcd", "--ca", "--settle-seconds", 0, *access))[
                        "done"
                    ]
                    == step
                )
                wait_for(
                    lambda: not unfinished_rollout(cluster, shipped.NAMESPACE), "the pods to roll", 240, 0.5
                )
        assert old not in bundle.read_text()
        member = Api(sandbox).read(f"{API}/namespaces/default/members/m")
        assert member["metadata"]["uid"] == heartbeats.uid
        print(f"{len(heartbeats.failures)} heartbeats failed: {heartbeats.failures[:3]}")
