"""Slices moving between real members, and members that cannot reach the API."""

import asyncio
import threading
import time

import pytest
from aiohttp import web

from tests.support import wait_for, wait_for_async
from tests.support.proxy import answer, is_list, is_watch, silence
from vnodeslice import ApiError, NotOwned

NAMES = [f"item-{index}" for index in range(24)]


async def idle(request):
    return None


async def wait_until_owned(member, key):
    await wait_for_async(lambda: member.owns(key), f"{key} to be owned")


async def test_a_successor_with_a_dead_watch_still_sees_its_predecessors_writes(env, proxy):
    seen = {}

    async def successor(request):
        seen.setdefault(request.key, (request.object["data"], request.token))

    env.create_ring(slices=1)
    (key,) = env.create("a", data={"by": "nobody"})
    first = await env.join(env.member())
    await wait_until_owned(first, key)
    proxy.inject("configmaps", silence, is_watch)
    await env.start(successor, kubeconfig=proxy.kubeconfig)
    async with first.hold(key) as held:
        first.leave()
        await wait_for_async(lambda: not first.owns(key), "the successor to be warm")
        await held.patch({"data": {"by": "first"}}, of=env.read("a"))
        assert (env.slices()[0]["phase"], seen) == ("Draining", {})
    await first.wait()
    data, token = await wait_for_async(lambda: seen.get(key), "the successor's work")
    assert data == {"by": "first"}
    assert token > held.token


async def test_a_rebalance_takes_one_list_and_each_member_caches_only_its_own_objects(env, proxy):
    env.create_ring(slices=16)
    keys = env.create(*NAMES)
    first, second = env.member(), env.member(kubeconfig=proxy.kubeconfig)
    informers = [member.informer("v1/configmaps") for member in (first, second)]
    await env.join(first)
    await wait_for_async(lambda: len(informers[0].list()) == len(keys), "the first member to cache all")
    refused = set()

    async def sample():
        while True:
            refused.update(key for key in keys if not first.owns(key))
            await asyncio.sleep(0.002)

    # Delay the new member's slice watch until all its moves are planned, so that load cannot split them.
    async def after_the_plan(request):
        await wait_for_async(lambda: sum("target" in status for status in env.slices()) == 8, "the plan")
        return await proxy.forward(request)

    proxy.inject("virtualnodeslices", after_the_plan, times=1)
    sampling = asyncio.create_task(sample())
    await env.join(second)
    await env.settled(first, second)
    await wait_for_async(
        lambda: all(first.owns(key) != second.owns(key) for key in keys), "all slices to open"
    )
    sampling.cancel()
    assert refused == {key for key in keys if second.owns(key)}
    for member, informer in zip((first, second), informers, strict=True):
        assert set(informer._group.first.store.cache.entries) == {key for key in keys if member.owns(key)}
    whole = proxy.seen("configmaps", lambda r: "sendInitialEvents" in r.query or is_list(r))
    assert len([r for r in whole if "watch" not in r.query and "Partial" not in r.headers["Accept"]]) <= 1
    assert len([r for r in whole if "watch" in r.query]) == 1
    assert not proxy.seen("configmaps", lambda request: request.query.get("resourceVersion") == "0")


async def test_a_delete_during_a_move_reaches_the_successor(env):
    deleted = []
    env.create_ring(slices=1)
    (key,) = env.create("a")
    first = await env.join(env.member())
    await wait_until_owned(first, key)
    await env.start(lambda request: deleted.append(request.object is None))
    async with first.hold(key):
        first.leave()
        await wait_for_async(lambda: not first.owns(key), "the slice to drain")
        env.api.delete(f"{env.config_maps}/a")
    assert await wait_for_async(lambda: deleted, "the successor's work") == [True]


async def test_the_drain_timeout_cancels_a_hold_but_its_thread_keeps_the_slice(env):
    env.create_ring(slices=1, drainTimeoutSeconds=1)
    member = await env.join(env.member())
    await wait_until_owned(member, "any/key")
    phases = []

    def blocking(held):
        member.leave()
        with pytest.raises(NotOwned):
            held.sleep(30)
        time.sleep(0.3)  # This gives a premature release time to reach the server.
        phases.append(env.slices()[0]["phase"])

    with pytest.raises(NotOwned, match="time to drain"):
        async with member.hold("any/key") as held:
            await held.to_thread(blocking, held)
    assert phases == ["Draining"]
    assert asyncio.current_task().cancelling() == 0


async def test_a_write_of_unknown_outcome_delays_the_release_by_its_timeout(env, proxy):
    env.create_ring(slices=1, leaseDurationSeconds=5)
    (key,) = env.create("a")
    member = await env.join(env.member(kubeconfig=proxy.kubeconfig))
    await wait_until_owned(member, key)
    proxy.inject("configmaps", answer(504, "Timeout"))
    began = time.monotonic()
    async with member.hold(key) as held:
        with pytest.raises(ApiError, match="504"):
            await held.patch({"data": {"x": "y"}}, of=env.read("a"))
    member.leave()
    await member.wait()
    timeout = int(proxy.seen("configmaps")[0].query["timeout"].removesuffix("ms")) / 1000
    assert time.monotonic() - began >= timeout
    assert env.slices()[0]["phase"] == "Pending"


async def test_work_pauses_while_heartbeats_go_unanswered_and_resumes_under_the_same_name(env, proxy, caplog):
    async def drop_the_response(request):
        await proxy.forward(request)
        return web.Response(status=503)

    runs = []

    async def reconcile(request):
        runs.append("began")
        try:
            await asyncio.sleep(60 if len(runs) == 1 else 0)
        except asyncio.CancelledError:
            runs.append("cancelled")
            raise

    env.create_ring(leaseDurationSeconds=5)
    (key,) = env.create("a")
    member = (await env.start(reconcile, kubeconfig=proxy.kubeconfig)).member
    await wait_for_async(lambda: runs, "work")
    name, rule = member.name, proxy.inject("heartbeats", drop_the_response)
    await wait_for_async(lambda: "Work is paused" in caplog.text, "the pause")
    assert (runs, member.owns(key)) == (["began", "cancelled"], False)
    rule["times"] = 0
    await wait_for_async(lambda: len(runs) == 3, "the work to run again")
    assert member.name == name


async def test_an_expired_member_registers_again_with_its_cache_and_a_greater_token(env, proxy):
    tokens = []
    env.create_ring(leaseDurationSeconds=4)
    env.create("a")
    member = (
        await env.start(lambda request: tokens.append(request.token), kubeconfig=proxy.kubeconfig)
    ).member
    await wait_for_async(lambda: tokens, "work")
    await env.settled(member)
    name, rule = member.name, proxy.inject("heartbeats", answer(503))
    cached = next(iter(member.informer("v1/configmaps")._group.first.store.cache.entries.values()))
    await wait_for_async(lambda: not env.api.read(f"{env.base}/members")["items"], "the lease's expiry")
    rule["times"] = 0
    await wait_for_async(lambda: member.name != name, "a new registration")
    await wait_for_async(lambda: len(tokens) == 2, "work under the new registration")
    assert tokens[1] > tokens[0]
    assert member.informer("v1/configmaps")._group.first.store.cache.entries[cached.key] is cached


async def test_a_member_is_not_created_twice_if_the_response_is_lost(env, proxy):
    async def drop_the_response(request):
        await proxy.forward(request)
        return web.Response(status=504)

    env.create_ring()
    proxy.inject("members", drop_the_response, lambda request: request.method == "POST", times=1)
    member = await env.join(env.member(kubeconfig=proxy.kubeconfig, identity="Pod_One.example"))
    await wait_until_owned(member, "any/key")
    (stored,) = env.api.read(f"{env.base}/members")["items"]
    assert (stored["metadata"]["name"], stored["spec"]["identity"]) == (member.name, "Pod_One.example")


async def test_the_lease_is_renewed_while_the_event_loop_is_blocked(env):
    env.create_ring(leaseDurationSeconds=3)
    member = await env.join(env.member())
    await wait_until_owned(member, "any/key")
    async with member.hold("any/key") as held:
        threading.Event().wait(4)
        held.check()


async def test_a_stalled_event_loop_gives_the_lease_up_after_the_warm_timeout(env):
    env.create_ring(leaseDurationSeconds=2, warmTimeoutSeconds=1)
    member = await env.join(env.member())
    wait_for(lambda: not env.api.read(f"{env.base}/members")["items"], "the lease to run out")
    assert not member.owns("any/key")


async def test_a_member_that_cannot_watch_its_slices_gives_the_lease_up_until_it_can(
    env, proxy, monkeypatch, caplog
):
    monkeypatch.setattr("vnodeslice._membership.state_machine.WATCH_RETRY_SECONDS", 0)
    env.create_ring(slices=1, leaseDurationSeconds=2, warmTimeoutSeconds=1)
    refusal = proxy.inject("virtualnodeslices", answer(403, "Forbidden"))
    member = await env.join(env.member(kubeconfig=proxy.kubeconfig))
    await wait_for_async(lambda: env.slices() and env.slices()[0].get("lastIdentity"), "the failover")
    assert "the watch on this member's slices has failed" in caplog.text
    refusal["times"] = 0
    await wait_until_owned(member, "any/key")


async def test_a_member_that_cannot_list_logs_why_and_releases_its_slices(env, proxy, caplog):
    env.create_ring(slices=1, warmTimeoutSeconds=1)
    proxy.inject("configmaps", answer(403, "Forbidden"), lambda request: request.query.get("limit") != "1")
    await env.start(idle, kubeconfig=proxy.kubeconfig)
    await wait_for_async(lambda: env.slices() and env.slices()[0].get("lastIdentity"), "the release")
    assert "Cannot list v1/configmaps, retrying: 403" in caplog.text


@pytest.mark.parametrize("what", ["members", "rings"])
async def test_deleting_its_member_or_ring_ends_a_controller(env, what):
    env.create_ring()
    controller = env.controller(idle)
    serving = asyncio.create_task(controller.serve())
    await wait_until_owned(controller.member, "any/key")
    env.api.delete(f"{env.base}/{what}/{controller.member.name if what == 'members' else 'web'}")
    await asyncio.wait_for(serving, 30)
    assert not env.api.read(f"{env.base}/members")["items"]


async def test_a_singleton_runs_on_one_member_at_a_time_and_restarts_after_a_failure(env):
    events = []

    def task(name):
        async def run(held):
            events.append(f"{name} began")
            if len(events) == 1:
                raise RuntimeError("once")
            try:
                await asyncio.sleep(600)
            finally:
                await asyncio.sleep(0.1)
                events.append(f"{name} ended")

        return run

    env.create_ring(slices=1)
    first, second = env.controller(idle), env.controller(idle)
    first.singleton("report", task("first"))
    second.singleton("report", task("second"))
    await env.join(first.member)
    await wait_for_async(lambda: len(events) == 2, "the restart")
    await env.join(second.member)
    first.member.leave()
    await wait_for_async(lambda: len(events) == 4, "the move")
    assert events == ["first began", "first began", "first ended", "second began"]


STUCK = """
import sys, time, vnodeslice
def reconcile(request):
    print("stuck")
    time.sleep(600)
vnodeslice.Controller(
    ring="web", namespace=sys.argv[1], watch_namespace=sys.argv[1],
    resource="v1/configmaps", reconcile=reconcile,
).run()
"""


async def test_work_that_cannot_be_stopped_ends_the_process_before_its_lease_runs_out(env, proxy, python):
    env.create_ring(slices=1, leaseDurationSeconds=5)
    env.create("a")
    process = python(proxy.kubeconfig, "-c", STUCK, env.namespace)
    await wait_for_async(lambda: "stuck" in process.output(), "the handler", timeout=60)
    proxy.inject("heartbeats", answer(503))
    await wait_for_async(lambda: process.poll() is not None, "the exit")
    assert process.returncode == 70
    assert f"Keys: '{env.namespace}/a'" in process.output()
    assert "line 5, in reconcile" in process.output()


HANGING_LOG = """
import logging, time
class Remote(logging.Handler):
    def emit(self, record):
        if "Cannot renew" in record.getMessage():
            time.sleep(600)
logging.getLogger().addHandler(Remote())
"""


async def test_a_log_handler_that_hangs_does_not_delay_the_exit(env, proxy, python):
    env.create_ring(slices=1, leaseDurationSeconds=5)
    env.create("a")
    process = python(proxy.kubeconfig, "-c", HANGING_LOG + STUCK, env.namespace)
    await wait_for_async(lambda: "stuck" in process.output(), "the handler", timeout=60)
    proxy.inject("heartbeats", answer(503))
    await wait_for_async(lambda: process.poll() is not None, "the exit")
    assert process.returncode == 70


async def test_sigterm_waits_for_a_handler_and_a_second_one_cancels_it(env, sandbox, python):
    env.create_ring(slices=1)
    env.create("a")
    process = python(sandbox.kubeconfig, "-c", STUCK.replace("time.sleep", "request.sleep"), env.namespace)
    await wait_for_async(lambda: "stuck" in process.output(), "the handler", timeout=60)
    process.terminate()
    await wait_for_async(lambda: env.slices()[0]["phase"] == "Draining", "the slice to drain")
    assert process.poll() is None
    process.terminate()
    assert process.wait(15) == 0  # Without the second signal, the handler would run for 20 s.
    assert not env.api.read(f"{env.base}/members")["items"]


@pytest.mark.parametrize("watch_namespace", ["given", None])
async def test_the_freshness_probe_returns_a_resource_version_as_new_as_any_write(
    env, proxy, watch_namespace
):
    env.create_ring(slices=1)
    member = env.member(kubeconfig=proxy.kubeconfig, watch_namespace=watch_namespace and env.namespace)
    shared = member.informer("v1/configmaps")._group.first
    await env.join(member)
    for refuse in (False, True):
        rule = proxy.inject("configmaps", answer(400), lambda r: "fieldSelector" in r.query, times=refuse)
        env.create(name := f"after-{rule['times']}".lower())
        version = await shared.reflector.reader.current_version()
        assert version >= int(env.read(name)["metadata"]["resourceVersion"])
        assert rule["hits"] == refuse


@pytest.mark.parametrize("weight", [0, 1])
async def test_a_member_learns_from_its_one_watch_that_it_was_asked_to_leave(env, proxy, weight):
    """Its next regular heartbeat is minutes away. A Member without slices is removed before it is told."""
    env.create_ring(slices=1, leaseDurationSeconds=600)
    controller = env.controller(lambda request: None, kubeconfig=proxy.kubeconfig, weight=weight)
    serving, member = asyncio.create_task(controller.serve()), controller.member
    driver = member._manager.driver
    await wait_for_async(lambda: driver.watches and driver.watches[0].connected, "the watch")
    assert not proxy.watches("members")
    env.api.delete(f"{env.base}/members/{member.name}")
    await asyncio.wait_for(serving, 30)
    assert not env.api.read(f"{env.base}/members")["items"]
