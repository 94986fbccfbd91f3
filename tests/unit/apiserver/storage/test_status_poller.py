"""The poller of etcd's status, on a fake etcd of three members."""

import asyncio
import math
from types import SimpleNamespace

import pytest

from tests.support import wait_for_async
from vnodeslice_server.storage import status_poller
from vnodeslice_server.storage.errors import Unavailable
from vnodeslice_server.storage.raft_terms import RaftTermTracker
from vnodeslice_server.storage.records import EtcdStatus
from vnodeslice_server.storage.status_poller import StatusPoller


class FakeEtcd:
    def __init__(self):
        self.options = SimpleNamespace(endpoints=("1", "2", "3"))
        self.raft_terms = RaftTermTracker()
        self.terms = dict.fromkeys(self.options.endpoints, 7)
        self.scraped = []

    async def status(self, address):
        if address not in self.terms:
            raise Unavailable("the member is down")
        return EtcdStatus(int(address), self.terms[address], "3.5.16", 20, 10, [])

    async def member_ids(self, address):
        return [1, 2, 3]


@pytest.fixture
def etcd():
    return FakeEtcd()


@pytest.fixture
async def poller(etcd, monkeypatch):
    async def scrape(self, address, member):
        member.scrape_at = math.inf
        etcd.scraped.append(address)

    monkeypatch.setattr(status_poller, "_POLL_SECONDS", 3600)
    monkeypatch.setattr(status_poller, "_POLL_AFTER_ELECTION_SECONDS", 0.001)
    monkeypatch.setattr(status_poller, "_WARN_AFTER_SECONDS", 0)
    monkeypatch.setattr(StatusPoller, "_scrape", scrape)
    poller = StatusPoller(etcd)
    task = asyncio.create_task(poller.run())
    await wait_for_async(lambda: etcd.raft_terms.agreed, "the first poll")
    yield poller
    task.cancel()


async def test_the_first_poll_reports_every_member(etcd, poller):
    assert {name: (each.up, each.status.term) for name, each in poller.members.items()} == dict.fromkeys(
        "123", (True, 7)
    )
    assert sorted(etcd.scraped) == ["1", "2", "3"]


async def test_after_an_election_it_polls_until_every_member_is_in_the_new_term(etcd, poller, caplog):
    etcd.terms = {"1": 8, "2": 8}
    etcd.raft_terms.observe(8)
    await wait_for_async(lambda: "2 of 3 answered" in caplog.text, "the warning")
    assert (poller.members["3"].up, poller.members["3"].status.size_bytes) == (False, 20)
    etcd.terms["3"] = 7
    await wait_for_async(lambda: poller.members["3"].up, "the deposed leader to answer")
    assert etcd.raft_terms.doubt_until == math.inf
    etcd.terms["3"] = 8
    await wait_for_async(lambda: etcd.raft_terms.agreed, "every member to be seen in the new term")
    assert caplog.text.count("failover takes one lease longer") == 1
    assert sorted(etcd.scraped) == ["1", "2", "3", "3"], "a member that comes back is scraped again at once"
