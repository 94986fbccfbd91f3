"""The faults. Each is a coroutine that injects a fault, ends it, and returns a description for the log."""

import asyncio
import contextlib

from tests.chaos import handler_faults, node_faults, solo_faults
from tests.chaos.control_plane import APISERVER, ETCDS, QUOTA_MIB, SERVERS
from tests.chaos.member import LEASE_SECONDS
from tests.support import wait_for_async
from tests.support.links import BOTH, DOWN, UP

_LINK_FAULTS = [("cut", BOTH), *((how, way) for how in ("stall", "drop") for way in (UP, DOWN, BOTH))]


def _random_duration(rng):
    """Choose a duration that is well under a lease, about one lease, or well over a lease."""
    return LEASE_SECONDS * rng.uniform(*rng.choice([(0.1, 0.5), (0.5, 1.2), (1.2, 1.6)]))


async def _disrupt_links(links, rng, only=None):
    (how, directions), seconds = rng.choice(_LINK_FAULTS), _random_duration(rng)
    with contextlib.ExitStack() as stack:
        for link in links:
            stack.enter_context(link.fault(how, directions, only))
        await asyncio.sleep(seconds)
    return f"{how} {' and '.join(directions)} for {seconds:.1f} s"


async def _disrupt_process(plane, name, how, rng):
    seconds = _random_duration(rng)
    if how == "freeze":
        with plane.frozen(name):
            await asyncio.sleep(seconds)
    else:
        await plane.stop(name, gracefully=how == "terminate")
        await asyncio.sleep(seconds / 4)
        await plane.restart(name)
    return name


# Faults in members.


async def kill_member(run, rng):
    await (pod := run.choose_victim(rng)).kill()
    return pod.identity


async def terminate_member(run, rng):
    await (pod := run.choose_victim(rng)).terminate()
    return pod.identity


async def _freeze_member(run, pod, seconds):
    pod.allow_overdue_exit()
    with run.pods.frozen(pod):
        await asyncio.sleep(seconds)
    await pod.sleep_while_running(2)
    return f"{pod.identity} for {seconds:.1f} s"


async def freeze_member(run, rng):
    return await _freeze_member(run, run.choose_victim(rng), _random_duration(rng))


async def freeze_member_past_its_lease(run, rng):
    return await _freeze_member(run, run.choose_victim(rng), 1.6 * LEASE_SECONDS)


async def disrupt_member_link(run, rng):
    pod = rng.choice(run.pods.live)
    return f"{pod.identity}: {await _disrupt_links([pod.link], rng)}"


async def disrupt_some_member_connections(run, rng):
    """This makes a watch lag or die while heartbeats go on, or the other way round."""
    pod, chooser = rng.choice(run.pods.live), type(rng)(rng.random())
    return f"{pod.identity}: {await _disrupt_links([pod.link], rng, lambda: chooser.random() < 0.5)}"


async def jump_wall_clock(run, rng):
    pod, seconds = rng.choice(run.pods.live), rng.choice([-1, 1]) * rng.choice([30, 3600, 40 * 86_400])
    pod.replica.send(f"jump {seconds}")
    return f"{pod.identity} to {seconds:+} s"


async def block_event_loop(run, rng):
    pod, seconds = run.choose_victim(rng), 2 * _random_duration(rng)
    pod.allow_overdue_exit()
    pod.replica.send(f"block {seconds}")
    await pod.sleep_while_running(seconds)
    return f"{pod.identity} for {seconds:.1f} s"


async def _hang(run, rng, style):
    """Hang one handler, then try to move its slice to another member."""
    pod, how = run.choose_victim(rng, style), rng.choice(["cancellable", "uncancellable"])
    then = rng.choice(["drained", "terminated", "cut off"])
    if how == "uncancellable":
        pod.allow_overdue_exit()
    pod.replica.send(f"hang {how}")
    await asyncio.sleep(1)
    if then == "drained":
        with run.workload.draining(pod.identity):
            await pod.sleep_while_running(LEASE_SECONDS)
    elif then == "terminated":
        await pod.terminate()
    else:
        with pod.link.fault("cut"):
            await pod.sleep_while_running(1.5 * LEASE_SECONDS)
    pod.replica.send("unhang")
    return f"{pod.identity}, {how}, then {then}"


async def hang_async_handler(run, rng):
    return await _hang(run, rng, "async")


async def hang_threaded_handler(run, rng):
    return await _hang(run, rng, "threaded")


async def roll_members(run, rng):
    """Roll as a Deployment does: start a new member, and terminate an old one once the new one works."""
    old = [pod for pod in run.pods.live if pod not in run.spared]
    for pod in old:
        if new := await run.pods.replace(pod):
            await new.wait_for_first_reconcile()
        await pod.terminate()
    return f"{len(old)} members"


# Faults in the control plane.


async def _disrupt_server(run, rng, how, planning):
    plane = run.plane
    planner = await wait_for_async(plane.planner, "a planner", timeout=200, interval=0.5)
    name, other = sorted(SERVERS, key=lambda server: (server == planner) != planning)
    if how != "freeze" and name in run.spared:
        # The spared replica must not be stopped, so first make the two replicas swap roles.

        async def planner_has_changed():
            return await plane.planner() not in (planner, None)

        with contextlib.ExitStack() as stack:
            for link in plane.etcd_links[planner]:
                stack.enter_context(link.fault("cut"))
            await wait_for_async(planner_has_changed, "the other replica to plan", timeout=200, interval=0.5)
        name = other
    return await _disrupt_process(plane, name, how, rng)


def _kill_terminate_freeze(what, disrupt):
    def fault(how):
        async def inject(run, rng):
            return await disrupt(run, rng, how)

        inject.__name__ = f"{how}_{what}"
        return inject

    return [fault(how) for how in ("kill", "terminate", "freeze")]


async def _disrupt_etcd_leader(run, rng, how):
    return await _disrupt_process(run.plane, await run.plane.etcd_leader(), how, rng)


async def disrupt_server_link(run, rng):
    name = rng.choice(SERVERS)
    return f"{name}: {await _disrupt_links([run.plane.service_links[name]], rng)}"


async def disrupt_etcd_links(run, rng):
    name, count = rng.choice(SERVERS), rng.choice([1, 2, 3, 3])
    return f"{count} of {name}: {await _disrupt_links(rng.sample(run.plane.etcd_links[name], count), rng)}"


async def lose_quorum(run, rng):
    names, seconds = rng.sample(ETCDS, rng.choice([2, 2, 3])), _random_duration(rng)
    for name in names:
        await run.plane.stop(name)
    await asyncio.sleep(seconds)
    await run.plane.restart(*names)
    return f"{', '.join(names)} for {seconds:.1f} s"


async def compact_etcd(run, rng):
    """Compact past the revision of a replica that is cut off, so that it cannot resume its watch."""
    name = rng.choice(SERVERS)
    with contextlib.ExitStack() as stack:
        for link in run.plane.etcd_links[name]:
            stack.enter_context(link.fault("cut"))
        await asyncio.sleep(2)
        await run.plane.compact(run.api_checker.etcd_history.revision)
    return f"while {name} was cut off"


async def fill_etcd(run, rng):
    plane, seconds = run.plane, _random_duration(rng)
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

    await plane.compact(await run.api_checker.caught_up(leader))
    await wait_for_async(disarmed, "etcd to take writes again", timeout=120, interval=1)
    return f"for {seconds:.1f} s"


# Outages of the whole API, for several leases. No other fault runs at the same time.

_OUTAGE_SECONDS = 3 * LEASE_SECONDS


async def outage_of_kube_apiserver(run, rng):
    await run.plane.stop(APISERVER)
    await asyncio.sleep(_OUTAGE_SECONDS)
    run.outage_ends()
    await run.plane.restart(APISERVER)
    return "killed"


async def outage_of_both_servers(run, rng):
    killed = [name for name in SERVERS if name not in run.spared]
    with contextlib.ExitStack() as stack:
        for name in SERVERS:
            await run.plane.stop(name) if name in killed else stack.enter_context(run.plane.frozen(name))
        await asyncio.sleep(_OUTAGE_SECONDS)
        run.outage_ends()
    await run.plane.restart(*killed)
    return f"{', '.join(killed)} killed, any other frozen"


async def outage_of_the_network(run, rng):
    how = rng.choice(["cut", "stall", "drop"])
    with contextlib.ExitStack() as stack:
        for pod in run.pods.live:
            stack.enter_context(pod.link.fault(how))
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
    handler_faults.compute_in_async_handlers,
    handler_faults.compute_in_threaded_handlers,
    handler_faults.hold_the_gil,
    handler_faults.fork_in_handler,
]
NETWORK_AND_CLOCK_FAULTS = [disrupt_member_link, disrupt_some_member_connections, jump_wall_clock]
CONTROL_PLANE_FAULTS = [
    *_kill_terminate_freeze("replica", lambda run, rng, how: _disrupt_server(run, rng, how, planning=False)),
    *_kill_terminate_freeze("planner", lambda run, rng, how: _disrupt_server(run, rng, how, planning=True)),
    *_kill_terminate_freeze("etcd_leader", _disrupt_etcd_leader),
    *_kill_terminate_freeze(
        "kube_apiserver", lambda run, rng, how: _disrupt_process(run.plane, APISERVER, how, rng)
    ),
    *[disrupt_server_link, disrupt_etcd_links] * 2,
    node_faults.lose_node_among_other_faults,
    lose_quorum,
    compact_etcd,
    fill_etcd,
]
OUTAGES = [outage_of_kube_apiserver, outage_of_both_servers, outage_of_the_network]
SOLO_FAULTS = [
    solo_faults.long_handler,
    solo_faults.poison_object,
    solo_faults.stop_serving_crd_version,
    solo_faults.delete_crd,
    node_faults.lose_node_routed_by_connection,
    node_faults.lose_node_routed_by_request,
]
BY_NAME = {
    fault.__name__: fault
    for fault in [*MEMBER_FAULTS, *NETWORK_AND_CLOCK_FAULTS, *CONTROL_PLANE_FAULTS, *OUTAGES, *SOLO_FAULTS]
}
