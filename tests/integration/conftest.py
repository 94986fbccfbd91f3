"""Fixtures for tests that run members, in this process or as programs of their own."""

import asyncio
import contextlib
import os
import subprocess
import sys

import pytest

from tests.support import API, wait_for_async
from tests.support.proxy import Proxy
from vnodeslice import Controller, Member


class RingEnv:
    """A new namespace, in which a test creates the ring `web` and runs members in its own process."""

    def __init__(self, sandbox, api, namespace, stack):
        self.api = api
        self.namespace = namespace
        self.config_maps = f"/api/v1/namespaces/{namespace}/configmaps"
        self.secrets = f"/api/v1/namespaces/{namespace}/secrets"
        self.base = f"{API}/namespaces/{namespace}"
        self.options = {
            "namespace": namespace,
            "watch_namespace": namespace,
            "kubeconfig": sandbox.kubeconfig,
        }
        self._stack = stack

    def create_ring(self, name="web", **spec):
        body = {"metadata": {"name": name}, "spec": {"slices": 8, "settleSeconds": 0, **spec}}
        return self.api.create(
            f"{self.base}/rings", {"apiVersion": "loadbalance.k8s.io/v1", "kind": "Ring", **body}
        )

    def create(self, *names, labels=None, **fields):
        """Create ConfigMaps, and return their keys."""
        for name in names:
            self.api.create(self.config_maps, {"metadata": {"name": name, "labels": labels}, **fields})
        return [f"{self.namespace}/{name}" for name in names]

    def read(self, name):
        return self.api.read(f"{self.config_maps}/{name}")

    def member(self, **options):
        return Member("web", **{**self.options, **options})

    def controller(self, reconcile, **options):
        return Controller(
            **{"ring": "web", "resource": "v1/configmaps", "reconcile": reconcile, **self.options, **options}
        )

    async def join(self, member):
        """Keep a member in the ring until the test ends."""
        return await self._stack.enter_async_context(member)

    async def start(self, reconcile, **options):
        controller = self.controller(reconcile, **options)
        await self.join(controller.member)
        return controller

    def slices(self):
        return [item["status"] for item in self.api.read(f"{self.base}/virtualnodeslices")["items"]]

    async def settled(self, *members):
        """Wait until exactly these members own the slices, and no slice is moving."""

        def is_settled():
            slices = self.slices()
            owners = {status.get("owner", {}).get("name") for status in slices}
            return owners == {member.name for member in members} and all(
                s["phase"] == "Active" for s in slices
            )

        await wait_for_async(is_settled, "the ring to settle", interval=0.1)


@pytest.fixture
async def proxy(sandbox, tmp_path):
    async with Proxy(sandbox, tmp_path).running() as proxy:
        yield proxy


@pytest.fixture
async def env(sandbox, api, namespace, proxy, monkeypatch):
    # The members run in this process, so record an exit instead of ending the test run.
    exits = []

    def end_process():
        exits.append(True)
        raise asyncio.CancelledError

    monkeypatch.setattr("vnodeslice._membership.deadline_guard.end_process", end_process)
    monkeypatch.setattr("vnodeslice._membership.deadline_guard.USE_KERNEL_TIMERS", False)
    async with contextlib.AsyncExitStack() as stack:
        yield RingEnv(sandbox, api, namespace, stack)
    assert not exits, "a member would have ended its process"


@pytest.fixture
def python(tmp_path):
    """`python(kubeconfig, *args)` starts a process, whose `.output()` is all that it has printed."""
    processes = []

    def start(kubeconfig, *args):
        log = tmp_path / f"process-{len(processes)}.log"
        with log.open("w") as file:
            process = subprocess.Popen(
                [sys.executable, "-u", *map(str, args)],
                env={**os.environ, "KUBECONFIG": str(kubeconfig)},
                stdout=file,
                stderr=file,
            )
        process.output = log.read_text
        processes.append(process)
        return process

    yield start
    for process in processes:
        process.kill()
        process.wait()
        print(process.output())
