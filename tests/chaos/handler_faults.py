"""Faults in which handlers do what ordinary programs do: compute, call C code, and fork."""

import asyncio
import contextlib

from tests.chaos.member import LEASE_SECONDS
from tests.chaos.pods import EXIT_OVERDUE

# Under other faults a member may have no work for a while. A fault that no handler takes up is not tallied.
_BEGIN_SECONDS = 5


async def _compute(run, rng, style, seconds_each):
    """Saturate one member. It must still stop in time if it is cut off, and take over if a peer dies."""
    pod, then = run.choose_victim(rng, style), rng.choice(["left alone", "cut off", "a peer is killed"])
    pod.allow_overdue_exit()
    if await pod.order(f"compute {seconds_each}", "computing", _BEGIN_SECONDS) is not None:
        run.tally[f"members saturated by {pod.style} handlers"] += 1
    peers = [peer for peer in run.pods.live if peer is not pod and peer not in run.spared]
    if then == "a peer is killed" and peers:
        await rng.choice(peers).kill()
    with pod.link.fault("cut") if then == "cut off" else contextlib.nullcontext():
        await pod.sleep_while_running(1.5 * LEASE_SECONDS)
    pod.replica.send("compute 0")
    return f"{pod.identity}, then {then}"


async def compute_in_async_handlers(run, rng):
    return await _compute(run, rng, "async", 0.05)


async def compute_in_threaded_handlers(run, rng):
    return await _compute(run, rng, "threaded", 1)


async def hold_the_gil(run, rng):
    """No Python code runs in the member until long after its deadline, so only the kernel can end it."""
    pod = run.choose_victim(rng)
    pod.allow_overdue_exit()
    if await pod.order("hang gil", "holding the GIL", _BEGIN_SECONDS) is None:
        pod.replica.send("unhang")
        return f"{pod.identity} had no work"
    with pod.link.fault("cut"):
        await pod.sleep_while_running(1.5 * LEASE_SECONDS)
    if pod.replica.process.returncode != EXIT_OVERDUE:
        run.violate(f"{pod.identity} held the GIL past its deadline, and did not exit with {EXIT_OVERDUE}")
        await pod.kill()
    run.tally["handlers that held the GIL past the deadline"] += 1
    return pod.identity


async def fork_in_handler(run, rng):
    """A process pool ends its workers with SIGTERM, which the member must not take for its own."""
    pod = run.choose_victim(rng)
    if await pod.order("fork", "forking", _BEGIN_SECONDS) is None:
        pod.replica.send("unhang")
        return f"{pod.identity} had no work"
    await run.expect(
        lambda: len(pod.notes("forked")) == len(pod.notes("forking")),
        f"the process pool of {pod.identity} to end",
        LEASE_SECONDS,
    )
    await asyncio.sleep(0.5)
    if await pod.order("report", "leaving", _BEGIN_SECONDS) == "True":
        run.violate(f"{pod.identity} began to leave when its handler ended a process pool")
    run.tally["process pools in handlers"] += 1
    return pod.identity
