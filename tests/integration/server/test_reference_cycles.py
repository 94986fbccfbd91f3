"""The server rarely runs a full garbage collection, so serving must create no reference cycles."""

import contextlib
import json
import os
import signal
from pathlib import Path

from tests.support import API, Api, wait_for
from tests.support.scrape import Scrape

ROUNDS = 30
RINGS, MEMBERS, HEARTBEATS = (
    f"{API}/namespaces/default/{each}" for each in ("rings", "members", "heartbeats")
)
APPLY = {"Content-Type": "application/apply-patch+yaml"}


def member_life_cycle(api, name):
    member = api.create(MEMBERS, {"metadata": {"name": name}, "spec": {"ring": "web", "identity": name}})
    spec = {"member": {"name": name, "uid": member["metadata"]["uid"]}}
    api.create(HEARTBEATS, {"spec": spec | {"ready": [{"slice": "web-00000", "epoch": 1}]}})
    api.create(HEARTBEATS, {"spec": spec | {"stopped": True}})
    assert api.post(HEARTBEATS, json={"spec": spec}).status_code == 410


def reads_and_writes(api, name):
    api.read(f"{API}/virtualnodeslices")
    api.read(f"{API}/virtualnodeslices", limit=5)
    api.merge(f"{RINGS}/web", {"metadata": {"labels": {"last": name}}})
    body = f"apiVersion: loadbalance.k8s.io/v1\nkind: Ring\nmetadata: {{name: web, labels: {{a: {name}}}}}"
    assert api.patch(f"{RINGS}/web?fieldManager=test", data=body, headers=APPLY).ok


def failed_requests(api, name):
    replies = [
        api.get(f"{RINGS}/{name}"),
        api.get(RINGS, params={"labelSelector": "=="}),
        api.get(RINGS, params={"resourceVersion": 10**12, "timeout": "1ms"}),
        api.get(RINGS, headers={"Authorization": f"Bearer {name}"}),
        api.post(RINGS, json={"metadata": {"name": "web"}}),
        api.post(RINGS, json={"metadata": {"name": name}, "spec": {"slices": -1}}),
        api.post(RINGS, data="{", headers={"Content-Type": "application/json"}),
        api.patch(f"{RINGS}/web?fieldManager=test", data="a: [", headers=APPLY),
    ]
    assert [reply.status_code for reply in replies] == [404, 400, 504, 401, 409, 422, 400, 400]


def watches_that_the_client_ends(api, name):
    with api.watch(f"{API}/virtualnodeslices") as events:
        next(events)


def watches_that_the_server_ends(api, name):
    with api.watch(RINGS, resourceVersion=1) as events:
        assert [event["type"] for event in events] == ["ERROR"]
    if name.endswith("-0"):
        with contextlib.ExitStack() as stack:
            streams = [stack.enter_context(api.watch(RINGS, timeoutSeconds=1)) for _ in range(ROUNDS)]
            assert all(map(list, streams))


def short_connections(api, name):
    assert api.get(RINGS, headers={"Connection": "close"}).ok
    assert api.get(RINGS).ok
    api.close()


def test_serving_leaves_no_cycles(new_sandbox):
    sandbox = new_sandbox()
    launches = sandbox.directory / "launches.json"
    script = json.dumps(str(Path(__file__).with_name("cycle_counting_replica.py")))
    launches.write_text(launches.read_text().replace('"-m","vnodeslice_server"', script))
    replica = sandbox.restart("server-0")

    def counts():
        lines = sandbox.log("server-0").read_text().splitlines(keepends=True)
        return [json.loads(line[7:]) for line in lines if line.startswith("cycles ") and line.endswith("\n")]

    def watchers():
        return Scrape.of(sandbox, "server-0").sum("vnodeslice_cache_watchers")

    def count_cycles():
        wait_for(lambda: watchers() == 0, "all watches to end")
        known = len(counts())
        os.kill(replica.pid, signal.SIGUSR1)
        return wait_for(lambda: counts()[known:], "the count of cycles")[0]

    found = {}
    with Api(sandbox, "server-0") as api:
        api.create(RINGS, {"metadata": {"name": "web"}, "spec": {"slices": 8, "settleSeconds": 0}})
        wait_for(lambda: len(api.read(f"{API}/virtualnodeslices")["items"]) == 8, "the slices")
        count_cycles()
        for work in (
            member_life_cycle,
            reads_and_writes,
            failed_requests,
            watches_that_the_client_ends,
            watches_that_the_server_ends,
            short_connections,
        ):
            for number in range(ROUNDS):
                work(api, f"name-{number}")
            # An object that every request leaks appears at least ROUNDS times.
            found[work.__name__] = {kind: count for kind, count in count_cycles().items() if count >= ROUNDS}
    assert found == {name: {} for name in found}
