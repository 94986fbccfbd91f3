"""Runs the recipes as written, and those programs of the guides that need kube-controller-manager."""

import contextlib
import os
import re
import subprocess
from pathlib import Path

import pytest

from tests.support import API, wait_for
from tests.support.replicas import Replicas

DOCS = Path(__file__).parents[3] / "docs"
TEXT = "".join(
    (DOCS / page).read_text() for page in ("start.md", "guides/controller.md", "guides/recipes.md")
)
FILES = dict(re.findall(r"^```\w+\n# (\w+\.\w+)\n(.*?)^```", TEXT, re.M | re.S))
RINGS = f"{API}/namespaces/default/rings"


@pytest.fixture(scope="module")
def sandbox(new_module_sandbox):
    sandbox = new_module_sandbox(controller_manager=True)
    sandbox.kubectl("apply", "-f", "-", input=FILES["crd.yaml"])
    sandbox.kubectl("wait", "--for=condition=Established", "crd", "--all")
    return sandbox


@pytest.fixture
def run(sandbox, api, python, tmp_path, monkeypatch):
    """`with run(name) as replicas` runs a program, which must log no warning and exit cleanly."""
    monkeypatch.chdir(tmp_path)

    @contextlib.contextmanager
    def run(name):
        ring, program = name.replace("_", "-"), tmp_path / f"{name}.py"
        program.write_text(FILES[program.name])
        api.create(RINGS, {"metadata": {"name": ring}, "spec": {"slices": 4, "settleSeconds": 0}})
        replicas = Replicas(api, python, tmp_path, "default", ring, sandbox.kubeconfig, program)
        replicas.start()
        yield replicas
        replicas.stop(*replicas.running)
        assert [line for line in replicas.complaints() if "Waiting for the Ring" not in line] == []

    return run


@pytest.fixture
def create_app(api, namespace):
    """This creates an App for the test, and returns a function that reads its status."""
    paths = []

    def create(name, namespace=namespace, **spec):
        apps = f"/apis/example.com/v1/namespaces/{namespace}/apps"
        api.create(
            apps, {"apiVersion": "example.com/v1", "kind": "App", "metadata": {"name": name}, "spec": spec}
        )
        paths.append(f"{apps}/{name}")
        return lambda: api.read(f"{apps}/{name}").get("status", {})

    yield create
    for path in paths:
        api.delete(path)


def test_mirror_makes_no_child_again_during_a_foreground_deletion(api, namespace, run):
    core = f"/api/v1/namespaces/{namespace}"
    for index in range(10):
        api.create(f"{core}/configmaps", {"metadata": {"name": f"c{index}", "labels": {"mirror": "yes"}}})
    with run("mirror"):
        wait_for(lambda: len(api.read(f"{core}/secrets")["items"]) == 10, "the Secrets")
        version = api.read(f"{core}/secrets")["metadata"]["resourceVersion"]
        assert api.delete(f"{core}/configmaps?labelSelector=mirror&propagationPolicy=Foreground").ok
        wait_for(lambda: not api.read(f"{core}/configmaps", labelSelector="mirror")["items"], "the deletion")
    with api.watch(f"{core}/secrets", resourceVersion=version, timeoutSeconds=1) as events:
        assert [event["type"] for event in events if event["type"] != "MODIFIED"] == ["DELETED"] * 10


def test_an_event_does_not_hold_up_a_terminating_namespace(api, namespace, run, tmp_path):
    core = f"/api/v1/namespaces/{namespace}"
    for name in ("first", "second"):
        spec = {"type": "ExternalName", "externalName": "localhost"}
        api.create(f"{core}/services", {"metadata": {"name": name}, "spec": spec})
    with run("records"):
        wait_for(lambda: len(list(tmp_path.glob(f"{namespace}.*.record"))) == 2, "the records")
        assert api.delete(f"{core}/services/first").ok
        wait_for(lambda: api.read(f"{core}/events", fieldSelector="reason=Removed")["items"], "the Event")
        assert api.delete(core).ok
        wait_for(lambda: not api.read(f"{core}/services")["items"], "the finalizer to be removed")
    assert not list(tmp_path.glob(f"{namespace}.*.record"))


def test_a_reference_to_another_object(api, namespace, run, create_app):
    status, secrets = create_app("a", secretName="key"), f"/api/v1/namespaces/{namespace}/secrets"

    def expect(reason):
        wait_for(lambda: [each["reason"] for each in status().get("conditions", [])] == [reason], reason)

    with run("reference"):
        expect("Missing")
        api.create(secrets, {"metadata": {"name": "key"}})
        expect("Found")
        assert api.delete(f"{secrets}/key").ok
        expect("Missing")


def test_a_chain_of_owners(api, namespace, run, create_app):
    status, labels = create_app("a"), {"example.com/app": "a"}
    template = {"metadata": {"labels": labels}, "spec": {"containers": [{"name": "c", "image": "c"}]}}
    deployments = f"/apis/apps/v1/namespaces/{namespace}/deployments"
    spec = {"replicas": 2, "selector": {"matchLabels": labels}, "template": template}
    with run("chain"):
        wait_for(lambda: status().get("pods") == 0, "no pods")
        api.create(deployments, {"metadata": {"name": "a"}, "spec": spec})
        wait_for(lambda: status()["pods"] == 2, "two pods")
        api.merge(f"{deployments}/a", {"spec": {"replicas": 1}})
        wait_for(lambda: status()["pods"] == 1, "one pod")


def test_a_cluster_scoped_parent(api, namespace, run):
    path = f"/api/v1/namespaces/{namespace}/serviceaccounts/deployer"
    api.merge(f"/api/v1/namespaces/{namespace}", {"metadata": {"labels": {"team": "a"}}})
    with run("accounts"):
        wait_for(lambda: api.get(path).ok, "the child")
        assert api.delete(path).ok
        wait_for(lambda: api.get(path).ok, "the child to be made again")
    assert [owner["name"] for owner in api.read(path)["metadata"]["ownerReferences"]] == [namespace]


def test_several_namespaces(api, run, create_app):
    outside, teams = create_app("a"), ["team-a", "team-b"]
    for team in teams:
        api.create("/api/v1/namespaces", {"metadata": {"name": team}})
    inside = [create_app("a", team) for team in teams]
    with run("teams"):
        wait_for(lambda: [status().get("team") for status in inside] == teams, "both namespaces")
    assert outside() == {}


def test_long_work_gives_way_and_is_resumed(run, create_app):
    status = create_app("a", steps=8)
    with run("long_work") as replicas:
        wait_for(lambda: status().get("stepsDone"), "the first step")
        replicas.stop(*replicas.running)
        assert status()["stepsDone"] < 8
        replicas.start()
        wait_for(lambda: status()["stepsDone"] == 8, "the last step")
        (successor,) = replicas.running.values()
        assert "Monitoring generation 1" in successor.output()
    replicas.check_history()


def test_a_timer_and_replacing_its_ring(sandbox, api, namespace, run, create_app, tmp_path):
    create_app("slow", intervalSeconds=3600)
    create_app("fast", intervalSeconds=0.5)
    (commands,) = re.findall(r"^```sh\n(kubectl replace.*?)^```", TEXT, re.M | re.S)
    (tmp_path / "ring.yaml").write_text(FILES["ring.yaml"])
    path = f"{sandbox.directory / 'bin'}{os.pathsep}{os.environ['PATH']}"
    environment = {"PATH": path, "HOME": str(tmp_path), "KUBECONFIG": str(sandbox.kubeconfig)}

    def runs(name):
        return sum(work.key == f"{namespace}/{name}" for work in replicas.history())

    with run("timer") as replicas:
        wait_for(lambda: runs("fast") >= 3, "the timer")
        assert runs("slow") == 1, "its own status write started another run"

        (tmp_path / "timer.py").write_text(FILES["timer.py"].replace("create_ring=True", "create_ring=False"))
        with subprocess.Popen(["bash", "-ec", commands], env=environment) as kubectl:
            replicas.wait_for_exit(*replicas.running)
            replicas.start()
            assert kubectl.wait() == 0
        wait_for(lambda: runs("slow") == 2, "the new ring's member to reconcile")
    assert api.read(f"{RINGS}/timer")["spec"]["slices"] == 64
    replicas.check_history()
