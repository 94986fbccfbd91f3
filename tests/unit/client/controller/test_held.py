"""Held and Request, on the fake backend."""

import asyncio

import pytest

from vnodeslice import ApiError, Resource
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


@pytest.mark.parametrize("read", ["get", "cached"])
@pytest.mark.parametrize(
    "write",
    [lambda r, of: r.delete(of), lambda r, of: r.delete(of=of), lambda r, of: r.patch({"data": {}}, of=of)],
)
def test_the_none_of_a_read_is_not_taken_for_the_requests_own_object(read, write):
    request = FakeRequest({**config_map("a"), "metadata": {"name": "a", "namespace": "ns"}})
    with pytest.raises(ValueError, match="a read had found nothing"):
        write(request, getattr(request, read)("v1/secrets", "gone"))
    assert not request.writes
    request.delete()
    write(FakeRequest(config_map("a")), None)  # A program may pass on its own default.


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
def test_a_forgotten_await_fails_the_next_call_so_that_a_daemon_notices():
    async def daemon(request):
        while True:
            request.patch({"data": {"n": "1"}})
            await request.sleep(1)

    async def takes_a_call_for_an_object(request):
        if request.get("v1/secrets", "missing"):
            await request.patch({"data": {"found": "yes"}})

    with pytest.raises(RuntimeError, match=r"patch\(\) was never awaited"):
        FakeRequest(config_map("a")).run_daemon(daemon, sleeps=2)
    request = FakeRequest(config_map("a"))
    with pytest.raises(RuntimeError, match=r"get\(\) was never awaited"):
        request.run(takes_a_call_for_an_object)
    assert not request.writes


def test_a_daemons_writes_stay_based_on_what_it_read():
    async def daemon(request):
        seen = request.object
        await request.patch_status({"phase": "BackingUp"})
        outer.store(outer.stored("example.com/v1/dbs", "a") | {"status": {"backups": ["theirs"]}})
        await request.sleep(1)
        await request.patch_status({"backups": [*seen["status"]["backups"], "mine"]})

    outer = FakeRequest(
        {**config_map("a", status={"backups": []}), "apiVersion": "example.com/v1", "kind": "Db"}
    )
    with pytest.raises(ApiError, match="very fields"):
        outer.run_daemon(daemon, sleeps=1)


def test_a_request_refuses_a_wrapped_status_and_gives_its_namespace_to_a_manifest():
    request = FakeRequest({**config_map("a"), "metadata": {"name": "a", "namespace": "ns"}})
    with pytest.raises(ValueError, match="fields of the status"):
        request.patch_status({"status": {"n": 1}})
    request.delete(config_map("b"))
    assert [(write.namespace, write.name) for write in request.writes] == [("ns", "b")]
