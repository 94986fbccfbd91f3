"""Flow control in a real replica, driven by a real cluster's objects."""

import contextlib
import http.client
import json
import ssl
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.flowcontrol.objects import API_VERSION, level, schema
from tests.support import API, Api, wait_for
from tests.support.scrape import Scrape

SCHEMAS, LEVELS = f"/apis/{API_VERSION}/flowschemas", f"/apis/{API_VERSION}/prioritylevelconfigurations"
SCHEMA_UID, LEVEL_UID = "X-Kubernetes-PF-FlowSchema-UID", "X-Kubernetes-PF-PriorityLevel-UID"


class Narrow:
    """A member's account, whose requests go to a level that runs one at a time and lets one wait."""

    def __init__(self, sandbox, namespace):
        self.sandbox, self.name, self.path = sandbox, namespace, f"{API}/namespaces/{namespace}"
        self.kubeconfig = sandbox.service_account_kubeconfig(namespace, "narrow")
        sandbox.grant_member(namespace, "narrow")

    def request(self, method, path, **options):
        with Api(self.sandbox, "server-0", kubeconfig=self.kubeconfig) as api:
            return api.request(method, self.path + path, **options)

    def metric(self, name, **labels):
        scrape = Scrape.of(self.sandbox, "server-0")
        return scrape.sum(f"apiserver_flowcontrol_{name}", priority_level=self.name, **labels)

    def wait_until(self, name, value, **labels):
        wait_for(lambda: self.metric(name, **labels) == value, f"{name} to be {value}")

    @contextlib.contextmanager
    def unfinished(self):
        """A create whose body never comes. The block's end hangs up."""
        with Api(self.sandbox, "server-0", kubeconfig=self.kubeconfig) as api:
            tls, token = ssl.create_default_context(cafile=api.verify), api.headers["Authorization"]
        connection = http.client.HTTPSConnection(
            "127.0.0.1", self.sandbox.process("server-0").port, context=tls
        )
        with contextlib.closing(connection):
            connection.request(
                "POST", f"{self.path}/members", headers={"Authorization": token, "Content-Length": 9}
            )
            yield

    @contextlib.contextmanager
    def full(self):
        with self.unfinished():
            self.wait_until("current_executing_requests", 1)
            yield


@pytest.fixture
def narrow(sandbox, api, namespace):
    narrow = Narrow(sandbox, namespace)
    subject = {"kind": "ServiceAccount", "serviceAccount": {"namespace": namespace, "name": "narrow"}}
    made = api.create(LEVELS, level(namespace, 0, queues=1, hand=1, length=1, borrowingLimitPercent=0))
    narrow.level_uid = made["metadata"]["uid"]
    narrow.schema_uid = api.create(SCHEMAS, schema(namespace, namespace, subject=subject))["metadata"]["uid"]
    wait_for(lambda: narrow.request("GET", "/rings").headers[SCHEMA_UID] == narrow.schema_uid, "the schema")
    yield narrow
    api.delete(f"{SCHEMAS}/{namespace}")
    api.delete(f"{LEVELS}/{namespace}")
    with Api(sandbox, "server-0") as replica:
        wait_for(
            lambda: f'priority_level="{namespace}"' not in replica.get("/metrics").text, "its series to go"
        )


def test_a_request_waits_for_its_seat_and_one_too_many_is_refused(narrow):
    with ThreadPoolExecutor() as pool:
        with narrow.full():
            waiting = pool.submit(narrow.request, "GET", "/rings")
            narrow.wait_until("current_inqueue_requests", 1)
            # One that authorization would refuse: flow control comes first.
            refused = narrow.request("DELETE", "/rings/any")
        assert waiting.result().status_code == 200
    assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
    assert refused.elapsed.total_seconds() > 0.9, "a client that asks again at once must be slowed down"
    assert refused.headers["Content-Type"].startswith("text/plain")
    for reply in (refused, waiting.result()):
        assert (reply.headers[SCHEMA_UID], reply.headers[LEVEL_UID]) == (narrow.schema_uid, narrow.level_uid)
    assert narrow.metric("rejected_requests_total", reason="queue-full") == 1
    narrow.wait_until("current_executing_seats", 0)


def test_a_wait_ends_after_a_quarter_of_the_timeout_or_when_the_client_leaves(narrow):
    with narrow.full():
        assert narrow.request("GET", "/rings?timeout=2s").status_code == 429
        assert narrow.metric("rejected_requests_total", reason="time-out") == 1
        with narrow.unfinished():
            narrow.wait_until("current_inqueue_requests", 1)
        narrow.wait_until("rejected_requests_total", 1, reason="cancelled")
        assert narrow.metric("current_inqueue_seats") == 0


def test_watches_give_up_their_seats_after_their_initial_events(sandbox, api, narrow):
    api.create(f"{narrow.path}/rings", {"metadata": {"name": "r"}, "spec": {"slices": 1}})
    with Api(sandbox, "server-0", kubeconfig=narrow.kubeconfig) as member, contextlib.ExitStack() as watches:
        for _ in range(3):
            events = watches.enter_context(member.watch(f"{narrow.path}/rings"))
            assert next(events)["type"] == "ADDED"
        assert narrow.request("GET", "/rings").status_code == 200
        narrow.wait_until("current_executing_seats", 0)


def test_the_shipped_level_serves_heartbeats_while_the_member_s_own_is_full(sandbox, api, narrow):
    api.create(
        f"{narrow.path}/rings", {"metadata": {"name": "r"}, "spec": {"slices": 1, "leaseDurationSeconds": 60}}
    )
    member = {"metadata": {"name": "m"}, "spec": {"ring": "r", "identity": "m"}}
    uid = narrow.request("POST", "/members", json=member).json()["metadata"]["uid"]
    heartbeat = {"spec": {"member": {"name": "m", "uid": uid}}}
    shipped = api.read(f"{LEVELS}/vnodeslice-heartbeats")["metadata"]["uid"]
    with narrow.full(), Api(sandbox, kubeconfig=narrow.kubeconfig) as proxied:
        assert narrow.request("GET", "/rings?timeout=1s").status_code == 429
        reply = proxied.post(f"{narrow.path}/heartbeats", json=heartbeat)
        assert reply.status_code == 201
        assert reply.headers[LEVEL_UID].split(", ") == [shipped, shipped]  # kube-apiserver's, and ours
        assert narrow.request("POST", "/heartbeats", json=heartbeat).status_code == 201


def test_lists_are_charged_by_size_and_writes_by_watchers(sandbox, api, namespace):
    path = f"{API}/namespaces/{namespace}/rings"
    for index in range(3):
        metadata = {"name": f"r{index}", "annotations": {"ballast": "x" * 150_000}}
        api.create(path, {"metadata": metadata, "spec": {"slices": 1}})

    def is_wide(send):
        def wide():
            scrape, name = Scrape.of(sandbox, "server-0"), "apiserver_flowcontrol_work_estimated_seats"
            return scrape.sum(f"{name}_count") - scrape.sum(f"{name}_bucket", le="1.0")

        before = wide()
        assert send().ok
        return wide() > before

    with Api(sandbox, "server-0") as replica, contextlib.ExitStack() as watches:
        version = replica.read(path)["metadata"]["resourceVersion"]
        assert is_wide(lambda: replica.get(path))
        assert not is_wide(lambda: replica.get(f"{path}/r0"))
        assert not is_wide(lambda: replica.get(f"{API}/namespaces/{namespace}-empty/rings"))
        ring = json.dumps({"metadata": {"generateName": "r"}, "spec": {"slices": 1}})
        assert not is_wide(lambda: replica.post(path, data=ring))
        for _ in range(11):
            watches.enter_context(replica.watch(path, resourceVersion=version))
        assert is_wide(lambda: replica.post(path, data=ring))
    api.delete(path)
