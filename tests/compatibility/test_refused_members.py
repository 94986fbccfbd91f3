"""Members of a release and current ones wait out a budget's refusal, and say why."""

import os
import subprocess
import sys

import pytest

from tests.support import API, wait_for

PROGRAM = """
import logging, sys, vnodeslice
logging.basicConfig(level=logging.INFO)
namespace, ring = sys.argv[1:]
async def reconcile(request): pass
vnodeslice.Controller(
    ring=ring, resource="v1/configmaps", reconcile=reconcile, namespace=namespace, watch_namespace=namespace,
    create_ring=True,
).run()
"""


@pytest.fixture(scope="module")
def sandbox(new_module_sandbox):
    flags = ["--max-namespace-rings=1", "--max-namespace-members=2", "--max-namespace-watches=0"]
    return new_module_sandbox(server_args=flags)


@pytest.fixture
def start(sandbox, namespace, tmp_path):
    processes = []

    def start(tree, ring):
        log = tmp_path / f"{len(processes)}.log"
        environment = os.environ | {"PYTHONPATH": tree.pythonpath, "KUBECONFIG": str(sandbox.kubeconfig)}
        with log.open("w") as file:
            command = [sys.executable, "-P", "-c", PROGRAM, namespace, ring]
            processes.append(subprocess.Popen(command, env=environment, stderr=file))
        processes[-1].log = log.read_text
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.wait()
        print(process.log())


def test_members_wait_for_a_place_and_then_need_no_budget_for_watches(
    api, namespace, start, released, current
):
    path = f"{API}/namespaces/{namespace}"
    spec = {"slices": 2, "settleSeconds": 0, "leaseDurationSeconds": 600}
    api.create(f"{path}/rings", {"metadata": {"name": "web"}, "spec": spec})
    body = {"metadata": {"generateName": "m-"}, "spec": {"ring": "web", "identity": "m", "weight": 0}}
    others = [api.create(f"{path}/members", body)["metadata"]["name"] for _ in range(2)]
    members = [start(tree, "web") for tree in (released, current)]
    wait_for(lambda: all("--max-namespace-members" in each.log() for each in members), "the cause", 90)
    released.assert_imported_by(members[0].pid)
    for name in others:
        assert api.delete(f"{path}/members/{name}").ok
    wait_for(lambda: all("on 1 of 2 slices" in each.log() for each in members), "both to work", 60)
    assert not any("--max-namespace-watches" in each.log() for each in members)


def test_a_refused_ring_ends_only_a_released_member(api, namespace, start, released, current):
    rings = f"{API}/namespaces/{namespace}/rings"
    api.create(rings, {"metadata": {"name": "other"}, "spec": {"slices": 1}})
    old, new = (start(tree, "web") for tree in (released, current))
    wait_for(lambda: all("--max-namespace-rings" in each.log() for each in (old, new)), "the cause", 90)
    assert old.wait(60) != 0
    assert api.delete(f"{rings}/other").ok
    wait_for(lambda: "Joined the ring" in new.log(), "the current member to create its Ring", 60)
