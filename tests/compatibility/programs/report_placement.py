"""A member of three rings, one for each shardBy mode, that reports which work it is given.

The arguments are its identity and a JSON file of settings. It prints one line of JSON for each line of input.
"""

import asyncio
import contextlib
import json
import socket
import sys
from pathlib import Path

from vnodeslice import ApiError, Controller, Member, NotOwned, PermanentError, Requeue, Resource

RBAC = "rbac.authorization.k8s.io/v1"


class RingMember:
    def __init__(self, shard_by, identity, settings):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self._port = listener.getsockname()[1]
        self.member = Member(
            shard_by.lower(),
            namespace=settings["namespace"],
            identity=identity,
            health_host="127.0.0.1",
            health_port=self._port,
        )
        self._hold_keys = settings["keys"]
        self._singletons = set()
        self._reconciled = {}
        self._outcomes = iter([])

        def resource(name, **options):
            return Resource(name, label_selector=settings["selector"], **options)

        self._children = [resource("v1/configmaps")]
        if shard_by != "UID":  # A ring sharded by UID refuses key=.
            self._children.append(
                resource("v1/secrets", key=lambda s: s["metadata"]["annotations"]["parent"])
            )
        self._controllers = [
            Controller(
                member=self.member, resource=resource(name), owns=self._children, reconcile=self._record
            )
            for name in (f"{RBAC}/roles", f"{RBAC}/clusterroles")
        ]
        for name in settings["keys"]:
            self._controllers[0].singleton(name, self._run_singleton)

    async def _record(self, request):
        children = [child for resource in self._children for child in request.children(resource)]
        self._reconciled[request.key] = sorted(child["kind"] for child in children)
        if isinstance(outcome := next(self._outcomes, None), Exception):
            raise outcome
        return outcome

    async def _run_singleton(self, held):
        self._singletons.add(held.key)
        try:
            await asyncio.Event().wait()
        finally:
            self._singletons.remove(held.key)

    async def report(self):
        self._reconciled.clear()
        # The first reconciles end in different ways, so that the metrics show each result.
        self._outcomes = iter([ValueError(), PermanentError(), ApiError(409, "Conflict"), Requeue(after=60)])
        for controller in self._controllers:
            controller.enqueue_all()
        await asyncio.sleep(0.3)  # The test asks again if the report is incomplete.
        held = []
        for key in self._hold_keys:
            with contextlib.suppress(NotOwned):
                async with self.member.hold(key):
                    held.append(key)
        work = {"reconciled": self._reconciled, "singletons": sorted(self._singletons), "held": sorted(held)}
        return {"port": self._port, "work": work}


async def main(identity, settings_file):
    settings = json.loads(Path(settings_file).read_bytes())
    rings = {shard_by: RingMember(shard_by, identity, settings) for shard_by in ("Name", "Namespace", "UID")}
    async with contextlib.AsyncExitStack() as stack:
        for ring in rings.values():
            await stack.enter_async_context(ring.member)
        while await asyncio.to_thread(sys.stdin.readline):
            reports = await asyncio.gather(*(ring.report() for ring in rings.values()))
            print(json.dumps(dict(zip(rings, reports, strict=True))), flush=True)


asyncio.run(main(*sys.argv[1:]))
