"""The server rarely collects old objects, so serving must leave no cycles, and what it misses is bounded."""

import asyncio
import contextlib
import gc
import json
import os
import signal
import weakref
from pathlib import Path

from tests.support import API, Api, wait_for
from tests.support.scrape import Scrape
from tests.support.waiting import wait_for_async
from vnodeslice_server.transport.python_gc import Growth, collect

ROUNDS = 30
RINGS, MEMBERS, HEARTBEATS = (
    f"{API}/namespaces/default/{each}" for each in ("rings", "members", "heartbeats")
)
APPLY = {"Content-Type": "application/apply-patch+yaml"}


def collections(*readings):
    growth = Growth()
    return [peak for load, peak in readings if growth.wants_collection(load, peak)]


def test_memory_that_grows_with_the_load_is_left_alone():
    assert collections(*((load, 100 + load) for load in range(10_000))) == []


def test_memory_that_grows_by_itself_is_collected_and_gets_little_more_room_each_time():
    assert collections(*((10, peak) for peak in range(100, 170))) == [151, 159, 167]


def test_a_peak_that_stays_is_collected_once_whatever_the_load_does_below_its_own_peak():
    assert collections((50, 100), (50, 200), (0, 200), (50, 200), (10, 200)) == [200]


class Cycle:
    def __init__(self):
        self.itself = self


async def test_young_cycles_go_at_once_and_old_ones_when_memory_has_grown():
    peak, old = 100, Cycle()
    collecting = asyncio.create_task(collect(lambda: 10**6, lambda: peak))
    await asyncio.sleep(0)
    young = weakref.ref(Cycle())
    await wait_for_async(lambda: young() is None, "a young cycle to go")
    old, young = weakref.ref(old), weakref.ref(Cycle())
    await wait_for_async(lambda: young() is None, "another to go")
    assert old() is not None
    peak = 200
    await wait_for_async(lambda: old() is None, "the old cycle to go")
    collecting.cancel()
    await asyncio.wait([collecting])
    assert gc.isenabled()


async def test_a_small_replica_collects_old_cycles_routinely(monkeypatch):
    monkeypatch.setattr("vnodeslice_server.transport.python_gc._YOUNG_SECONDS", 0.001)
    old = Cycle()
    collecting = asyncio.create_task(collect(lambda: 1, lambda: 100))
    gc.collect()
    old = weakref.ref(old)
    await wait_for_async(lambda: old() is None, "the old cycle to go")
    collecting.cancel()
    await asyncio.wait([collecting])


def life_of_a_member(api, name):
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


def refusals(api, name):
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


def test_serving_leaves_no_cycles(new_sandbox):
    sandbox = new_sandbox()
    launches = sandbox.directory / "launches.json"
    census = json.dumps(str(Path(__file__).with_name("census.py")))
    launches.write_text(launches.read_text().replace('"-m","vnodeslice_server"', census))
    replica = sandbox.restart("server-0")

    def counts():
        lines = sandbox.log("server-0").read_text().splitlines(keepends=True)
        return [json.loads(line[7:]) for line in lines if line.startswith("census ") and line.endswith("\n")]

    def watchers():
        return Scrape.of(sandbox, "server-0").sum("vnodeslice_cache_watchers")

    def garbage():
        wait_for(lambda: watchers() == 0, "all watches to end")
        known = len(counts())
        os.kill(replica.pid, signal.SIGUSR1)
        return wait_for(lambda: counts()[known:], "a census")[0]

    found = {}
    with Api(sandbox, "server-0") as api:
        api.create(RINGS, {"metadata": {"name": "web"}, "spec": {"slices": 8, "settleSeconds": 0}})
        wait_for(lambda: len(api.read(f"{API}/virtualnodeslices")["items"]) == 8, "the slices")
        garbage()
        for work in (
            life_of_a_member,
            reads_and_writes,
            refusals,
            watches_that_the_client_ends,
            watches_that_the_server_ends,
        ):
            for number in range(ROUNDS):
                work(api, f"name-{number}")
            # Whatever each request leaves is there ROUNDS times.
            found[work.__name__] = {kind: count for kind, count in garbage().items() if count >= ROUNDS}
    assert found == {name: {} for name in found}
