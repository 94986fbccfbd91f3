"""Faults that run with only the workload beside them, because any other fault could explain their result."""

import asyncio

from tests.chaos import parts
from tests.chaos.member import LEASE_SECONDS, NAMESPACE, POISON, POISON_STATUS
from tests.chaos.workload import BUSY, DRAIN_SECONDS, QUIET, index_of
from vnodeslice_tools.fleet.records import now
from vnodeslice_tools.shipped import condition

# An owner that does not finish a forced drain is evicted one lease after the drain timeout.
_LONG_SECONDS = DRAIN_SECONDS + LEASE_SECONDS + 5
_REACTION_SECONDS = 60  # This is less than the first delay of a slice that is held back.
_NARROWING_SECONDS = 600


async def long_handler(run, rng):
    """Drain a member while one handler runs for long. Nothing may end it, or delay the slice's other key."""
    pod, workload = rng.choice(run.pods.live), run.workload
    if (name := await pod.order("hang cancellable", "hanging", _REACTION_SECONDS)) is None:
        run.violate(f"{pod.identity} ran no handler for {_REACTION_SECONDS} s")
        return pod.identity
    index, quiet = index_of(name), f"{NAMESPACE}/{QUIET[index_of(name)]}"

    async def status():
        return (await workload.slices())[index]["status"]

    async def deferred():
        return (await status()).get("deferrable")

    async def moved():
        return (await status()).get("owner", {}).get("identity") != pod.identity

    with workload.draining(pod.identity):
        if await run.expect(deferred, f"the move of {name} to wait for its handler", _REACTION_SECONDS):
            began, version = now(), await workload.change(QUIET[index])
            await run.expect(
                lambda: (work := pod.last_finished(quiet)) and work.read >= version,
                f"{quiet} to be served beside the long handler",
                _LONG_SECONDS,
            )
            await pod.sleep_while_running(began + _LONG_SECONDS - now())
        if await pod.order("unhang", "hang is over", LEASE_SECONDS) is None:
            run.violate(f"balancing ended the handler of {name}, or its process {pod.identity}")
        await run.expect(moved, f"{name} to move once its handler had returned", _REACTION_SECONDS)
    run.tally["long handlers that a move waited for"] += 1
    return f"{name} on {pod.identity}"


async def poison_object(run, rng):
    """Create an object that kills whoever reconciles it. The spared members are drained first."""
    name, workload = f"{POISON}{rng.randrange(10**6)}", run.workload
    spared = {pod.identity for pod in run.pods.live if pod in run.spared}

    async def spared_are_idle():
        holders = (
            each["status"].get(role, {}) for each in await workload.slices() for role in ("owner", "target")
        )
        weights = [m["spec"]["weight"] for m in await workload.members() if m["spec"]["identity"] in spared]
        return not any(weights) and spared.isdisjoint(holder.get("identity") for holder in holders)

    with workload.draining(*spared):
        await run.expect(spared_are_idle, "the spared members to be drained", _REACTION_SECONDS)
        began = now()
        await workload.create_object(name)
        held_back = await _expect_to_be_held_back(run, index_of(name))
        took = now() - began
        await workload.delete_object(name)
    deaths = sum(pod.replica.process.returncode == POISON_STATUS for pod in run.pods.exited)
    run.most_deaths = max(run.most_deaths, deaths)

    async def owned():
        return "owner" in (await workload.slices())[index_of(name)]["status"]

    if held_back:
        await workload.lift_holds()
        await run.expect(owned, "the annotation to end the delay", _REACTION_SECONDS)
        run.tally["poison objects held back"] += 1
    return f"{name} killed {deaths} members, and all other slices were at work after {took:.0f} s"


async def _expect_to_be_held_back(run, index):
    """Replace members as they die, until only this slice is held back and every other is at work."""

    async def held_back():
        await run.pods.replace_exited()
        loop = (await run.workload.slices())[index]["status"].get("crashLoop", {})
        return loop.get("state") == "HeldBack"

    async def others_work():
        await run.pods.replace_exited()
        keys = (f"{NAMESPACE}/{name}" for name in BUSY if name != BUSY[index])
        return all(
            any((work := pod.last_finished(key)) and work.start > since for pod in run.pods.live)
            for key in keys
        )

    async def named():
        ring = await run.workload.ring()
        message = condition(ring, "CrashLoop").get("message", "")
        return condition(ring, "Ready")["status"] == "False" and f"-{index:05}" in message

    if not await run.expect(held_back, "the poison object's slice to be held back", _NARROWING_SECONDS):
        return False
    since = now()
    await run.expect(named, "the Ring to name the slice that is held back", _REACTION_SECONDS)
    await run.expect(others_work, "the keys of all other slices to be served", _REACTION_SECONDS)
    return True


async def _lose_owned_resource(run, rng, remove, restore):
    """Take the owned resource away, and then a member, whose slices no other member can now open."""
    workload = run.workload

    async def named():
        ready = condition(await workload.ring(), "Ready")
        return ready["status"] == "False" and parts.PLURAL in ready["message"]

    async def unopened():
        return (await workload.ring())["status"].get("unopenedSlices")

    await remove()
    await run.expect(named, "the Ring to name the resource that is gone", _REACTION_SECONDS)
    await (pod := run.choose_victim(rng)).terminate()
    await run.expect(unopened, "the Ring to count slices that are not open", _REACTION_SECONDS)
    await restore()
    await run.expect(workload.parts.are_served, "the resource to be served again", _REACTION_SECONDS)
    began, children = now(), set(await asyncio.gather(*map(workload.parts.create, BUSY[::8])))
    await run.expect(
        lambda: children <= {uid for each in run.pods.live for uid in each.notes("child")},
        "handlers to see children of the restored resource",
        2 * _REACTION_SECONDS,
    )
    await workload.parts.delete_all()
    run.tally["owned resources lost and restored"] += 1
    return f"{pod.identity} left meanwhile, and handlers saw new children after {now() - began:.0f} s"


async def stop_serving_crd_version(run, rng):
    set_served = run.workload.parts.set_served
    return await _lose_owned_resource(run, rng, lambda: set_served(False), lambda: set_served(True))


async def delete_crd(run, rng):
    return await _lose_owned_resource(run, rng, run.workload.parts.undefine, run.workload.parts.define)
