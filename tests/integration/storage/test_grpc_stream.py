"""How a stream to a real etcd connects and ends. The store's tests cover the streams that keep working."""

import asyncio
import contextlib
import socket
from dataclasses import replace

import pytest
from aetcd import rpc

from tests.support.links import HOST, Link
from tests.support.widgets import etcd_options
from vnodeslice_certs import issue, new_authority
from vnodeslice_server.storage import grpc_stream
from vnodeslice_server.storage.grpc_stream import GrpcStream, StreamEnded


@pytest.fixture
def options(sandbox):
    return etcd_options(sandbox)


def open_stream(options, address=None, method="LeaseKeepAlive"):
    tls = options.tls_context()
    tls.set_alpn_protocols(["h2"])
    types = rpc.LeaseKeepAliveRequest, rpc.LeaseKeepAliveResponse
    stream = GrpcStream(address or options.endpoints[0], tls, f"/etcdserverpb.Lease/{method}", *types)
    stream.send(rpc.LeaseKeepAliveRequest(ID=7))
    return stream


async def first_response(stream):
    async def read():
        async with contextlib.aclosing(stream.responses()) as responses:
            return await anext(responses)

    return await asyncio.create_task(read())


async def test_the_error_carries_the_reason_that_the_server_gave(options):
    assert (await first_response(open_stream(options))).ID == 7
    with pytest.raises(StreamEnded, match="unknown method Nothing"):
        await first_response(open_stream(options, method="Nothing"))


async def test_both_certificates_are_verified(options):
    other = new_authority("other")
    with pytest.raises(StreamEnded, match="certificate verify failed"):
        await first_response(open_stream(replace(options, ca=other.certificate_pem)))
    untrusted = issue(other, "untrusted", client=True)
    options = replace(options, certificate=untrusted.certificate_pem, key=untrusted.key_pem)
    with pytest.raises(StreamEnded):
        await first_response(open_stream(options))


async def test_a_refused_connection_ends_the_stream(options):
    with socket.socket() as not_listening:
        not_listening.bind((HOST, 0))
        with pytest.raises(StreamEnded, match="Errno"):
            await first_response(open_stream(options, f"{HOST}:{not_listening.getsockname()[1]}"))


async def test_a_handshake_that_gets_no_answer_times_out(options, monkeypatch):
    monkeypatch.setattr(grpc_stream, "_CONNECT_SECONDS", 0.1)
    with socket.create_server((HOST, 0)) as silent, pytest.raises(StreamEnded, match="TimeoutError"):
        await first_response(open_stream(options, f"{HOST}:{silent.getsockname()[1]}"))


async def test_the_next_address_of_a_name_is_tried_if_the_first_refuses(sandbox, options, monkeypatch):
    with socket.socket() as not_listening:
        not_listening.bind((HOST, 0))
        addresses = [not_listening.getsockname(), (HOST, sandbox.process("etcd-0").port)]

        async def resolve(*_, **__):
            return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", address) for address in addresses]

        monkeypatch.setattr(asyncio.get_running_loop(), "getaddrinfo", resolve)
        assert (await first_response(open_stream(options, f"localhost:{addresses[0][1]}"))).ID == 7


@pytest.mark.parametrize("cause", ["closed by the test", "Connection lost"])
async def test_a_waiting_reader_learns_why_the_stream_ended(sandbox, options, cause):
    async with Link(sandbox.process("etcd-0").port, silence_seconds=600) as link:
        stream, answered = open_stream(options, f"{HOST}:{link.port}"), asyncio.Event()

        async def read():
            async for _ in stream.responses():
                answered.set()

        reader = asyncio.create_task(read())
        await answered.wait()
        if cause == "Connection lost":
            with link.fault("cut"):
                pass
        else:
            stream.close(cause)
        with pytest.raises(StreamEnded, match=cause):
            await reader


async def test_a_stream_that_is_closed_before_it_connects_delivers_nothing(options):
    stream = open_stream(options)
    stream.close("closed by the test")
    with pytest.raises(StreamEnded, match="closed by the test"):
        await first_response(stream)
