"""`why` and the page on a key, for the names that RBAC allows."""

import asyncio
import json
import socket

import pytest

from tests.support import wait_for_async
from tests.support.commands import call
from vnodeslice import PermanentError
from vnodeslice_tools.errors import ToolError

ROLES = "rbac.authorization.k8s.io/v1/roles"
NAMES = ["pod reader", " a:b+c&key=d#e?f;g\\ ", "\xe9\u3000\U0001f600", "a\n\x1b[31m", "long " * 100]


@pytest.mark.parametrize("shard_by", ["Name", "UID"])
async def test_why_answers_for_any_name(env, sandbox, shard_by):
    async def fail(request):
        raise PermanentError(f"error {NAMES.index(request.name)}")

    async def why(name, *options):
        common = ["--resource", ROLES, "--kubeconfig", sandbox.kubeconfig, "-n", env.namespace]
        return await asyncio.to_thread(call, "why", "web", f"{env.namespace}/{name}", *common, *options)

    def reported():
        members = env.api.read(f"{env.base}/members")["items"]
        return [member["status"].get("health", {}).get("failingCount") for member in members] == [len(NAMES)]

    env.create_ring(slices=1, shardBy=shard_by)
    for name in NAMES:
        path = f"/apis/rbac.authorization.k8s.io/v1/namespaces/{env.namespace}/roles"
        env.api.create(path, {"metadata": {"name": name}})
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    await env.start(fail, resource=ROLES, health_host="127.0.0.1", health_port=port)
    await wait_for_async(reported, "the failing keys", interval=0.1)

    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for index, name in enumerate(NAMES):
            report = json.loads(await why(name, "-o", "json"))
            assert report["health"]["key"] == f"{env.namespace}/{name}"
            assert f"error {index}" in report["cause"]
            # Without the health port, the cause comes from the Member's status.
            text = await why(name, "--address", f"127.0.0.1:{closed.getsockname()[1]}")
            assert f"error {index}" in text.splitlines()[-1]
            assert "\x1b" not in text
    with pytest.raises(ToolError, match="not a valid key"):
        await why("\udcff")
