"""Loses a server replica, an etcd member and a controller at once, among real processes."""

import contextlib
import json
import os
import signal
from typing import NamedTuple

from tests.support.scrape import Scrape
from tests.support.waiting import wait_for
from vnodeslice_tools.demo.replica import WORK_SECONDS
from vnodeslice_tools.fleet.records import now

SANDBOX = {"replicas": 2, "etcd_members": 3}
REPLICAS = ("server-0", "server-1")
ETCD = ("etcd-0", "etcd-1", "etcd-2")


class Outcome(NamedTuple):
    failover_seconds: float
    """The time from the loss until the last of the dead controller's keys was at work again."""
    paused: set[str]
    """The healthy controllers that cancelled work, or lost a key."""


def planner_and_other(sandbox):
    def planners():
        return [name for name in REPLICAS if Scrape.of(sandbox, name).sum("vnodeslice_planner")]

    (planner,) = wait_for(planners, "a planner")
    return planner, next(name for name in REPLICAS if name != planner)


def etcd_leader_and_follower(sandbox):
    def leads(name):
        (reply,) = json.loads(sandbox.etcdctl(name, "endpoint", "status", "--write-out=json").stdout)
        return reply["Status"]["leader"] == reply["Status"]["header"]["member_id"]

    leader = next(filter(leads, ETCD))
    return leader, next(name for name in ETCD if name != leader)


@contextlib.contextmanager
def silenced(sandbox, *names):
    """Freeze these processes, so that they neither answer nor close a connection. Kill them afterwards."""
    try:
        for name in names:
            os.kill(sandbox.process(name).pid, signal.SIGSTOP)
        yield
    finally:
        for name in names:
            sandbox.stop(name, grace_seconds=0)


def lose_node(sandbox, fleet, controller, *names, timeout=90):
    """Lose that controller of a settled DemoFleet with these processes, until its keys are at work again."""
    owners = fleet.key_owners()
    keys = {key for key, owner in owners.items() if owner == controller}
    assert keys

    def since_the_loss():
        return [work for work in fleet.history() if work.end > lost_at and work.member != controller]

    with silenced(sandbox, *names):
        lost_at = fleet.kill(controller)
        wait_for(
            lambda: keys <= {work.key for work in since_the_loss()}, "the failover", timeout, interval=0.5
        )
        read_at, works = now(), since_the_loss()
    resumed = {work.key: work.start for work in sorted(works, key=lambda work: -work.start)}
    # A handler whose write has a conflict is unfinished too, but it has had its full time.
    unfinished = (work for work in works if not work.finished and work.end < read_at)
    paused = {work.member for work in unfinished if work.end - work.start < 0.9 * WORK_SECONDS}
    paused |= {owners[work.key] for work in works if owners[work.key] not in (work.member, controller)}
    return Outcome(max(resumed[key] for key in keys) - lost_at, paused)
