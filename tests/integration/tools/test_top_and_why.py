"""`top`, `why` and the kubectl plugin, on a real ring."""

import asyncio
import fcntl
import json
import os
import pty
import re
import socket
import struct
import subprocess
import sys
import termios
from pathlib import Path

import pytest
import yaml
from aiohttp import web

from tests.integration.operations.doctor_client import wait_for_result
from tests.support import wait_for, wait_for_async
from tests.support.commands import COMMAND, call
from tests.support.proxy import answer
from vnodeslice import PermanentError, Resource
from vnodeslice_tools.errors import ToolError


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def health():
    return {"health_host": "127.0.0.1", "health_port": free_port()}


def register(env, identity, **spec):
    """Create a Member that has no process behind it."""
    body = {"metadata": {"name": identity}, "spec": {"ring": "web", "identity": identity, **spec}}
    env.api.create(f"{env.base}/members", body)


@pytest.fixture
def command(sandbox, namespace):
    async def run(*args):
        return await asyncio.to_thread(call, *args, "--kubeconfig", sandbox.kubeconfig, "-n", namespace)

    return run


@pytest.fixture
def why(command):
    async def until(expected, key, *options):
        async def matching_output():
            text = await command("why", "web", key, *options)
            seen[:] = [text]
            return expected in text.splitlines()[-1] and text

        seen = []
        try:
            return await wait_for_async(matching_output, repr(expected), interval=0.1)
        finally:
            print(*seen, file=sys.stderr)

    return until


async def test_why_follows_a_key_from_no_owner_through_the_barrier_to_its_handler(env, proxy, command, why):
    async def reconcile(request):
        if request.name == "bad":
            raise PermanentError("no \x1b[31mcolour")
        if request.name == "flaky":
            raise OSError("try again")
        if request.name == "slow":
            await finish.wait()

    finish = asyncio.Event()
    env.create_ring()
    good, bad, flaky, slow = env.create("good", "bad", "flaky", "slow")
    assert "cluster-scoped" not in await why("no Active member", good)
    assert "/good, taken as cluster-scoped" in await why("no Active member", "good")

    refusal = proxy.inject("configmaps", answer(403, "Forbidden"), lambda r: r.query.get("limit") != "1")
    member = (await env.start(reconcile, identity="web-0", kubeconfig=proxy.kubeconfig, **health())).member
    assert "v1/configmaps: cold; Cannot list" in await why(
        "web-0 cannot read v1/configmaps, so it waits", good
    )
    refusal["times"] = 0

    await why("Nothing is wrong", good)
    text = await why("is not retried until the object changes", bad)
    assert "\x1b" not in text
    assert "Last error:" in text
    await why("try again", flaky)
    await why("is being reconciled on web-0 now", slow)
    await why("has no such object", f"{env.namespace}/absent")
    await why("If it is namespaced", "good")

    report = json.loads(await command("why", "web", slow, "-o", "json"))
    stored = env.api.read(f"{env.base}/virtualnodeslices/{report['slice']}")
    assert stored["spec"]["start"] <= report["hash"] and int(report["hash"], 16) < int(
        stored["spec"]["end"], 16
    )
    assert (report["owner"], report["phase"]) == (member.name, "Active")
    assert report["token"] == report["health"]["gate"]["token"] == stored["status"]["epoch"]

    await env.start(reconcile, identity="web-1")
    env.api.merge(f"{env.base}/members/{member.name}", {"spec": {"weight": 0}})
    await why("moving from web-0 to web-1", slow)
    assert re.search(r"^0x00 .*>", await command("top", "web"), re.M)
    finish.set()
    await why("web-1, because it has no health_port", slow)


async def test_why_top_and_the_doctor_name_the_problems_that_real_members_report(
    env, sandbox, proxy, command, why
):
    """In one ring the only member cannot list. In the other, all keys fail and two members differ."""

    async def fail(request):
        raise PermanentError(f"[red]no image in {request.name}")

    async def printed(expected, *args):
        async def output():
            text = await command(*args)
            return expected in text and text

        return await wait_for_async(output, repr(expected), timeout=45, interval=0.5)

    env.create_ring()
    env.create_ring("jobs")
    keys = env.create(*(f"job-{number:02}" for number in range(40)))
    proxy.inject("configmaps", answer(403, "Forbidden"), lambda r: r.query.get("limit") != "1")
    await env.start(fail, identity="web-0", kubeconfig=proxy.kubeconfig)
    await env.start(fail, ring="jobs", identity="jobs-0", **health())
    fewer = Resource("v1/configmaps", label_selector="team=b")
    await env.start(fail, ring="jobs", identity="jobs-1", resource=fewer, weight=0)

    text = await printed("40 keys are failing.", "why", "jobs", "--failing")
    assert [line.split()[0] for line in text.splitlines()[1:-2]] == keys
    assert "[red]no image in job-39" in text
    assert json.loads(await command("why", "jobs", "--failing", "-o", "json"))["complete"]
    text = await printed("Degraded: ", "top", "jobs")
    assert all(part in text for part in ("Failing keys: 40", "MembersDiffer: ", "team=b")), text

    assert "Forbidden" in await why("web-0 was granted its slice, but has not opened it", keys[0])
    text = await printed("SlicesNotOpen: ", "top", "web")
    assert all(part in text for part in ("Not open: 8", "!" * 64, "v1/configmaps")), text

    for status, expected in (
        ("failed", "web is not Ready (SlicesNotOpen)"),
        ("warning", "jobs is degraded (KeysFailing)"),
        ("warning", "jobs has members that watch different things"),
    ):
        await asyncio.to_thread(
            wait_for_result, sandbox.kubeconfig, "rings", status, f"{env.namespace}/{expected}"
        )


async def test_why_distinguishes_two_members_with_the_same_identity(env, why):
    env.create_ring(slices=1)
    first = await env.join(env.member(identity="laptop"))
    await wait_for_async(lambda: first.owns("a/b"), "ownership")
    async with first.hold("a/b"):
        second = await env.join(env.member(identity="laptop"))
        env.api.merge(f"{env.base}/members/{first.name}", {"spec": {"weight": 0}})
        await why(f"moving from {first.name} to {second.name}", "a/b")


async def test_why_on_a_uid_ring(env, why):
    env.create_ring(shardBy="UID")
    (key,) = env.create("a")
    uid = env.read("a")["metadata"]["uid"]
    await env.start(lambda request: None, **health())
    assert await why("Nothing is wrong", uid) == await why(
        "Nothing is wrong", key, "--resource", "v1/configmaps"
    )
    with pytest.raises(ToolError, match="sharded by UID"):
        await why("", key)
    with pytest.raises(ToolError, match="has no object"):
        await why("", f"{key}-absent", "--resource", "v1/configmaps")


async def test_why_never_shows_a_response_that_is_not_from_the_owners_health_port(env, why):
    async def redirect(request):
        requests.append(request)
        raise web.HTTPFound("/elsewhere", text="secret")

    requests, port, other = [], free_port(), health()
    env.create_ring(leaseDurationSeconds=600)
    register(env, "silent", address=f"127.0.0.1:{port}")
    assert "cannot connect" in await why("its health port gave no answer", "a/b")
    await env.join(env.member(weight=0, **other))
    assert "another member" in await why("no answer", "a/b", "--address", f"127.0.0.1:{other['health_port']}")
    runner = web.ServerRunner(web.Server(redirect))
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", port).start()
        text = await why("no answer", "a/b")
    finally:
        await runner.cleanup()
    assert "not a member's health port" in text
    assert "secret" not in text
    assert [(request.path, "Authorization" in request.headers) for request in requests] == [("/key", False)]
    env.api.merge(f"{env.base}/members/silent", {"spec": {"address": f"127.0.0.1:{port}/admin?"}})
    assert "not HOST:PORT" in await why("no answer", "a/b")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["top", "wob"], "no Ring wob in the namespace test-.*These Rings exist: \\S+ in \\S+"),
        (["top", "../web"], "not a valid Ring name"),
        (["why", "web", "a/b/c"], "not a valid key"),
        (["why", "web", "a/b", "--address", "nonsense"], "HOST:PORT"),
    ],
)
async def test_the_error_for_bad_input_gives_the_cause(env, command, arguments, cause):
    env.create_ring(slices=1)
    with pytest.raises(ToolError, match=cause):
        await command(*arguments)


async def test_top_prints_once_through_kubectl_and_for_a_user_who_may_not_see_events(env, sandbox, command):
    env.create_ring(slices=2, leaseDurationSeconds=600)
    register(env, "web-0")
    await wait_for_async(lambda: [s["phase"] for s in env.slices()] == ["Active"] * 2, "an owner")

    async def joined():
        report = json.loads(await command("top", "web", "-o", "json"))
        return "MemberJoined" in [event["reason"] for event in report["events"]] and report

    report = await wait_for_async(joined, "the Event")
    whole = {"firstSlice": 0, "lastSlice": 1, "phase": "Active", "owner": "web-0", "target": None}
    assert (report["ranges"], report["members"][0]["slices"]) == ([whole], 2)

    kubeconfig = sandbox.service_account_kubeconfig(env.namespace, "viewer")
    sandbox.grant_member(env.namespace, "viewer")
    config = yaml.safe_load(kubeconfig.read_text())
    context = config.pop("current-context")
    kubeconfig.write_text(yaml.safe_dump(config))
    plugin = [sandbox.directory / "bin" / "kubectl", "vnodeslice"]
    environment = {"PATH": str(Path(sys.executable).parent)}
    arguments = [f"--kubeconfig={kubeconfig}", "top", "web", "--context", context]
    lines = subprocess.check_output([*plugin, *arguments], env=environment, text=True).splitlines()
    assert {f"0x00 {'a' * 64}", "You may not list events."} <= set(lines)
    assert "Usage: kubectl vnodeslice" in subprocess.check_output([*plugin, "-h"], env=environment, text=True)


def test_top_updates_live_on_a_terminal_and_restores_it_on_exit(env, sandbox):
    env.create_ring(slices=2, leaseDurationSeconds=600)
    ours, theirs = pty.openpty()
    os.set_blocking(ours, False)
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    before, shown = termios.tcgetattr(theirs), bytearray()

    def shows(text):
        def found():
            try:
                shown.extend(os.read(ours, 1 << 16))
            except BlockingIOError:
                return text.encode() in shown

        wait_for(found, repr(text), interval=0.01)

    command = [*COMMAND, "top", "web", "--kubeconfig", sandbox.kubeconfig, "-n", env.namespace]
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env={"TERM": "xterm"}) as top:
        try:
            shows("No member has joined.")
            register(env, "web-0")
            shows("aaaa")
            register(env, "web-1")
            shows("~~~~")
            os.write(ours, b"q")
            shows("\x1b[?1049l")
            assert (top.wait(30), termios.tcgetattr(theirs)) == (0, before)
        finally:
            top.kill()
            os.close(ours)
            os.close(theirs)
