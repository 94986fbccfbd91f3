"""The exit at the deadline: it needs no GIL, and nothing but the user's own running code can cause it."""

import asyncio
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import wait_for_async
from tests.support.proxy import answer, silence
from vnodeslice import NotOwned

PROGRAM = """
import os, re, sys, time, vnodeslice
def hold_the_gil(request):
    os.write(1, f"working as process {os.getpid()}\\n".encode())
    re.match("(a+)+b", "a" * 80)
def compute(request):
    os.write(1, f"working as process {os.getpid()}\\n".encode())
    while True:
        sum(range(100))
async def block_the_loop(request):
    compute(request)
vnodeslice.Controller(
    ring="web", namespace=sys.argv[1], watch_namespace=sys.argv[1],
    resource="v1/configmaps", reconcile=globals()[sys.argv[2]], workers=40,
).run()
"""
AS_PROCESS_1 = ["unshare", "--user", "--map-root-user", "--pid", "--fork", "--kill-child"]


@pytest.mark.parametrize("handler", ["hold_the_gil", "compute", "block_the_loop"])
async def test_process_1_exits_before_its_lease_expires_whatever_its_handlers_do(
    env, proxy, tmp_path, handler
):
    env.create_ring(slices=1, leaseDurationSeconds=5)
    env.create(*(f"item-{index}" for index in range(40)))
    log = tmp_path / "log"
    with log.open("w") as file:
        process = subprocess.Popen(
            [*AS_PROCESS_1, sys.executable, "-c", PROGRAM, env.namespace, handler],
            env={"KUBECONFIG": str(proxy.kubeconfig), "PATH": "/usr/bin:/bin"},
            stdout=file,
            stderr=file,
        )
    try:
        await wait_for_async(lambda: "working" in log.read_text() or process.poll(), "a handler", timeout=60)
        assert "working as process 1\n" in log.read_text()
        proxy.inject("heartbeats", answer(503))
        await wait_for_async(lambda: not env.api.read(f"{env.base}/members")["items"], "the lease to expire")
        assert process.poll() == 70
    finally:
        process.kill()
        process.wait()
    # Without the GIL only the stacks can be shown.
    assert f"in {handler}" in log.read_text()
    assert "Thread 0x" not in log.read_text(), "reading the stacks of other threads can crash the process"
    assert handler == "hold_the_gil" or f"'{env.namespace}/item-0'" in log.read_text()


async def test_a_call_that_still_waits_for_a_thread_is_cancelled_when_the_lease_is_in_doubt(env, proxy):
    began, may_end = [], threading.Event()
    env.create_ring(slices=1, leaseDurationSeconds=3)
    member = await env.join(env.member(kubeconfig=proxy.kubeconfig))
    loop = asyncio.get_running_loop()
    async with member.hold("any/key", wait=True):
        loop.set_default_executor(ThreadPoolExecutor(1))
        occupied = loop.run_in_executor(None, may_end.wait, 30)
    try:
        with pytest.raises(NotOwned, match="lease"):
            async with member.hold("any/key", wait=True) as held:
                proxy.inject("heartbeats", answer(503))
                await held.to_thread(began.append, True)
    finally:
        may_end.set()
    await occupied
    await loop.run_in_executor(None, time.monotonic)
    assert not began


@pytest.mark.parametrize("waits_for", ["discovery", "an informer", "the event loop"])
async def test_a_thread_that_waits_for_the_library_stops_when_the_lease_is_in_doubt(env, proxy, waits_for):
    stopped = threading.Event()

    def reconcile(request):
        if stopped.is_set():
            return
        proxy.inject("batch", silence)
        proxy.inject("heartbeats", answer(503))
        try:
            if waits_for == "discovery":
                request.create({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "a"}})
            elif waits_for == "an informer":
                controller.member.informer("batch/v1/jobs").ready()
            else:
                loop.call_soon_threadsafe(stopped.wait, 30)
                request.sleep(30)
        except NotOwned:
            stopped.set()
            raise

    loop = asyncio.get_running_loop()
    env.create_ring(slices=1, leaseDurationSeconds=3)
    env.create("a")
    controller = env.controller(reconcile, kubeconfig=proxy.kubeconfig)
    await env.join(controller.member)
    await wait_for_async(stopped.is_set, "the handler to stop")  # The fixture checks that there was no exit.


FORKS = """
import multiprocessing, os, signal, sys, time, vnodeslice
def pool(request):
    for _ in range(5):
        with multiprocessing.get_context("fork").Pool(2) as workers:
            workers.map_async(time.sleep, [60, 60])
    (child := multiprocessing.get_context("fork").Process(target=int)).start()
    child.join()
    print("process", child.exitcode, flush=True)
    print("done with", "pool", flush=True)
async def fork(request):
    for end in ("return", "exit", "write", "signal"):
        if (pid := os.fork()) == 0:
            if end == "return":
                return
            if end == "write":
                request.patch({})
            sys.exit(7) if end == "exit" else time.sleep(60)
        if end == "signal":
            os.kill(pid, signal.SIGTERM)
        print(end, os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
    print("done with", "fork", flush=True)
def reconcile(request):
    if request.name == "last":
        print("still working", controller.member.leaving, flush=True)
    else:
        return globals()[request.name](request)
controller = vnodeslice.Controller(
    ring="web", namespace=sys.argv[1], watch_namespace=sys.argv[1],
    resource="v1/configmaps", reconcile=reconcile,
)
controller.run()
"""


async def test_a_forked_child_does_not_disturb_its_parent(env, sandbox, python):
    env.create_ring(slices=1)
    process = python(sandbox.kubeconfig, "-c", FORKS, env.namespace)
    for name in ("pool", "fork"):
        env.create(name)
        await wait_for_async(lambda name=name: f"done with {name}" in process.output(), name, timeout=60)
    env.create("last")
    await wait_for_async(lambda: "still working False" in process.output(), "more work")
    for line in (
        "process 0",
        "return 0",
        "exit 7",
        "a forked child cannot wait or write",
        "write 1",
        "signal -15",
    ):
        assert line in process.output()
    process.terminate()
    await wait_for_async(lambda: process.poll() == 0, "the parent to heed its own signal")
    assert "Leaving the ring, as the process received SIGTERM" in process.output()
