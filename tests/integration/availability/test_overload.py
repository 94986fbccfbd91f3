"""What a replica does to get through an overload, and to share the load again afterwards."""

import os
import signal
from contextlib import contextmanager

import pytest
import requests

from tests.support import API, wait_for
from tests.support.api import Api
from tests.support.scrape import Scrape

BASE = f"{API}/namespaces/default"


@pytest.fixture(scope="module")
def two_replicas(new_module_sandbox):
    return new_module_sandbox(replicas=2)


@contextmanager
def frozen(sandbox, name):
    os.kill(sandbox.process(name).pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(sandbox.process(name).pid, signal.SIGCONT)


def member(name):
    return {"metadata": {"name": name}, "spec": {"ring": "web", "identity": name, "weight": 0}}


def test_newcomers_are_told_to_wait_while_members_renew_and_are_admitted_afterwards(two_replicas):
    sandbox = two_replicas
    with Api(sandbox, "server-0", cert=sandbox.pki.admin) as api:

        def metric(name, **labels):
            lines = Scrape(api.get("/metrics").text)
            return lines.sum(f"vnodeslice_{name}", **labels)

        spec = {"slices": 1, "leaseDurationSeconds": 600}
        api.create(f"{BASE}/rings", {"metadata": {"name": "web"}, "spec": spec})
        uids = [api.create(f"{BASE}/members", member(f"m{n}"))["metadata"]["uid"] for n in range(100)]
        wait_for(lambda: metric("cache_objects") > 101, "the cache")
        with frozen(sandbox, "kube-apiserver"):
            wait_for(lambda: metric("queueing_delay_seconds") > 0.5, "the replica to notice")
            refused = wait_for(
                lambda: (
                    metric("queueing_delay_seconds") > 0.25
                    and [api.post(f"{BASE}/members", json=member("new"))]
                ),
                "a refusal",
            )[0]
            assert (refused.status_code, refused.json()["reason"]) == (429, "TooManyRequests")
            assert "the server or kube-apiserver" in refused.json()["message"]
            assert int(refused.headers["Retry-After"]) >= 1
            heartbeat = api.create(f"{BASE}/heartbeats", {"spec": {"member": {"name": "m0", "uid": uids[0]}}})
            assert heartbeat["status"]["intervalMilliseconds"] == 1000
        assert metric("members_refused_total") == 1
        wait_for(lambda: api.post(f"{BASE}/members", json=member("new")).ok, "room", timeout=90, interval=0.5)


def test_a_request_whose_client_has_gone_holds_no_seat(two_replicas):
    sandbox = two_replicas
    kubeconfig = sandbox.service_account_kubeconfig("default", "reader")
    sandbox.grant_member("default", "reader")

    def ended(code):
        return Scrape.of(sandbox, "server-0").sum("vnodeslice_requests_total", resource="rings", code=code)

    with Api(sandbox, "server-0", kubeconfig=kubeconfig) as api:
        assert api.get(f"{BASE}/rings/none").status_code == 404
        with frozen(sandbox, "etcd-0"):
            with pytest.raises(requests.Timeout):
                api.get(f"{BASE}/rings/none", timeout=0.5)
            # Otherwise the request would wait for etcd, and end with a 503 or a 504.
            wait_for(lambda: ended("499") or ended("503") or ended("504"), "the request to end")
            assert ended("499") == 1
            seats = Scrape.of(sandbox, "server-0").sum
            assert seats("apiserver_flowcontrol_current_executing_seats", priority_level="workload-low") == 0


def test_requests_through_kube_apiserver_return_to_a_replica_that_has_restarted(two_replicas):
    sandbox = two_replicas
    with Api(sandbox) as api:

        def served_by(name):
            return Scrape.of(sandbox, name).sum("vnodeslice_requests_total", resource="virtualnodeslices")

        def send(count):
            return all(api.get(f"{BASE}/virtualnodeslices?resourceVersion=0").ok for _ in range(count))

        sandbox.stop("server-1")
        wait_for(lambda: send(5), "the other replica to answer")
        sandbox.restart("server-1")
        # One request at a time uses the same connection again and again, unless the replica ends it.
        wait_for(lambda: send(100) and served_by("server-1") > 50, "the load to spread", timeout=120)
