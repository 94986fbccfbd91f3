import asyncio

from tests.support import wait_for_async
from vnodeslice_server.transport import proxy_handshakes
from vnodeslice_server.transport.proxy_handshakes import ProxyHandshakes


class Pools:
    paced = False

    def is_paced(self, address, now):
        return self.paced and address == "a"


async def test_an_address_gets_eight_handshakes_at_once_and_none_while_it_is_paced(monkeypatch):
    monkeypatch.setattr(proxy_handshakes, "_MAX_TURN_SECONDS", 3600)
    monkeypatch.setattr(proxy_handshakes, "_PACE_SECONDS", 3600)
    pools, begun, may_end = Pools(), [], asyncio.Event()
    handshakes = ProxyHandshakes(pools)

    async def handshake(address):
        async with handshakes.turn(address):
            begun.append(address)
            await may_end.wait()

    tasks = [asyncio.create_task(handshake(address)) for address in "a" * 20 + "b"]
    await wait_for_async(lambda: "b" in begun, "the other address")
    assert begun.count("a") == 8
    pools.paced = True
    may_end.set()
    await asyncio.gather(*tasks[:9])  # The ninth was already past the pacing.
    await handshake("b")
    assert begun.count("a") == 9
    tasks.pop(9).cancel()
    pools.paced = False
    await asyncio.gather(*tasks)
    assert begun.count("a") == 19


async def test_handshakes_that_stall_give_up_their_turns():
    handshakes = ProxyHandshakes(Pools())
    stalled = [handshakes.turn("a") for _ in range(9)]
    async with asyncio.timeout(30):
        for each in stalled:
            await each.__aenter__()
    assert not handshakes._queues["a"].head.locked()
    for each in stalled:
        await each.__aexit__(None, None, None)
