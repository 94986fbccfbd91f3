"""Members whose log nobody reads, and members whose event loop is blocked."""

import sys

import pytest
import requests

from tests.support import commands, wait_for, wait_for_async
from tests.support.pipes import Pipe
from tests.support.proxy import answer
from tests.support.scrape import Scrape
from vnodeslice_tools.sandbox import _ports

PROGRAM = """
import asyncio, logging, os, re, sys, time, warnings, vnodeslice
namespace, setup, port = sys.argv[1:]
async def reconcile(request):
    if request.name == "flood":
        for number in range(200):
            request.log.info("x" * 60_000)
        warnings.warn("a warning")
    if request.name in ("flood", "fail"):
        raise ValueError("bad\\x1b[2J\\nERROR forged")
    await request.patch({"data": {"seen": "yes"}})
    if request.name == "stuck":
        request.log.info("the last line")
        time.sleep(600)
    if request.name == "gil":
        asyncio.get_running_loop().call_soon(keep_the_gil)
    if request.name == "callback" and "wait" in request.object["data"]:
        asyncio.get_running_loop().call_soon(wait_for_file, request.object["data"]["wait"])
def keep_the_gil():
    re.match("(a+)+b", "a" * 80)
def wait_for_file(path):
    while not os.path.exists(path):
        time.sleep(0.05)
controller = vnodeslice.Controller(
    ring="web", namespace=namespace, watch_namespace=namespace, resource="v1/configmaps",
    reconcile=reconcile, health_host="127.0.0.1", health_port=int(port),
)
exec(setup)
controller.run()
"""
OPERATOR = """
import kopf
@kopf.on.event("v1", "configmaps")
async def seen(name, patch, logger, **_):
    if name == "flood":
        for number in range(200):
            logger.info("x" * 60_000)
    if name in ("flood", "fail"):
        raise ValueError("bad\\x1b[2J\\nERROR forged")
    patch["data"] = {"seen": "yes"}
@kopf.on.startup()
def configure(settings, **_):
    settings.posting.enabled = False
"""
SETUPS = {
    "default": "",
    "basicConfig": "logging.basicConfig(level='INFO')",
    "stdout": "logging.basicConfig(level='INFO', stream=sys.stdout)",
}


@pytest.fixture
def member(env, sandbox, piped, tmp_path):
    """`member(pipe, setup)` starts a process with both streams on the pipe, and gives it `metric(name)`."""
    with _ports.claim_block() as claim, requests.Session() as session:
        port, session.trust_env = str(claim.getsockname()[1] + 1), False

        def start(pipe, setup="", kubeconfig=sandbox.kubeconfig):
            arguments = ["-c", PROGRAM, env.namespace, SETUPS.get(setup, setup), port]
            if setup == "kopf":
                (path := tmp_path / "handlers.py").write_text(OPERATOR)
                arguments = ["-m", "vnodeslice_kopf", "run", "--ring=web", f"--namespace={env.namespace}"]
                arguments += [f"--ring-namespace={env.namespace}", "--health-host=127.0.0.1"]
                arguments += [f"--health-port={port}", path]
            process = piped([sys.executable, *arguments], pipe, pipe, KUBECONFIG=str(kubeconfig))
            url = f"http://127.0.0.1:{port}/metrics"
            process.metric = lambda name: Scrape(session.get(url, timeout=10).text).sum(f"vnodeslice_{name}")
            return process

        yield start


async def reconciled(env, name, **fields):
    env.create(name, **fields)
    await wait_for_async(lambda: "seen" in env.read(name).get("data", {}), f"a reconcile of {name}")


def members(env):
    return env.api.read(f"{env.base}/members")["items"]


def ready(env):
    conditions = env.api.read(f"{env.base}/rings/web")["status"]["conditions"]
    return next(each for each in conditions if each["type"] == "Ready")


@pytest.mark.parametrize("setup", [*SETUPS, "kopf"])
async def test_a_member_works_and_leaves_while_nobody_reads_its_log(env, member, setup):
    env.create_ring(slices=1)
    process = member(Pipe(), setup)
    await reconciled(env, "before")
    env.create("flood")
    wait_for(lambda: process.metric("log_lines_dropped_total"), "lines to be dropped")
    await reconciled(env, "after")
    process.terminate()
    assert (process.wait(30), members(env)) == (0, [])


@pytest.mark.parametrize("setup", ["basicConfig", "kopf"])
async def test_under_other_handlers_errors_stay_text_and_are_summarized(env, member, setup):
    env.create_ring(slices=1)
    env.create("fail", "flood")
    (pipe := Pipe()).start_reading()
    member(pipe, setup)
    wait_for(lambda: "(repeat 1 of a traceback" in pipe.text(), "a summary", interval=0.2)
    text = pipe.text()
    assert (text.count("Traceback"), "\x1b" in text, "\nERROR forged" in text) == (1, False, False)


@pytest.mark.parametrize("read", [False, True])
async def test_the_exit_at_the_deadline_neither_waits_for_the_log_nor_loses_a_line(env, member, proxy, read):
    env.create_ring(slices=1, leaseDurationSeconds=3)
    pipe = Pipe().fill()
    if read:
        pipe.start_reading()
    process = member(pipe, "basicConfig", proxy.kubeconfig)
    env.create("stuck")
    await wait_for_async(lambda: "data" in env.read("stuck"), "the handler")
    await wait_for_async(lambda: not read or "the last line" in pipe.text(), "the handler to block")
    proxy.inject("heartbeats", answer(503))
    await wait_for_async(lambda: not members(env), "the lease to expire")
    assert process.poll() == 70
    assert not read or "Work has not stopped" in pipe.text_at_end()


async def test_a_loop_that_is_blocked_outside_any_handler_is_shown_until_it_runs_again(
    env, member, sandbox, tmp_path
):
    env.create_ring(slices=1, leaseDurationSeconds=4)
    (pipe := Pipe()).start_reading()
    process = member(pipe, "vnodeslice._membership.health.GRACE_SECONDS = 3")
    await reconciled(env, "callback", data={"wait": str(tmp_path / "go")})
    wait_for(lambda: "in wait_for_file" in pipe.text().partition("loop is blocked")[2], "the stack")
    wait_for(lambda: ready(env)["reason"] == "MemberStalled", "the report")
    assert "blocked for over 3 s, in wait_for_file at <string>:" in ready(env)["message"]
    flags = ["-n", env.namespace, "--kubeconfig", sandbox.kubeconfig]
    for command in (["top", "web"], ["why", "web", f"{env.namespace}/callback"]):
        assert "wait_for_file" in commands.run(*command, *flags).stdout
    assert "wait_for_file" in commands.run("doctor", "-o", "json", *flags).stdout
    assert Scrape.of(sandbox, "server-0").sum("vnodeslice_ring_unopened_slices", ring_namespace=env.namespace)
    (tmp_path / "go").touch()
    wait_for(lambda: ready(env)["status"] == "True", "the recovery")
    assert "The event loop runs again, after" in pipe.text()
    assert process.metric("event_loop_blocked_seconds_total") >= 3


async def test_a_loop_that_keeps_the_gil_still_shows_its_stack(env, member):
    env.create_ring(slices=1, leaseDurationSeconds=60)
    (pipe := Pipe()).start_reading()
    member(pipe, "vnodeslice._membership.loop_monitor._GIL_HELD_SECONDS = 1")
    await reconciled(env, "gil")
    wait_for(lambda: "in keep_the_gil" in pipe.text(), "the stack")
