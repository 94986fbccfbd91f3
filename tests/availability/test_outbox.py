"""However much happens, Events stay few."""

from vnodeslice._api.kinds import Member, MemberSpec, Ring
from vnodeslice._api.meta import ObjectMeta
from vnodeslice_server.reporting.chronicle import Happening
from vnodeslice_server.reporting.outbox import BURST, INTERVAL_SECONDS, MAX_WAITING, Outbox


def happening(what, member="m", ring="r"):
    spec = MemberSpec(ring=ring, identity=member)
    return Happening(
        Ring(metadata=ObjectMeta(uid=ring)), what, Member(metadata=ObjectMeta(name=member), spec=spec)
    )


def test_after_a_burst_the_rest_are_merged_into_one_that_waits():
    outbox, sent = Outbox(), []
    for number in range(10_000):
        outbox.add(happening("joined", f"m{number}"))
        sent += filter(None, [outbox.take(0)])
    assert [notice.message for notice in sent] == [f"Joined: m{number}." for number in range(BURST)]
    assert outbox.take(INTERVAL_SECONDS - 1) is None
    assert outbox.take(INTERVAL_SECONDS).message == "Joined: m10, m11, m12 and 9987 more."
    assert outbox.take(10 * INTERVAL_SECONDS) is None


def test_joins_hold_up_neither_an_expiry_nor_another_ring():
    outbox = Outbox()
    for _ in range(2 * BURST):
        outbox.add(happening("joined"))
        outbox.take(0)
    outbox.add(happening("expired"))
    outbox.add(happening("joined", ring="other"))
    assert [outbox.take(0).reason for _ in range(2)] == ["MemberExpired", "MemberJoined"]


def test_only_so_many_wait():
    outbox = Outbox()
    added = [outbox.add(happening("joined", ring=str(number))) for number in range(MAX_WAITING + 5)]
    assert sum(added) == MAX_WAITING
    assert outbox.add(happening("joined", ring="0"))
