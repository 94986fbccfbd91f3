"""Held and Request, on the fake backend."""

import asyncio

import pytest

from vnodeslice import Resource
from vnodeslice._controller.held import MAX_OWN_VERSIONS
from vnodeslice.testing import FakeRequest


def config_map(name, **fields):
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, **fields}


def test_long_lived_work_remembers_a_bounded_number_of_its_writes():
    request = FakeRequest(config_map("a"))
    first = request.create(config_map("b"), owned=False)
    for count in range(2 * MAX_OWN_VERSIONS):
        answer = request.patch({"data": {"n": str(count)}}, of=first)
    request.delete(first)
    assert (
        request.writes[-1].body["preconditions"]["resourceVersion"] == answer["metadata"]["resourceVersion"]
    )
    assert len(request._own_versions) == MAX_OWN_VERSIONS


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


def test_a_charge_must_be_finite_and_not_negative():
    request = FakeRequest(key="ns/gone")
    request.charge(1)
    request.charge(0.5)
    assert request.charged == 1.5
    for bad in (-1, float("nan"), float("inf")):
        with pytest.raises(ValueError, match="finite"):
            request.charge(bad)
