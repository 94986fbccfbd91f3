"""Tests the sandbox with its real binaries."""

import json
import signal
import socket
import stat
import subprocess
import sys

import pytest

from tests.support import API, Api, wait_for
from tests.support.commands import call, run
from vnodeslice_tools import shipped
from vnodeslice_tools.sandbox import Sandbox, SandboxError, _binaries

NAMES = {
    "kube-apiserver",
    "core-etcd",
    "events-etcd",
    "etcd-0",
    "etcd-1",
    "etcd-2",
    "server-0",
    "server-1",
    "balancer",
}


@pytest.fixture(scope="module")
def sandbox(tmp_path_factory):
    """A sandbox started by `vnodeslice sandbox up`, which has exited by the time the tests use it."""
    directory = tmp_path_factory.mktemp("a sandbox")
    result = run("sandbox", "up", "--dir", directory, "--replicas", 2, "--etcd-members", 3, "--events-etcd")
    assert result.returncode == 0, result.stderr
    with Sandbox.open(directory) as sandbox:
        yield sandbox
        assert run("sandbox", "down", "--dir", directory).returncode == 0
        assert [process.name for process in sandbox.processes() if listens(process.port)] == []


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def test_sandbox_json_lists_every_process_and_secrets_are_private(sandbox):
    listing = json.loads((sandbox.directory / "sandbox.json").read_text())
    assert list(listing) == ["processes"]
    assert {process["name"] for process in listing["processes"]} == NAMES
    assert all(
        list(process) == ["name", "pid", "port"] and listens(process["port"])
        for process in listing["processes"]
    )
    secrets = [
        sandbox.kubeconfig,
        *sandbox.pki.directory.glob("*.key"),
        *sandbox.directory.glob("accounts/*"),
    ]
    assert {stat.S_IMODE(path.stat().st_mode) for path in secrets} == {0o600}
    assert "No resources found" in sandbox.kubectl("get", "rings,members,vns").stderr


def test_no_process_is_told_to_listen_beyond_loopback_or_in_plain_text(sandbox):
    launches = (sandbox.directory / "launches.json").read_text()
    assert not any(text in launches for text in ("0.0.0.0", "http://", "$(", ".svc:"))


def test_our_etcd_has_the_statefulsets_tuning_and_requires_a_client_certificate(sandbox):
    metrics = Api(sandbox, "etcd-0", cert=sandbox.pki.etcd_client)
    metrics.verify = str(sandbox.pki.etcd_ca.certificate)
    assert "etcd_server_quota_backend_bytes 8.589934592e+09" in metrics.get("/metrics").text
    assert list((sandbox.directory / "data" / "etcd-0-wal").glob("*.wal"))
    metrics.close()
    metrics.cert = None
    with pytest.raises(OSError, match=r"SSL|Connection"):
        metrics.get("/metrics")


def test_events_go_to_their_own_etcd(sandbox, api, namespace):
    event = {"metadata": {"name": "e"}, "involvedObject": {"namespace": namespace}}
    api.create(f"/api/v1/namespaces/{namespace}/events", event)
    key = f"/registry/events/{namespace}/e"
    found = [
        name
        for name in ("core-etcd", "events-etcd")
        if sandbox.etcdctl(name, "get", key, "--keys-only").stdout
    ]
    assert found == ["events-etcd"]


def test_the_server_and_a_member_have_no_more_than_the_shipped_roles(sandbox, namespace):
    server = Api(sandbox, kubeconfig=sandbox.service_account_kubeconfig(shipped.NAMESPACE, shipped.NAME))
    assert server.get(f"/api/v1/namespaces/{namespace}").status_code == 200
    assert server.get("/api/v1/namespaces").status_code == 403
    assert server.get(f"/api/v1/namespaces/{shipped.NAMESPACE}/secrets").status_code == 403
    member = Api(sandbox, kubeconfig=sandbox.service_account_kubeconfig(namespace, "m"))
    rings = f"{API}/namespaces/{namespace}/rings"
    assert member.get(rings).status_code == 403
    sandbox.grant_member(namespace, "m")
    assert member.get(rings).status_code == 200
    assert member.post(rings, json={"metadata": {"name": "r"}}).status_code == 403
    assert member.get(f"{API}/namespaces/default/rings").status_code == 403


def test_kube_apiserver_gives_heartbeats_their_own_priority_level(sandbox, namespace, api):
    level = api.read(
        "/apis/flowcontrol.apiserver.k8s.io/v1/prioritylevelconfigurations/vnodeslice-heartbeats"
    )
    member = Api(sandbox, kubeconfig=sandbox.service_account_kubeconfig(namespace, "m"))

    def is_protected(resource):
        reply = member.post(f"{API}/namespaces/{namespace}/{resource}", json={})
        return level["metadata"]["uid"] in reply.headers["X-Kubernetes-PF-PriorityLevel-UID"]

    assert (is_protected("heartbeats"), is_protected("members")) == (True, False)


def test_the_balancer_skips_a_dead_replica_and_restart_keeps_port_and_data(sandbox, api, namespace):
    ring = api.create(
        f"{API}/namespaces/{namespace}/rings", {"metadata": {"name": "r"}, "spec": {"slices": 1}}
    )
    before = sandbox.process("server-0")
    sandbox.stop("server-0", grace_seconds=0)
    for _ in range(4):
        with Api(sandbox, "balancer") as fresh:
            assert fresh.get("/livez").status_code == 200
    sandbox.stop("server-1", grace_seconds=0)
    sandbox.stop("etcd-1", grace_seconds=0)
    sandbox.stop("etcd-2", grace_seconds=0)
    assert api.get(f"{API}/rings").status_code == 503

    for name in ("etcd-0", "etcd-1", "etcd-2", "balancer", "server-0", "server-1"):
        call("sandbox", "restart", name, "--dir", sandbox.directory)
    after = sandbox.process("server-0")
    assert (after.port, after.pid != before.pid) == (before.port, True)
    assert api.read(f"{API}/namespaces/{namespace}/rings/r")["metadata"]["uid"] == ring["metadata"]["uid"]


def test_invalid_commands_do_not_disturb_a_running_sandbox(sandbox, tmp_path):
    with pytest.raises(SandboxError, match="a sandbox is running"):
        Sandbox.up(sandbox.directory)
    with pytest.raises(SandboxError, match=r"no process 'server-9'; it has .*server-1"):
        sandbox.restart("server-9")
    result = run("sandbox", "down", "--dir", tmp_path)
    assert (result.returncode, "there is no sandbox" in result.stderr) == (1, True)
    assert all(sandbox.running(name) for name in NAMES)


def test_a_failed_start_beside_another_sandbox_shows_the_log_and_leaves_nothing_running(sandbox, tmp_path):
    with pytest.raises(SandboxError, match=r"(?s)server-0 exited unexpectedly.*--no-such-flag"):
        Sandbox.up(tmp_path, server_args=["--no-such-flag"])
    failed = Sandbox.open(tmp_path)
    assert len(failed.processes()) == 5
    assert not any(failed.running(process.name) or listens(process.port) for process in failed.processes())
    assert all(sandbox.running(name) for name in NAMES)


def test_a_folder_of_binaries_overrides_only_those_that_it_holds(tmp_path):
    with pytest.raises(SandboxError, match="holds none of"):
        _binaries.find_programs(["etcd"], tmp_path, None, print)
    (tmp_path / "etcd").touch(mode=0o755)
    found = _binaries.find_programs(["etcd", "kubectl"], tmp_path, None, print)
    assert found["etcd"] == tmp_path / "etcd"
    assert found["kubectl"].is_file()


def test_end_with_caller_stops_the_sandbox_when_the_caller_is_killed(tmp_path):
    code = (
        "import os, sys; from vnodeslice_tools.sandbox import Sandbox\n"
        "die = lambda message: 'kube-apiserver' in message and os.kill(os.getpid(), 9)\n"
        "Sandbox.up(sys.argv[1], end_with_caller=True, progress=die)"
    )
    assert subprocess.run([sys.executable, "-c", code, tmp_path], check=False).returncode == -signal.SIGKILL
    orphan = Sandbox.open(tmp_path)
    assert len(orphan.processes()) == 3
    wait_for(
        lambda: not any(orphan.running(process.name) for process in orphan.processes()), "the sandbox to stop"
    )
