"""Flow control in a real replica, driven by a real cluster's objects."""

import contextlib
import http.client
import json
import ssl
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import API, Api, wait_for
from tests.support.flow_control_objects import API_VERSION, level, schema
from tests.support.scrape import Scrape

SCHEMAS, LEVELS = f"/apis/{API_VERSION}/flowschemas", f"/apis/{API_VERSION}/prioritylevelconfigurations"
SCHEMA_UID, LEVEL_UID = "X-Kubernetes-PF-FlowSchema-UID", "X-Kubernetes-PF-PriorityLevel-UID"


class OneSeatAccount:
    """A member's service account. Its priority level executes one request at a time and queues one more."""

    def __init__(self, sandbox, namespace):
        self.sandbox, self.name, self.path = sandbox, namespace, f"{API}/namespaces/{namespace}"
        self.kubeconfig = sandbox.service_account_kubeconfig(namespace, "limited")
        sandbox.grant_member(namespace, "limited")

    def request(self, method, path, **options):
        with Api(self.sandbox, "server-0", kubeconfig=self.kubeconfig) as api:
            return api.request(method, self.path + path, **options)

    def metric(self, name, **labels):
        scrape = Scrape.of(self.sandbox, "server-0")
        return scrape.sum(f"apiserver_flowcontrol_{name}", priority_level=self.name, **labels)

    def wait_until(self, name, value, **labels):
        wait_for(lambda: self.metric(name, **labels) == value, f"{name} to be {value}")

    @contextlib.contextmanager
    def stalled_create(self):
        """Send a create whose body never arrives, and disconnect at the end of the block."""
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
    def seat_taken(self):
        with self.stalled_create():
            self.wait_until("current_executing_requests", 1)
            yield


@pytest.fixture
def account(sandbox, api, namespace):
    account = OneSeatAccount(sandbox, namespace)
    subject = {"kind": "ServiceAccount", "serviceAccount": {"namespace": namespace, "name": "limited"}}
    created = api.create(LEVELS, level(namespace, 0, queues=1, hand=1, length=1, borrowingLimitPercent=0))
    account.level_uid = created["metadata"]["uid"]
    account.schema_uid = api.create(SCHEMAS, schema(namespace, namespace, subject=subject))["metadata"]["uid"]
    wait_for(lambda: account.request("GET", "/rings").headers[SCHEMA_UID] == account.schema_uid, "the schema")
    yield account
    api.delete(f"{SCHEMAS}/{namespace}")
    api.delete(f"{LEVELS}/{namespace}")
    with Api(sandbox, "server-0") as replica:
        wait_for(
            lambda: f'priority_level="{namespace}"' not in replica.get("/metrics").text,
            "the level's series to be removed",
        )


def test_a_request_waits_for_its_seat_and_is_rejected_if_the_queue_is_full(account):
    with ThreadPoolExecutor() as pool:
        with account.seat_taken():
            waiting = pool.submit(account.request, "GET", "/rings")
            account.wait_until("current_inqueue_requests", 1)
            # Authorization would refuse this request, but flow control runs first.
            rejected = account.request("DELETE", "/rings/any")
        assert waiting.result().status_code == 200
    assert (rejected.status_code, rejected.headers["Retry-After"]) == (429, "1")
    assert rejected.elapsed.total_seconds() > 0.9, "a client that retries at once must be slowed down"
    assert rejected.headers["Content-Type"].startswith("text/plain")
    for reply in (rejected, waiting.result()):
        assert (reply.headers[SCHEMA_UID], reply.headers[LEVEL_UID]) == (
            account.schema_uid,
            account.level_uid,
        )
    assert account.metric("rejected_requests_total", reason="queue-full") == 1
    account.wait_until("current_executing_seats", 0)


def test_a_wait_ends_after_a_quarter_of_the_timeout_or_when_the_client_leaves(account):
    with account.seat_taken():
        assert account.request("GET", "/rings?timeout=2s").status_code == 429
        assert account.metric("rejected_requests_total", reason="time-out") == 1
        with account.stalled_create():
            account.wait_until("current_inqueue_requests", 1)
        account.wait_until("rejected_requests_total", 1, reason="cancelled")
        assert account.metric("current_inqueue_seats") == 0


def test_watches_release_their_seats_after_their_initial_events(sandbox, api, account):
    api.create(f"{account.path}/rings", {"metadata": {"name": "r"}, "spec": {"slices": 1}})
    with Api(sandbox, "server-0", kubeconfig=account.kubeconfig) as member, contextlib.ExitStack() as watches:
        for _ in range(3):
            events = watches.enter_context(member.watch(f"{account.path}/rings"))
            assert next(events)["type"] == "ADDED"
        assert account.request("GET", "/rings").status_code == 200
        account.wait_until("current_executing_seats", 0)


def test_heartbeats_are_served_while_the_level_of_other_requests_is_full(sandbox, api, account):
    api.create(
        f"{account.path}/rings",
        {"metadata": {"name": "r"}, "spec": {"slices": 1, "leaseDurationSeconds": 60}},
    )
    member = {"metadata": {"name": "m"}, "spec": {"ring": "r", "identity": "m"}}
    uid = account.request("POST", "/members", json=member).json()["metadata"]["uid"]
    heartbeat = {"spec": {"member": {"name": "m", "uid": uid}}}
    shipped = api.read(f"{LEVELS}/vnodeslice-heartbeats")["metadata"]["uid"]
    with account.seat_taken(), Api(sandbox, kubeconfig=account.kubeconfig) as proxied:
        assert account.request("GET", "/rings?timeout=1s").status_code == 429
        reply = proxied.post(f"{account.path}/heartbeats", json=heartbeat)
        assert reply.status_code == 201
        assert reply.headers[LEVEL_UID].split(", ") == [shipped, shipped]  # Each of the two servers adds one.
        assert account.request("POST", "/heartbeats", json=heartbeat).status_code == 201


def test_lists_are_charged_by_size_and_writes_by_watchers(sandbox, api, namespace):
    path = f"{API}/namespaces/{namespace}/rings"
    for index in range(3):
        metadata = {"name": f"r{index}", "annotations": {"padding": "x" * 150_000}}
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
