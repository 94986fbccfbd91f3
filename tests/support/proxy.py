"""A loopback proxy in front of a sandbox's kube-apiserver, which injects faults into chosen requests."""

import asyncio
import contextlib
import json
import ssl

import aiohttp
import yaml
from aiohttp import web
from yarl import URL


def status(code, reason, message=""):
    return {"kind": "Status", "apiVersion": "v1", "code": code, "reason": reason, "message": message}


def answer(code, reason=None, **headers):
    """Return a fault that answers with a Status or, if there is no reason, with plain text."""

    async def fault(request):
        if reason is None:
            return web.Response(status=code, text="not now\n", headers=headers)
        return web.json_response(status(code, reason), status=code, headers=headers)

    return fault


def error_event(code, reason):
    async def fault(request):
        return web.Response(text=json.dumps({"type": "ERROR", "object": status(code, reason)}) + "\n")

    return fault


async def truncated_line(request):
    return web.Response(text='{"type":"ADDED","object":{"metadata":{"na')


async def silence(request):
    await web.StreamResponse().prepare(request)
    await asyncio.Event().wait()


def is_watch(request):
    return "watch" in request.query and "sendInitialEvents" not in request.query


def is_list(request):
    """Whether the request begins a full list, and is not a probe, a later page or a WatchList."""
    return request.query.get("limit", "1") != "1" and "continue" not in request.query


class Proxy:
    def __init__(self, sandbox, folder):
        self.kubeconfig = folder / "proxied-kubeconfig"
        self.requests = []
        self._sandbox = sandbox
        self._rules = []
        self._streams = {}

    def inject(self, plural, fault, when=lambda request: True, times=float("inf")):
        """Add a rule and return it. Its `hits` counts its matches, and setting its `times` to 0 ends it."""
        rule = {"plural": plural, "fault": fault, "when": when, "times": times, "hits": 0}
        self._rules.append(rule)
        return rule

    def cut_watches(self, plural):
        for task, request in self._streams.items():
            if request.path.endswith(plural):
                request.transport.abort()
                task.cancel()

    def watches(self, plural):
        """Return the watches that are open."""
        return [request for request in self._streams.values() if request.path.endswith(plural)]

    def seen(self, plural, when=lambda request: True):
        return [request for request in self.requests if plural in request.path.split("/") and when(request)]

    async def forward(self, request):
        headers = {name: request.headers[name] for name in _FORWARDED if name in request.headers}
        url = URL(self._sandbox.url() + request.raw_path, encoded=True)
        body = await request.read()
        async with self._session.request(request.method, url, headers=headers, data=body or None) as upstream:
            if "watch" not in request.query:
                headers = {"Content-Type": upstream.headers["Content-Type"]}
                return web.Response(status=upstream.status, body=await upstream.read(), headers=headers)
            response = web.StreamResponse(status=upstream.status)
            self._streams[asyncio.current_task()] = request
            try:
                with contextlib.suppress(ConnectionError):
                    await response.prepare(request)
                    async for chunk in upstream.content.iter_any():
                        await response.write(chunk)
            finally:
                del self._streams[asyncio.current_task()]
            return response

    async def _handle(self, request):
        self.requests.append(request)
        for rule in self._rules:
            if (
                rule["hits"] < rule["times"]
                and rule["plural"] in request.path.split("/")
                and rule["when"](request)
            ):
                rule["hits"] += 1
                return await rule["fault"](request)
        return await self.forward(request)

    @contextlib.asynccontextmanager
    async def running(self):
        tls = ssl.create_default_context(cafile=self._sandbox.pki.cluster_ca.certificate)
        app = web.Application(client_max_size=8 << 20)
        app.router.add_route("*", "/{path:.*}", self._handle)
        runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1, access_log=None)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        config = yaml.safe_load(self._sandbox.kubeconfig.read_text())
        config["clusters"][0]["cluster"] = {"server": f"http://127.0.0.1:{runner.addresses[0][1]}"}
        self.kubeconfig.write_text(yaml.safe_dump(config))
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(ssl=tls, limit=0)) as self._session:
            try:
                yield self
            finally:
                await runner.cleanup()


_FORWARDED = ("Authorization", "Accept", "Content-Type")
