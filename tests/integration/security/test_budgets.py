"""Budgets on two real replicas, as a user meets them."""

import contextlib
import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import API, Api, wait_for
from tests.support.commands import run
from tests.support.scrape import Scrape

REPLICAS = ("server-0", "server-1")
LIMITS = {"slices": 500, "members": 3, "watches": 2, "object-bytes": 300_000}


@pytest.fixture(scope="module")
def sandbox(new_module_sandbox):
    flags = [f"--max-namespace-{name}={limit}" for name, limit in LIMITS.items()]
    return new_module_sandbox(replicas=2, server_args=flags)


@pytest.fixture
def path(namespace):
    return f"{API}/namespaces/{namespace}"


@pytest.fixture
def replica(sandbox):
    with Api(sandbox, REPLICAS[0]) as api:
        yield api


def ring(name, slices=1, **metadata):
    return {"metadata": {"name": name, **metadata}, "spec": {"slices": slices, "leaseDurationSeconds": 600}}


def member(name):
    return {"metadata": {"name": name}, "spec": {"ring": "web", "identity": name}}


def heartbeat(api, path, registered, **spec):
    reference = {key: registered["metadata"][key] for key in ("name", "uid")}
    return api.create(f"{path}/heartbeats", {"spec": {"member": reference, **spec}})


def used(sandbox, budget, namespace):
    scrape = Scrape.of(sandbox, REPLICAS[0])
    return scrape.sum("vnodeslice_budget_used", budget=budget, budget_namespace=namespace)


def test_kubectl_shows_the_budget_its_usage_and_its_flag(sandbox, api, namespace, path):
    api.create(f"{path}/rings", ring("first", 10))
    manifest = "apiVersion: loadbalance.k8s.io/v1\nkind: Ring\nmetadata: {name: big}\nspec: {slices: 491}"
    for verb in (["create"], ["create", "--dry-run=server"], ["apply", "--server-side"]):
        result = sandbox.kubectl(*verb, "-n", namespace, "-f", "-", input=manifest, check=False)
        assert "(Forbidden)" in result.stderr
        assert (
            'rings.loadbalance.k8s.io "big" is forbidden: exceeded quota: namespace-slices, requested: '
            "slices=491, used: slices=10, limited: slices=500. The vnodeslice server's flag "
            "--max-namespace-slices sets this budget"
        ) in result.stderr
    wait_for(lambda: used(sandbox, "slices", namespace) == 10, "the usage in the metrics")


def test_concurrent_creates_on_two_replicas_do_not_overshoot(sandbox, api):
    def create(name, path):
        with Api(sandbox, name) as replica:
            replica.create(f"{path}/rings?dryRun=All", ring(name))  # This opens the connection.
            together.wait()
            return replica.post(f"{path}/rings", json=ring(name, 257)).status_code

    together = threading.Barrier(len(REPLICAS), timeout=60)
    with ThreadPoolExecutor() as pool:
        for _ in range(10):
            namespace = api.create("/api/v1/namespaces", {"metadata": {"generateName": "t-"}})["metadata"][
                "name"
            ]
            path = f"{API}/namespaces/{namespace}"
            assert sorted(pool.map(create, REPLICAS, [path, path])) == [201, 403]
            assert api.delete(f"{path}/rings").ok


def test_a_member_past_the_budget_is_told_to_wait_and_a_replacement_is_not(sandbox, api, namespace, path):
    api.create(f"{path}/rings", ring("web"))
    first, *_ = (api.create(f"{path}/members", member(name)) for name in "abc")
    refused = api.post(f"{path}/members", json=member("d"))
    assert (refused.status_code, refused.headers["Retry-After"]) == (429, "5")
    assert "used: members=3, limited: members=3" in refused.json()["message"]
    assert api.post(f"{path}/members", json=member("a")).status_code == 409, (
        "a repeated create is no newcomer"
    )
    report = run("doctor", "--kubeconfig", sandbox.kubeconfig, "--timeout=60").stdout
    assert re.search(f"warning +budgets +the namespace {namespace} uses 3 of 3 members", report), report
    heartbeat(api, path, first, stopped=True)
    api.create(f"{path}/members", member("d"))


def test_other_watches_do_not_starve_a_member_and_it_leaves_none_behind(sandbox, replica, namespace, path):
    def refusal(**params):
        with replica.get(f"{path}/virtualnodeslices", params={"watch": "1", **params}, stream=True) as reply:
            return reply.status_code == 429 and reply.json()["message"]

    replica.create(f"{path}/rings", ring("web"))
    registered = replica.create(f"{path}/members", member("a"))
    values = ",".join(f"v{number}" for number in range(1_000))
    assert "requested: watches=4" in refusal(labelSelector=f"a in ({values})")
    with contextlib.ExitStack() as stack:
        for _ in range(2):
            stack.enter_context(replica.watch(f"{path}/rings"))
        assert "--max-namespace-watches" in refusal()
        assert refusal(fieldSelector="member=nobody")
        stack.enter_context(replica.watch(f"{path}/virtualnodeslices", fieldSelector="member=a"))
        own = stack.enter_context(replica.watch(f"{path}/members", fieldSelector="metadata.name=a"))
        assert refusal(fieldSelector="member=a")
        heartbeat(replica, path, registered, stopped=True)
        assert [event["type"] for event in own][-1] == "DELETED"
        wait_for(lambda: used(sandbox, "watches", namespace) == 2, "the Member's watches to end")
    wait_for(lambda: used(sandbox, "watches", namespace) == 0, "all watches to end")


def test_top_shows_a_ring_although_no_watch_is_left(sandbox, api, namespace, path):
    api.create(f"{path}/rings", ring("web"))
    with contextlib.ExitStack() as stack:
        for name in REPLICAS * LIMITS["watches"]:
            stack.enter_context(stack.enter_context(Api(sandbox, name)).watch(f"{path}/rings"))
        result = run("top", "web", "--once", "-n", namespace, "--kubeconfig", sandbox.kubeconfig)
    assert (result.returncode, result.stderr) == (0, "")
    assert f"{namespace}/web" in result.stdout


def test_large_objects_are_refused_past_the_budget(api, path):
    large = {"annotations": {"a": "x" * 100_000}}
    api.create(f"{path}/rings", ring("web", **large))
    slice_path = f"{path}/virtualnodeslices/web-00000"
    wait_for(lambda: api.get(slice_path).ok, "the slice")
    headers = {"Content-Type": "application/merge-patch+json"}
    refused = api.patch(slice_path, json={"metadata": large}, headers=headers)
    assert (refused.status_code, refused.json()["reason"]) == (403, "Forbidden")
    assert "--max-namespace-object-bytes" in refused.json()["message"]
    api.merge(f"{path}/rings/web", {"metadata": {"annotations": None}})
    api.merge(slice_path, {"metadata": large})


def test_a_large_write_takes_many_seats_and_arrives_whole(sandbox, namespace, path):
    def wide_requests():
        scrape, name = Scrape.of(sandbox, REPLICAS[0]), "apiserver_flowcontrol_work_estimated_seats"
        return scrape.sum(f"{name}_count") - scrape.sum(f"{name}_bucket", le="1.0")

    binding = ["--clusterrole=vnodeslice-edit", f"--serviceaccount={namespace}:editor"]
    sandbox.kubectl("create", "rolebinding", "editor", "-n", namespace, *binding)
    sandbox.grant_member(namespace, "editor")
    kubeconfig, annotations = sandbox.service_account_kubeconfig(namespace, "editor"), {"a": "x" * 140_000}
    with Api(sandbox, REPLICAS[0], kubeconfig=kubeconfig) as editor, editor.watch(f"{path}/rings") as events:
        before = wide_requests()
        editor.create(f"{path}/rings?dryRun=All", ring("small"))
        assert wide_requests() == before
        editor.create(f"{path}/rings", ring("large", annotations=annotations))
        assert wide_requests() == before + 1
        metadata = (event["object"]["metadata"] for event in events)
        assert next(each for each in metadata if each["name"] == "large")["annotations"] == annotations
        assert editor.post(f"{path}/rings", data=b" " * (4 << 20)).status_code == 413


def test_what_is_stored_works_after_a_restart_with_budgets_of_nothing(sandbox, replica, path):
    """This test comes last, because it leaves the sandbox with those budgets."""

    def owner():
        found = replica.get(f"{path}/virtualnodeslices/web-00000").json()
        return found["status"]["owner"]["name"] if "owner" in found["status"] else None

    replica.create(f"{path}/rings", ring("web", annotations={"a": "x" * 100_000}))
    first = replica.create(f"{path}/members", member("a"))
    wait_for(lambda: owner() == "a", "the first owner")
    file = sandbox.directory / "launches.json"
    launches = json.loads(file.read_text())
    (launch,) = (each for each in launches if each["name"] == REPLICAS[0])
    launch["command"] += [f"--max-{name}=0" for name in ("rings", *LIMITS)]
    file.write_text(json.dumps(launches))
    sandbox.stop(REPLICAS[1])
    sandbox.restart(REPLICAS[0])

    assert "--max-rings " in replica.post(f"{path}/rings", json=ring("new")).json()["message"]
    heartbeat(replica, path, first)
    replica.merge(f"{path}/rings/web", {"spec": {"maxSlicesPerMember": 5}})
    second = replica.create(f"{path}/members", member("b"))
    with replica.watch(f"{path}/virtualnodeslices", fieldSelector="member=b") as events:
        heartbeat(replica, path, first, stopped=True)
        assert any(event["object"]["status"]["owner"]["name"] == "b" for event in events)
    heartbeat(replica, path, second, stopped=True)
    assert replica.delete(f"{path}/rings/web").ok
    wait_for(lambda: replica.get(f"{path}/rings/web").status_code == 404, "the Ring to be gone")
