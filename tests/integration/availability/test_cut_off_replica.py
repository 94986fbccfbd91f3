"""A replica that runs but cannot reach etcd. Failing readiness diverts only new connections from it."""

import asyncio
import json

from tests.support import API, Api, wait_for
from tests.support.links import HOST, Link
from vnodeslice_tools.sandbox import _folder


async def test_kube_apiserver_moves_to_another_replica_despite_its_open_connections(new_sandbox):
    sandbox = new_sandbox(replicas=2)

    def serve_from_server_1_alone(etcd_port):
        file = sandbox.directory / _folder.LAUNCHES
        launches = json.loads(file.read_text())
        launch = next(each for each in launches if each["name"] == "server-1")
        launch["command"].append(f"--etcd-servers=https://{HOST}:{etcd_port}")
        file.write_text(json.dumps(launches))
        sandbox.stop("server-0", grace_seconds=0)
        sandbox.restart("server-1")
        sandbox.restart("server-0", wait=False)
        wait_for(lambda: sandbox.log("server-0").read_text().count("serving on") == 2, "server-0")

    def check():
        with Api(sandbox) as api, Api(sandbox, "server-1") as cut_off:
            wait_for(lambda: api.get(f"{API}/rings").ok, "reads to reach server-0", timeout=20)
            wait_for(lambda: not cut_off.get("/readyz").ok, "its readiness to fail")
            for params, code in (({"resourceVersion": 0}, 200), ({"watch": 1}, 429), ({}, 503)):
                reply = cut_off.get(f"{API}/rings", params=params)
                assert (reply.status_code, reply.headers["Connection"]) == (code, "close")

    async with Link(sandbox.process("etcd-0").port, silence_seconds=60) as link:
        await asyncio.to_thread(serve_from_server_1_alone, link.port)
        with link.fault("cut"):
            await asyncio.to_thread(check)
