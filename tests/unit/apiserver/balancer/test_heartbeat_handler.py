import asyncio
from types import SimpleNamespace

from tests.support.model_ring import LEASE, balanced
from vnodeslice._api.kinds import Heartbeat, HeartbeatSpec, MemberReference
from vnodeslice._api.meta import ObjectMeta
from vnodeslice_server.balancer.heartbeat_handler import HeartbeatHandler
from vnodeslice_server.registry.strategy import Caller


async def test_a_member_may_wait_for_one_renewal_without_a_seat_and_no_more():
    world, answering, released = balanced("a", slices=1), asyncio.Event(), []

    async def renew(lease):
        await answering.wait()
        return LEASE

    heartbeats = HeartbeatHandler(
        SimpleNamespace(cache=world.cache, renew=renew, add_observer=world.cache.observers.append)
    )
    member = world.member("a").obj
    spec = HeartbeatSpec(member=MemberReference(name="a", uid=member.metadata.uid))
    heartbeat = Heartbeat(metadata=ObjectMeta(namespace="ns"), spec=spec)

    def beat(number):
        caller = Caller(member.status.registered_by)
        return asyncio.create_task(heartbeats.handle(heartbeat, caller, lambda: released.append(number)))

    beats = [beat(number) for number in range(3)]
    await asyncio.sleep(0)
    assert released == [0]
    beats[0].cancel()
    answering.set()
    await asyncio.wait(beats)
    assert (await beat(3)).status.lease_duration_seconds == LEASE
    assert released == [0, 3]
