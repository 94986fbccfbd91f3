"""A failed connection is explained in plain words, without Python's reprs or a proxy's password."""

import asyncio
import socket

import pytest

from tests.support.kubeconfigs import EchoServer, connect_proxy
from vnodeslice._kube.connection import Connection
from vnodeslice._kube.credentials import Credentials
from vnodeslice._kube.errors import Unreachable


@pytest.mark.parametrize("method", ["GET", "DELETE"])
async def test_each_failure_names_its_cause(tmp_path, method):
    async def cause(**cluster):
        credentials = Credentials.load(server.kubeconfig({"token": "t"}, **cluster))
        async with Connection(credentials) as connection:
            with pytest.raises(Unreachable) as caught:
                await connection.request(method, "/api", timeout=30)
        return str(caught.value).removeprefix(f"{method} {credentials.server}/api: ")

    async def cause_of_answer(answer):
        async def handle(reader, writer):
            await reader.readuntil(b"\r\n\r\n")
            writer.write(answer)
            writer.close()

        async with await asyncio.start_server(handle, "127.0.0.1", 0) as listener:
            return await cause(server=f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}")

    async with EchoServer(tmp_path).running() as server:
        with socket.socket() as unused:
            unused.bind(("127.0.0.1", 0))
            closed = f"127.0.0.1:{unused.getsockname()[1]}"
            assert await cause(server=f"https://{closed}") == "cannot connect: Connection refused"
            refused = await cause(**{"proxy-url": f"http://me:secret@{closed}"})
            assert refused == f"cannot connect to the proxy {closed}: Connection refused"
        async with connect_proxy(server.port, b"403 Forbidden") as (proxy, _):
            forbidden = await cause(**{"proxy-url": f"http://me:secret@{proxy}"})
            assert forbidden == "the proxy answered 403 Forbidden"
        plain = await cause(server=f"https://127.0.0.1:{server.plain_port}")
        assert plain.startswith("cannot connect: TLS failed: ")
        assert "_ssl.c" not in plain
        assert await cause(**{"certificate-authority": "other.crt"}) == (
            "the server's certificate is not trusted: unable to get local issuer certificate. "
            "Check the cluster's certificate-authority and tls-server-name"
        )
        assert await cause_of_answer(b"") == "the server closed the connection"
        cut_off = b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n{"
        assert await cause_of_answer(cut_off) == "the answer was cut off or damaged"
        assert (await cause_of_answer(b"SSH-2.0\r\n\r\n")).startswith("the answer is not valid HTTP: ")
