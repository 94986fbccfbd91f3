"""Real controllers on a ring that balances by load."""

import asyncio

from tests.support import wait_for_async
from vnodeslice import Requeue


async def test_slices_move_away_from_the_member_whose_keys_cost_more(env):
    env.create_ring(balanceBy="Load")
    keys, expensive = env.create(*(f"item-{number}" for number in range(40))), set()

    async def by_time(request):
        await asyncio.sleep(0.1 if request.key in expensive else 0)
        return Requeue(after=1)

    def by_charge(request):
        request.charge(0.001)
        return Requeue(after=1)

    a = await env.start(by_time, identity="a", workers=6)
    b = await env.start(by_charge, identity="b")
    await env.settled(a.member, b.member)
    await wait_for_async(lambda: all(a.member.owns(key) or b.member.owns(key) for key in keys), "the barrier")
    expensive.update(filter(a.member.owns, keys))

    await wait_for_async(lambda: any(map(b.member.owns, expensive)), "a move", timeout=120, interval=0.5)
    members = env.api.read(f"{env.base}/members")["items"]
    loads = {member["spec"]["identity"]: member["status"]["load"] for member in members}
    assert loads["a"]["cost"] > 10 * loads["b"]["cost"] > 0
    assert (loads["a"]["workers"], loads["a"]["objects"] + loads["b"]["objects"]) == (6, 40)
