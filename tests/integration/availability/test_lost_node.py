"""A node is lost, and its server replica stays an endpoint that swallows half of the requests."""

import asyncio

from tests.support.lost_node import (
    REPLICAS,
    SANDBOX,
    etcd_leader_and_follower,
    lose_node,
    planner_and_other,
)
from tests.support.routing import Router
from vnodeslice_tools.demo.fleet import DemoFleet


async def test_no_healthy_controller_pauses_and_the_dead_one_s_keys_move(new_sandbox):
    sandbox = new_sandbox(**SANDBOX)
    ports = {name: sandbox.process(name).port for name in REPLICAS}

    def run(router):
        with DemoFleet(sandbox, "lost", objects=24, ring_spec={"slices": 12}) as fleet:
            for identity in "abcd":
                fleet.start(identity)
            fleet.settle()
            (planner, _), (_, follower) = planner_and_other(sandbox), etcd_leader_and_follower(sandbox)
            before = router.chosen[ports[planner]]
            outcome = lose_node(sandbox, fleet, fleet.key_owners()[fleet.keys[0]], planner, follower)
            assert router.chosen[ports[planner]] > before
            assert outcome.paused == set()
            sandbox.restart(planner)
            assert fleet.verdict().findings == []

    async with Router(sandbox, list(ports.values()), per_request=True) as router:
        await asyncio.to_thread(run, router)
