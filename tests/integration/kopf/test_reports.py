"""The tools and the metrics see a kopf operator's keys, failures and load as they see a Controller's."""

import asyncio
import json
import socket
import threading

import aiohttp
import kopf

from tests.support import commands, wait_for_async
from tests.support.proxy import answer
from vnodeslice import ConfigurationError


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


async def fetch(port, path):
    async with aiohttp.request("GET", f"http://127.0.0.1:{port}{path}") as response:
        return await response.text()


async def test_failing_running_and_idle_objects_are_reported_until_they_change(env, fleet, sandbox):
    def define(replica):
        @replica.on(kopf.on.create, id="made", backoff=0.2)
        @replica.on(kopf.on.update, id="made", backoff=0.2)
        async def handle(name, labels, **_):
            while name == "slow" and not replica.member.leaving:
                await asyncio.sleep(0.05)
            if name == "broken" and not labels:
                raise kopf.PermanentError("no such plan")
            if name == "flaky" and not labels:
                raise OSError("no route")

        @replica.on(kopf.timer, id="tick", interval=0.2, backoff=0.2)
        async def tick(name, labels, **_):
            if name == "ticking" and not labels:
                raise OSError("no clock")

    async def tool(*args):
        where = "--namespace", env.namespace, "--kubeconfig", sandbox.kubeconfig
        return " ".join((await asyncio.to_thread(commands.run, *args, *where)).stdout.split())

    async def failing():
        keys = json.loads(await fetch(port, "/failing"))["keys"]
        return {each["key"].partition("/")[2]: each["error"] for each in keys}

    async def count_is(count):
        return len(await failing()) == count

    env.create_ring()
    env.create("fine", "slow", "broken", "flaky", "ticking")
    port = free_port()
    await fleet.join(define, member={"health_port": port, "health_host": "127.0.0.1"})
    await wait_for_async(lambda: count_is(3), "three failing keys", interval=0.2)
    assert await failing() == {
        "broken": "made: PermanentError: no such plan",
        "flaky": "made: OSError: no route",
        "ticking": "tick: OSError: no clock",
    }
    assert "no such plan), and is not retried" in await tool("why", "web", f"{env.namespace}/broken")
    assert "no such plan" in await tool("why", "web", "--failing")
    assert "state: running" in await fetch(port, f"/key?key={env.namespace}/slow")
    assert "cached: True, queueDepth: 0, state: idle" in await fetch(port, f"/key?key={env.namespace}/fine")
    metrics, controller = await fetch(port, "/metrics"), f'controller="v1/configmaps in {env.namespace}"'
    assert f"vnodeslice_failing_keys{{{controller}}} 3.0" in metrics
    assert f'vnodeslice_reconciles_total{{{controller},result="permanent_error"}} 1.0' in metrics
    for name in await failing():
        env.api.merge(f"{env.config_maps}/{name}", {"metadata": {"labels": {"fixed": "yes"}}})
    await wait_for_async(lambda: count_is(0), "the keys to recover", interval=0.2)


async def test_handlers_and_timers_count_as_load_but_daemons_and_delays_do_not(env, fleet, monkeypatch):
    monkeypatch.setattr("vnodeslice._membership.load_meter.INITIAL_RECONCILE_SECONDS", 0.0)

    def define(replica):
        @replica.on(kopf.daemon)
        async def daemon(name, stopped, **_):
            replica.note("daemon", name)
            await stopped.wait()

        @replica.on(kopf.on.create, labels={"kind": "delayed"})
        async def delayed(**_):
            raise kopf.TemporaryError("later", delay=3600)

        @replica.on(kopf.timer, labels={"kind": "busy"}, interval=0.01)
        async def timer(name, **_):
            await asyncio.sleep(0.1)
            replica.note("timer", name)

    def cost():
        (slice_cost,) = replica.member._machine.gate.meter._slice_costs.values()
        return slice_cost.cost

    env.create_ring(slices=1)
    env.create("delayed", labels={"kind": "delayed"})
    replica = await fleet.join(define)
    await wait_for_async(lambda: "later" in str(env.read("delayed")), "the delay")
    gate = replica.member._machine.gate
    await wait_for_async(lambda: [hold.usage.timed for hold in list(gate._holds)] == [False], "one idle hold")
    before = cost()
    assert before > 0
    env.create("busy", labels={"kind": "busy"})
    await wait_for_async(lambda: len(fleet.names("timer")) > 10, "ten runs of the timer")
    env.api.delete(f"{env.config_maps}/busy")
    await wait_for_async(lambda: cost() >= before + 1, "the timer's second of work to count")


async def test_an_operator_that_has_logged_in_to_another_cluster_is_refused(env, fleet, proxy):
    def define(replica):
        replica.on(kopf.on.create, id="create")(lambda name, **_: replica.note("create", name))

    def from_kopf(request):
        return request.headers.get("User-Agent", "").startswith("kopf")

    env.create_ring()
    env.create("only")
    proxy.inject("members", answer(404, "NotFound"), when=from_kopf)
    error = await fleet.start(define, kubeconfig=proxy.kubeconfig).ended()
    assert isinstance(error, ConfigurationError)
    assert "another cluster" in str(error)
    assert not fleet.calls


async def test_a_daemon_that_keeps_its_slice_from_moving_is_named_until_it_ends(
    env, fleet, sandbox, monkeypatch, caplog
):
    monkeypatch.setattr("vnodeslice_kopf._daemons._OVERDUE_SECONDS", 1.0)
    may_end = threading.Event()

    def define(replica):
        @replica.on(kopf.daemon, id="deaf", labels={"deaf": "yes"}, cancellation_timeout=0.1)
        def deaf(name, stopped, **_):
            replica.note("deaf", name)
            may_end.wait()
            stopped.wait()

        @replica.on(kopf.daemon, id="good")
        def good(name, stopped, **_):
            replica.note("good", name)
            stopped.wait()

    def degraded():
        conditions = env.api.read(f"{env.base}/rings/web")["status"]["conditions"]
        return any(each["reason"] == "KeysFailing" for each in conditions)

    def pin(identity):
        (vslice,) = env.api.read(f"{env.base}/virtualnodeslices")["items"]
        path = f"{env.base}/virtualnodeslices/{vslice['metadata']['name']}"
        env.api.merge(path, {"spec": {"pinnedTo": identity}})

    env.create_ring(slices=1, shardBy="UID")
    env.create("fine")
    (key,) = env.create("stuck", labels={"deaf": "yes"})
    try:
        await fleet.join(define)
        await fleet.until("deaf", ["stuck"])
        second = fleet.start(define)
        await wait_for_async(lambda: second.member.name, "the second replica")
        pin("b")
        await wait_for_async(degraded, "the Ring to show the key", interval=0.2)
        where = "--namespace", env.namespace, "--kubeconfig", sandbox.kubeconfig
        shown = (await asyncio.to_thread(commands.run, "why", "web", "--failing", *where)).stdout
        assert key in shown
        assert "stopping deaf" in " ".join(shown.split())
        (warning,) = (message for message in caplog.messages if "check `stopped`" in message)
        assert f"'deaf' of '{key}'" in warning
        pin("a")  # The object stays, so only the daemon's end can clear the report.
        await wait_for_async(lambda: fleet.names("good").count("fine") > 1, "the other daemon to return")
    finally:
        may_end.set()
    await wait_for_async(lambda: not degraded(), "the key to recover", interval=0.2)
