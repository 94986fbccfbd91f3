"""Handlers that go wrong in odd ways, and the preconditions of what they write."""

import asyncio
from collections import Counter

import pytest

from tests.support import wait_for_async
from vnodeslice import ApiError, Resource
from vnodeslice._held import MAX_SUCCESSORS
from vnodeslice.testing import FakeRequest


class Falsy(Exception):
    def __len__(self):
        return 0


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError("no words")

    __repr__ = __str__


def config_map(name, **fields):
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, **fields}


async def test_no_odd_exception_leaves_its_key_held(world, caplog):
    calls = Counter()
    errors = {"stop": StopIteration(), "falsy": Falsy(), "mute": Unprintable(), "base": BaseException()}

    def reconcile(request):
        calls[request.name] += 1
        if calls[request.name] > 1:
            return None
        if request.name == "answer":
            return [Unprintable()]
        raise errors[request.name]

    world.ring()
    world.create("answer", *errors)
    await world.start(reconcile)
    await wait_for_async(lambda: calls == dict.fromkeys(["answer", *errors], 2), "a retry of each")
    assert "StopIteration" in caplog.text


async def test_applying_to_its_own_object_does_not_bring_it_back_from_the_dead(world):
    outcome = asyncio.get_running_loop().create_future()

    async def reconcile(request):
        if request.object is not None and not outcome.done():
            world.api.delete(f"{world.config_maps}/a")
            await wait_for_async(lambda: request.cached("v1/configmaps", "a") is None, "the cache to know")
            applying = request.apply(config_map("a", data={"by": "me"}))
            outcome.set_result((await asyncio.gather(applying, return_exceptions=True))[0])

    world.ring()
    world.create("a")
    await world.start(reconcile)
    error = await asyncio.wait_for(outcome, 30)
    assert isinstance(error, ApiError)
    assert error.reason == "Conflict"
    assert not world.api.read(world.config_maps)["items"]


async def test_a_bare_name_is_held_where_its_cluster_scoped_object_lies(world):
    world.ring(slices=64)
    members = [world.member() for _ in range(2)]
    informers = [member.informer("v1/namespaces") for member in members]
    for member in members:
        await world.join(member)
    await world.settled(*members)
    names = [f"name-{index}" for index in range(40)]
    await wait_for_async(lambda: all(any(m.owns(f"/{n}") for m in members) for n in names), "all to open")
    assert [members[0].owns(name) for name in names] == [members[0].owns(f"/{name}") for name in names]
    await wait_for_async(lambda: any(member.owns("default") for member in members), "its slice to open")
    assert [bool(informer.get("default")) for informer in informers] == [m.owns("default") for m in members]


async def test_a_singleton_need_not_take_its_hold(world):
    ran = []
    world.ring(slices=1)
    controller = world.controller(print)
    controller.singleton("once", lambda: ran.append(True))
    await world.join(controller.member)
    await wait_for_async(lambda: ran, "the singleton")


def test_long_lived_work_remembers_only_so_many_of_its_writes():
    request = FakeRequest(config_map("a"))
    first = request.create(config_map("b"), owned=False)
    for count in range(2 * MAX_SUCCESSORS):
        answer = request.patch({"data": {"n": str(count)}}, of=first)
    request.delete(first)
    assert (
        request.writes[-1].body["preconditions"]["resourceVersion"] == answer["metadata"]["resourceVersion"]
    )
    assert len(request._successors) == MAX_SUCCESSORS


def test_cache_reads_take_a_resource_as_well_as_its_name():
    secrets, child = Resource("v1/secrets", metadata_only=True), {"metadata": {"name": "b"}}
    request = FakeRequest(config_map("a"), children={"v1/secrets": [child]})
    assert (request.children(secrets), request.cached(secrets, "b")) == ([child], child)


async def test_a_fake_write_on_an_event_loop_is_made_only_when_awaited():
    request = FakeRequest(config_map("a"))
    writes = [request.patch({"data": {name: "x"}}) for name in "bc"]
    assert not request.writes
    await asyncio.gather(*writes)
    await request.to_thread(request.patch, {"data": {"d": "x"}})
    assert list(request.object["data"]) == ["b", "c", "d"]


async def test_a_thread_that_raises_stop_iteration_ends():
    with pytest.raises(RuntimeError, match="StopIteration"):
        await asyncio.wait_for(FakeRequest(key="a/b").to_thread(next, iter([])), 30)
