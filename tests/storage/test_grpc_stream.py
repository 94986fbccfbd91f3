"""How a stream to the real etcd ends. The store's tests cover those that go well."""

import contextlib
import socket

import pytest

from vnodeslice_certs import issue, new_authority
from vnodeslice_server.storage.grpc_stream import Ended, Pem, Stream

RENEW = "/etcdserverpb.Lease/LeaseKeepAlive"


@pytest.fixture
def pem(sandbox):
    pki = sandbox.pki
    files = (pki.etcd_ca.certificate, pki.etcd_client.certificate, pki.etcd_client.key)
    return Pem(*(file.read_bytes() for file in files))


@pytest.fixture
def address(sandbox):
    return sandbox.url("etcd-0").removeprefix("https://")


async def ask(address, pem, method=RENEW):
    with contextlib.closing(Stream(address, pem, method, ())) as stream:
        stream.send(b"")
        return await stream.read()


async def test_the_server_s_reason_is_passed_on(address, pem):
    assert len(await ask(address, pem)) == 1
    with pytest.raises(Ended, match="unknown method Nothing"):
        await ask(address, pem, "/etcdserverpb.Lease/Nothing")


async def test_both_ends_are_verified(address, pem):
    other = new_authority("other")
    with pytest.raises(Ended, match="certificate verify failed"):
        await ask(address, pem._replace(ca=other.certificate_pem))
    stranger = issue(other, "stranger", client=True)
    with pytest.raises(Ended):
        await ask(address, Pem(pem.ca, stranger.certificate_pem, stranger.key_pem))


async def test_a_refused_connection_ends_it(pem):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        with pytest.raises(Ended, match="Errno"):
            await ask(f"127.0.0.1:{unheard.getsockname()[1]}", pem)
