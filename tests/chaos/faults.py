"""The faults. Each is a coroutine that does its harm, undoes it, and returns what it did."""

import asyncio
import contextlib

from tests.chaos.links import BOTH, DOWN, UP
from tests.chaos.plane import APISERVER, ETCDS, QUOTA_MIB, SERVERS
from tests.support import wait_for_async

LEASE_SECONDS = 10  # the default. With less, a busy machine can keep a cancelled handler past its deadline
_SPOILS = [("cut", BOTH), *((how, way) for how in ("stall", "drop") for way in (UP, DOWN, BOTH))]


def _a_while(rng):
    """Well within a lease, about when it runs out, or well beyond."""
    return LEASE_SECONDS * rng.uniform(*rng.choice([(0.1, 0.5), (0.5, 1.2), (1.2, 1.6)]))


async def _spoil(links, rng, only=None):
    (how, directions), seconds = rng.choice(_SPOILS), _a_while(rng)
    with contextlib.ExitStack() as stack:
        for link in links:
            stack.enter_context(link.spoiled(how, directions, only))
        await asyncio.sleep(seconds)
    return f"{how} {' and '.join(directions)} for {seconds:.1f} s"


async def _upset(plane, name, how, rng):
    seconds = _a_while(rng)
    if how == "freeze":
        with plane.frozen(name):
            await asyncio.sleep(seconds)
    else:
        await plane.stop(name, gently=how == "terminate")
        await asyncio.sleep(seconds / 4)
        await plane.restart(name)
    return name


# Members.


async def kill_member(run, rng):
    await (pod := run.mortal(rng)).kill()
    return pod.identity


async def terminate_member(run, rng):
    await (pod := run.mortal(rng)).terminate()
    return pod.identity


async def _freeze_member(run, pod, seconds):
    pod.may_overrun()
    with run.pods.frozen(pod):
        await asyncio.sleep(seconds)
    await pod.lasts(2)
    return f"{pod.identity} for {seconds:.1f} s"


async def freeze_member(run, rng):
    return await _freeze_member(run, run.mortal(rng), _a_while(rng))


async def freeze_member_past_its_lease(run, rng):
    return await _freeze_member(run, run.mortal(rng), 1.6 * LEASE_SECONDS)


async def spoil_member_link(run, rng):
    pod = rng.choice(run.pods.live)
    return f"{pod.identity}: {await _spoil([pod.link], rng)}"


async def spoil_some_member_connections(run, rng):
    """So that a watch lags or dies while heartbeats go on, or the other way round."""
    pod, chooser = rng.choice(run.pods.live), type(rng)(rng.random())
    return f"{pod.identity}: {await _spoil([pod.link], rng, lambda: chooser.random() < 0.5)}"


async def jump_wall_clock(run, rng):
    pod, seconds = rng.choice(run.pods.live), rng.choice([-1, 1]) * rng.choice([30, 3600, 40 * 86_400])
    pod.tell(f"jump {seconds}")
    return f"{pod.identity} to {seconds:+} s"


async def block_event_loop(run, rng):
    pod, seconds = run.mortal(rng), 2 * _a_while(rng)
    pod.may_overrun()
    pod.tell(f"block {seconds}")
    await pod.lasts(seconds)
    return f"{pod.identity} for {seconds:.1f} s"


async def _hang(run, rng, style):
    """Hang one handler, then try to get its slice away."""
    pod, how = run.mortal(rng, style), rng.choice(["polite", "stubborn"])
    then = rng.choice(["drained", "terminated", "cut off"])
    if how == "stubborn":
        pod.may_overrun()
    pod.tell(f"hang {how}")
    await asyncio.sleep(1)
    if then == "drained":
        with run.workload.draining(pod.identity):
            await pod.lasts(3 * LEASE_SECONDS if how == "stubborn" else LEASE_SECONDS)
    elif then == "terminated":
        await pod.terminate()
    else:
        with pod.link.spoiled("cut"):
            await pod.lasts(1.5 * LEASE_SECONDS)
    pod.tell("unhang")
    return f"{pod.identity}, {how}, then {then}"


async def hang_async_handler(run, rng):
    return await _hang(run, rng, "async")


async def hang_threaded_handler(run, rng):
    return await _hang(run, rng, "threaded")


async def roll_members(run, rng):
    """As a Deployment does: one more starts, and an old one is told to go once the new one is at work."""
    old = [pod for pod in run.pods.live if pod not in run.spared]
    for pod in old:
        if new := await run.pods.replace(pod):
            await new.gets_to_work()
        await pod.terminate()
    return f"{len(old)} members"


# The control plane.


async def _upset_server(run, rng, how, planning):
    plane = run.plane
    planner = await wait_for_async(plane.planner, "a planner", timeout=200, interval=0.5)
    name, other = sorted(SERVERS, key=lambda server: (server == planner) != planning)
    if how != "freeze" and name in run.spared:  # have the two change places first

        async def deposed():
            return await plane.planner() not in (planner, None)

        with contextlib.ExitStack() as stack:
            for link in plane.back[planner]:
                stack.enter_context(link.spoiled("cut"))
            await wait_for_async(deposed, "the other replica to plan", timeout=200, interval=0.5)
        name = other
    return await _upset(plane, name, how, rng)


def _three_ways(what, upset):
    def fault(how):
        async def inflict(run, rng):
            return await upset(run, rng, how)

        inflict.__name__ = f"{how}_{what}"
        return inflict

    return [fault(how) for how in ("kill", "terminate", "freeze")]


async def _upset_etcd_leader(run, rng, how):
    return await _upset(run.plane, await run.plane.etcd_leader(), how, rng)


async def spoil_server_link(run, rng):
    name = rng.choice(SERVERS)
    return f"{name}: {await _spoil([run.plane.front[name]], rng)}"


async def spoil_etcd_links(run, rng):
    name, count = rng.choice(SERVERS), rng.choice([1, 2, 3, 3])
    return f"{count} of {name}: {await _spoil(rng.sample(run.plane.back[name], count), rng)}"


async def lose_quorum(run, rng):
    names, seconds = rng.sample(ETCDS, rng.choice([2, 2, 3])), _a_while(rng)
    for name in names:
        await run.plane.stop(name)
    await asyncio.sleep(seconds)
    await run.plane.restart(*names)
    return f"{', '.join(names)} for {seconds:.1f} s"


async def compact_etcd(run, rng):
    """Past a replica that is cut off, so that it cannot resume its watch."""
    name = rng.choice(SERVERS)
    with contextlib.ExitStack() as stack:
        for link in run.plane.back[name]:
            stack.enter_context(link.spoiled("cut"))
        await asyncio.sleep(2)
        await run.plane.compact(run.observers.truth.revision)
    return f"behind the back of {name}"


async def fill_etcd(run, rng):
    plane, seconds = run.plane, _a_while(rng)
    leader = await plane.etcd_leader()
    for number in range(4 * QUOTA_MIB):
        answer = await plane.etcd(
            leader, "kv/put", timeout=30, key=b"/junk/%d" % number, value=bytes(1 << 20)
        )
        if "database space exceeded" in answer.get("error", ""):
            break
    else:
        raise AssertionError(f"etcd did not fill up: {answer}")
    await asyncio.sleep(seconds)
    await asyncio.to_thread(plane.sandbox.etcdctl, leader, "del", "--prefix", "/junk/")

    async def disarmed():
        for name in ETCDS:
            await plane.etcd(name, "maintenance/defragment", timeout=60)
        await asyncio.to_thread(plane.sandbox.etcdctl, leader, "alarm", "disarm", check=False)
        return "error" not in await plane.etcd(leader, "kv/put", key=b"/junk/probe")

    await plane.compact(await run.observers.caught_up(leader))
    await wait_for_async(disarmed, "etcd to take writes again", timeout=120, interval=1)
    return f"for {seconds:.1f} s"


# The whole API, for several leases. These come alone.

_OUTAGE_SECONDS = 3 * LEASE_SECONDS


async def outage_of_kube_apiserver(run, rng):
    await run.plane.stop(APISERVER)
    await asyncio.sleep(_OUTAGE_SECONDS)
    run.outage_ends()
    await run.plane.restart(APISERVER)
    return "killed"


async def outage_of_both_servers(run, rng):
    mortal = [name for name in SERVERS if name not in run.spared]
    with contextlib.ExitStack() as stack:
        for name in SERVERS:
            await run.plane.stop(name) if name in mortal else stack.enter_context(run.plane.frozen(name))
        await asyncio.sleep(_OUTAGE_SECONDS)
        run.outage_ends()
    await run.plane.restart(*mortal)
    return f"{', '.join(mortal)} killed, any other frozen"


async def outage_of_the_network(run, rng):
    how = rng.choice(["cut", "stall", "drop"])
    with contextlib.ExitStack() as stack:
        for pod in run.pods.live:
            stack.enter_context(pod.link.spoiled(how))
        await asyncio.sleep(_OUTAGE_SECONDS)
        run.outage_ends()
    return how


MEMBER_FAULTS = [
    kill_member,
    terminate_member,
    freeze_member,
    freeze_member_past_its_lease,
    block_event_loop,
    hang_async_handler,
    hang_threaded_handler,
    roll_members,
]
SURROUNDINGS_FAULTS = [spoil_member_link, spoil_some_member_connections, jump_wall_clock]
PLANE_FAULTS = [
    *_three_ways("replica", lambda run, rng, how: _upset_server(run, rng, how, planning=False)),
    *_three_ways("planner", lambda run, rng, how: _upset_server(run, rng, how, planning=True)),
    *_three_ways("etcd_leader", _upset_etcd_leader),
    *_three_ways("kube_apiserver", lambda run, rng, how: _upset(run.plane, APISERVER, how, rng)),
    *[spoil_server_link, spoil_etcd_links] * 2,
    lose_quorum,
    compact_etcd,
    fill_etcd,
]
OUTAGES = [outage_of_kube_apiserver, outage_of_both_servers, outage_of_the_network]
BY_NAME = {fault.__name__: fault for fault in [*MEMBER_FAULTS, *SURROUNDINGS_FAULTS, *PLANE_FAULTS, *OUTAGES]}
