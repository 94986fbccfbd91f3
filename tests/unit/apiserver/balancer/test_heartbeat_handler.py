import asyncio
from types import SimpleNamespace

from tests.support.model_ring import LEASE, balanced
from vnodeslice._api.kinds import Heartbeat, HeartbeatSpec, MemberReference
from vnodeslice._api.meta import ObjectMeta
from vnodeslice_server.balancer.heartbeat_handler import HeartbeatHandler
from vnodeslice_server.registry.strategy import Caller


async def test_a_member_may_wait_for_one_renewal_without_a_seat_and_no_more():
    model, etcd_responds, released = balanced("a", slices=1), asyncio.Event(), []

    async def renew(lease):
        await etcd_responds.wait()
        return LEASE

    heartbeats = HeartbeatHandler(
        SimpleNamespace(cache=model.cache, renew=renew, add_observer=model.cache.observers.append)
    )
    member = model.member("a").obj
    spec = HeartbeatSpec(member=MemberReference(name="a", uid=member.metadata.uid))
    heartbeat = Heartbeat(metadata=ObjectMeta(namespace="ns"), spec=spec)

    def send(number):
        caller = Caller(member.status.registered_by)
        return asyncio.create_task(heartbeats.handle(heartbeat, caller, lambda: released.append(number)))

    requests = [send(number) for number in range(3)]
    await asyncio.sleep(0)
    assert released == [0]
    requests[0].cancel()
    etcd_responds.set()
    await asyncio.wait(requests)
    assert (await send(3)).status.lease_duration_seconds == LEASE
    assert released == [0, 3]
