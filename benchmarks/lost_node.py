"""How long a failover takes when a node is lost with a controller, a server replica and an etcd member on it.

Run it as `python -m benchmarks.lost_node`. The replica stays an endpoint throughout.
"""

import argparse
import asyncio
import itertools
import tempfile

from tests.support import lost_node, wait_for
from tests.support.routing import Router
from tests.support.scrape import Scrape
from vnodeslice_tools.demo.fleet import DemoFleet
from vnodeslice_tools.sandbox import Sandbox

MEMBERS = 6
LOSSES = ("replica", "planner", "all")
"""A replica that is not the planner; the planner and an etcd follower; the planner and etcd's leader."""


def trial(sandbox: Sandbox, namespace: str, loss: str) -> lost_node.Outcome:
    def trusts_expiries() -> bool:
        scrapes = (Scrape.of(sandbox, name) for name in lost_node.REPLICAS)
        return not any(scrape.sum("vnodeslice_etcd_expiries_in_doubt") for scrape in scrapes)

    with DemoFleet(sandbox, namespace, objects=48, ring_spec={}) as fleet:
        for number in range(MEMBERS):
            fleet.start(f"member-{number}")
        fleet.settle()
        wait_for(trusts_expiries, "the replicas to trust expiries", interval=0.5)
        planner, other = lost_node.planner_and_other(sandbox)
        leader, follower = lost_node.etcd_leader_and_follower(sandbox)
        names = {"replica": [other], "planner": [planner, follower], "all": [planner, leader]}[loss]
        outcome = lost_node.lose_node(sandbox, fleet, fleet.key_owners()[fleet.keys[0]], *names)
    for name in reversed(names):
        sandbox.restart(name)
    return outcome


async def measure(sandbox: Sandbox, losses: list[str], rounds: int) -> None:
    ports = [sandbox.process(name).port for name in lost_node.REPLICAS]
    for number, (_, loss, each) in enumerate(
        itertools.product(range(rounds), losses, ("connection", "request"))
    ):
        async with Router(sandbox, ports, per_request=each == "request"):
            seconds, paused = await asyncio.to_thread(trial, sandbox, f"trial-{number}", loss)
        print(
            f"{loss:8} chosen for each {each:11} {seconds:5.1f} s, {len(paused)} members paused", flush=True
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--losses", nargs="+", choices=LOSSES, default=list(LOSSES))
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as directory,
        Sandbox.up(directory, end_with_caller=True, replicas=2, etcd_members=3) as sandbox,
    ):
        asyncio.run(measure(sandbox, options.losses, options.rounds))


if __name__ == "__main__":
    main()
