"""A node is lost: its server replica and etcd member go silent, and the replica stays a ready endpoint."""

import asyncio
import contextlib

from tests.chaos.control_plane import ETCDS, SERVERS
from tests.chaos.member import LEASE_SECONDS, NAMESPACE
from tests.chaos.workload import BUSY
from tests.support import wait_for_async
from tests.support.routing import Router
from vnodeslice_tools.fleet.records import now

_READY_ENDPOINT_SECONDS = 50
_SYMPTOMS = ("Work is paused", "is gone or evicted")


def _router(plane, *, per_request):
    return Router(
        plane.sandbox, [link.port for link in plane.service_links.values()], per_request=per_request
    )


async def _lose_node(run, rng, *, per_request):
    """Lose a member, the planner and etcd's leader. All keys must be at work while the endpoint is ready."""
    plane = run.plane
    planner = await wait_for_async(plane.planner, "a planner", timeout=200, interval=0.5)
    leader, victim = await plane.etcd_leader(), run.choose_victim(rng)
    healthy = [pod for pod in run.pods.live if pod is not victim]

    def symptoms():
        return {pod.identity: sum(map(pod.replica.log.read_text().count, _SYMPTOMS)) for pod in healthy}

    def all_keys_work():
        keys = (f"{NAMESPACE}/{name}" for name in BUSY)
        return all(
            any((work := pod.last_finished(key)) and work.start > lost_at for pod in healthy) for key in keys
        )

    async with _router(plane, per_request=per_request):
        before = symptoms()
        with plane.frozen(planner), plane.frozen(leader):
            await victim.kill()
            lost_at = now()
            await run.expect(
                all_keys_work, "every key to be at work without the node", _READY_ENDPOINT_SECONDS
            )
            took = now() - lost_at
            await asyncio.sleep(_READY_ENDPOINT_SECONDS - took)
            paused = [identity for identity, count in symptoms().items() if count > before[identity]]
    if paused:
        run.violate(f"{paused} paused or lost their leases because another node was lost")
    run.tally["lost nodes that paused no healthy member"] += not paused
    return f"{victim.identity}, {planner} and {leader}, and all keys had been reconciled after {took:.0f} s"


async def lose_node_routed_by_connection(run, rng):
    return await _lose_node(run, rng, per_request=False)


async def lose_node_routed_by_request(run, rng):
    return await _lose_node(run, rng, per_request=True)


async def lose_node_among_other_faults(run, rng):
    """The faults in members run beside this one, so it leaves the members alone and expects nothing."""
    names, per_request = [rng.choice(SERVERS), rng.choice(ETCDS)], rng.random() < 0.5
    async with _router(run.plane, per_request=per_request):
        with contextlib.ExitStack() as stack:
            for name in names:
                stack.enter_context(run.plane.frozen(name))
            await asyncio.sleep(seconds := LEASE_SECONDS * rng.uniform(1, 3))
    return (
        f"{' and '.join(names)} for {seconds:.1f} s, routed by {'request' if per_request else 'connection'}"
    )
