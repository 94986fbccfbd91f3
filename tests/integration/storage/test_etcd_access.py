"""The storage layer when etcd's name moves in DNS, or etcd's authentication is on."""

import asyncio
import socket

import pytest

from tests.support import wait_for_async
from tests.support.widgets import connect
from vnodeslice_server.storage import etcd as etcd_module
from vnodeslice_server.storage.errors import Unavailable


@pytest.fixture(scope="module")
def sandbox(new_module_sandbox):
    return new_module_sandbox(replicas=0)


class NameServer(asyncio.DatagramProtocol):
    """Gives every name the IPv4 `address`. While that is None, no name exists."""

    address = None
    lookups = 0

    def connection_made(self, transport):
        self.transport = transport

    def datagram_received(self, query, client):
        question = query[12 : query.index(0, 12) + 5]
        wants_ipv4 = question[-4:-2] == b"\0\1"
        self.lookups += wants_ipv4
        found = wants_ipv4 and self.address is not None
        header = query[:2] + bytes([0x85, 0x80 if self.address else 0x83, 0, 1, 0, found, 0, 0, 0, 0])
        answer = b"\xc0\x0c\0\1\0\1\0\0\0\0\0\4" + socket.inet_aton(self.address) if found else b""
        self.transport.sendto(header + question + answer, client)


@pytest.fixture
async def named_etcd(sandbox, monkeypatch):
    """Yields a name server, and a function that asks etcd for its status under a name from that server."""
    transport, dns = await asyncio.get_running_loop().create_datagram_endpoint(NameServer, ("127.0.0.1", 0))
    options = (*etcd_module._CHANNEL_OPTIONS, ("grpc.ssl_target_name_override", "localhost"))
    monkeypatch.setattr(etcd_module, "_CHANNEL_OPTIONS", options)
    dns_port, port = transport.get_extra_info("sockname")[1], sandbox.process("etcd-0").port
    target = f"dns://127.0.0.1:{dns_port}/etcd.test.:{port}"
    etcd = connect(sandbox, addresses=[target])

    async def answers():
        try:
            return await etcd.status(target)
        except Unavailable:
            return None

    yield dns, answers
    await etcd.close()
    transport.close()


async def test_a_member_is_found_at_its_new_address(sandbox, named_etcd):
    dns, answers = named_etcd
    with socket.socket() as old:
        old.bind(("127.0.0.2", sandbox.process("etcd-0").port))  # It does not listen, so it refuses.
        dns.address = "127.0.0.2"
        assert not await answers()
        dns.address = "127.0.0.1"
        # With gRPC's default, the next lookup would come after 30 s.
        await wait_for_async(answers, "etcd at its new address", 20)


async def test_a_missing_name_is_looked_up_again_at_each_poll(named_etcd):
    dns, answers = named_etcd
    for polls in range(1, 6):
        assert not await answers()
        assert dns.lookups >= polls
    dns.address = "127.0.0.1"
    assert await answers()


async def test_a_watch_that_etcd_denies_gives_the_reason_and_the_remedy(sandbox):
    """This test comes last, because it leaves authentication on."""
    for command in (
        "user add root --no-password",
        "user grant-role root root",
        "user add etcd-client --no-password",
        "role add prefix",
        "role grant-permission prefix --prefix readwrite /ours/",
        "user grant-role etcd-client prefix",
        "auth enable",
    ):
        sandbox.etcdctl("etcd-0", *command.split())
    etcd = connect(sandbox, "/ours")
    try:
        revision = await etcd.revision()
        with pytest.raises(Unavailable, match=r"permission denied.*outside its prefix"):
            await anext(etcd.watch(revision))
    finally:
        await etcd.close()
