"""The control plane under test: a sandbox with a Link before each replica, and between it and etcd."""

import asyncio
import base64
import contextlib
import json
import os
import signal

import yaml

from tests.support import wait_for_async
from tests.support.links import Link
from vnodeslice._kube.connection import Connection
from vnodeslice._kube.credentials import Credentials
from vnodeslice._kube.errors import ApiError, Unreachable
from vnodeslice_tools.sandbox import _folder, _https

APISERVER = "kube-apiserver"
SERVERS = ["server-0", "server-1"]
ETCDS = ["etcd-0", "etcd-1", "etcd-2"]
ROUTES = [APISERVER, *SERVERS]
PREFIX = "/vnodeslice/"
QUOTA_MIB = 32
SANDBOX = {"replicas": 2, "etcd_members": 3, "etcd_args": [f"--quota-backend-bytes={QUOTA_MIB << 20}"]}
FAILURES = (ApiError, Unreachable)


def _base64(data):
    return base64.b64encode(data).decode()


class ControlPlane:
    def __init__(self, sandbox):
        self.sandbox = sandbox
        self.service_links = {}  # Each replica maps to its link from the Service.
        self.etcd_links = {}  # Each replica maps to its links to etcd's members.
        self.routes = {}  # The administrator connects to each process directly, without a Link.

    async def open(self, stack, silence_seconds):
        sandbox = self.sandbox
        file = sandbox.directory / _folder.LAUNCHES
        launches = json.loads(file.read_text())
        commands = {launch["name"]: launch["command"] for launch in launches}

        async def link(name):
            return await stack.enter_async_context(Link(sandbox.process(name).port, silence_seconds))

        for name in SERVERS:
            self.service_links[name], self.etcd_links[name] = (
                await link(name),
                [await link(etcd) for etcd in ETCDS],
            )
            commands[name].append(
                "--etcd-servers="
                + ",".join(f"https://127.0.0.1:{each.port}" for each in self.etcd_links[name])
            )
        commands["balancer"][-len(SERVERS) :] = [str(self.service_links[name].port) for name in SERVERS]
        file.write_text(json.dumps(launches))
        await asyncio.to_thread(sandbox.restart, "balancer", wait=False)
        await asyncio.gather(*(asyncio.to_thread(sandbox.stop, name) for name in SERVERS))
        await self.restart(*SERVERS)
        for name in ROUTES:
            credentials = await asyncio.to_thread(Credentials.load, self._kubeconfig(name), None)
            self.routes[name] = await stack.enter_async_context(Connection(credentials))

    async def call(self, method, path, body=None, *, route=APISERVER, timeout=5, **params):
        reply = await self.routes[route].request(
            method,
            path,
            params=params,
            body=None if body is None else json.dumps(body).encode(),
            content_type="application/merge-patch+json" if method == "PATCH" else "application/json",
            timeout=timeout,
        )
        return json.loads(reply)

    async def stop(self, name, *, gracefully=False):
        await asyncio.to_thread(self.sandbox.stop, name, grace_seconds=30 if gracefully else 0)

    async def restart(self, *names):
        """Start all these processes, then wait for the last one and for the API to be ready."""
        for name in names[:-1]:
            await asyncio.to_thread(self.sandbox.restart, name, wait=False)
        await asyncio.to_thread(self.sandbox.restart, names[-1])

    @contextlib.contextmanager
    def frozen(self, name):
        pid = self.sandbox.process(name).pid
        assert self.sandbox.running(name), f"{name} exited unexpectedly"
        os.kill(pid, signal.SIGSTOP)
        try:
            yield
        finally:
            os.kill(pid, signal.SIGCONT)

    async def etcd(self, name, path, timeout=3, **body):
        """Call the JSON gateway of one etcd member. A failed call returns {"error": message}."""
        pki = self.sandbox.pki
        status, text = await asyncio.to_thread(
            _https.request,
            self.sandbox.process(name).port,
            f"/v3/{path}",
            ca=pki.etcd_ca.certificate,
            client=pki.etcd_client,
            method="POST",
            body={key: _base64(value) if isinstance(value, bytes) else value for key, value in body.items()},
            timeout_seconds=timeout,
        )
        return json.loads(text) if status == 200 else {"error": text}

    async def etcd_leader(self):
        async def leader():
            for name in ETCDS:
                status = await self.etcd(name, "maintenance/status")
                if "leader" in status and status["leader"] == status["header"]["member_id"]:
                    return name
            return None

        return await wait_for_async(leader, "etcd to have a leader", timeout=60, interval=0.5)

    async def planner(self):
        """Return the replica whose metrics say that it is the planner, or None unless exactly one does."""
        planning = []
        for name in SERVERS:
            with contextlib.suppress(*FAILURES):
                metrics = await self.routes[name].request("GET", "/metrics", accept="*/*", timeout=5)
                planning += [name] * (b"\nvnodeslice_planner 1" in metrics)
        return planning[0] if len(planning) == 1 else None

    async def compact(self, revision):
        answer = await self.etcd(
            await self.etcd_leader(), "kv/compaction", timeout=30, revision=revision, physical=True
        )
        assert "error" not in answer or "has been compacted" in answer["error"], answer

    def _kubeconfig(self, name):
        pki, path = self.sandbox.pki, self.sandbox.directory / "run" / f"{name}.kubeconfig"
        config = yaml.safe_load(self.sandbox.kubeconfig.read_text())
        authority = pki.cluster_ca if name == APISERVER else pki.serving_ca
        config["clusters"][0]["cluster"] = {
            "server": self.sandbox.url(name),
            "certificate-authority": str(authority.certificate),
        }
        config["users"][0]["user"] = {
            "client-certificate": str(pki.admin.certificate),
            "client-key": str(pki.admin.key),
        }
        path.write_text(yaml.safe_dump(config))
        return path
