"""The number of Kubernetes Events stays bounded, however many ring events there are."""

from vnodeslice._api.kinds import Member, MemberSpec, Ring
from vnodeslice._api.meta import ObjectMeta
from vnodeslice_server.reporting.event_correlator import BURST, INTERVAL_SECONDS, MAX_QUEUED, EventCorrelator
from vnodeslice_server.reporting.ring_observer import RingEvent


def ring_event(change, member="m", ring="r"):
    spec = MemberSpec(ring=ring, identity=member)
    return RingEvent(
        Ring(metadata=ObjectMeta(uid=ring)), change, Member(metadata=ObjectMeta(name=member), spec=spec)
    )


def test_after_a_burst_further_events_are_aggregated_and_delayed():
    correlator, sent = EventCorrelator(), []
    for number in range(10_000):
        correlator.add(ring_event("joined", f"m{number}"))
        sent += filter(None, [correlator.take(0)])
    assert [event.message for event in sent] == [f"Joined: m{number}." for number in range(BURST)]
    assert correlator.take(INTERVAL_SECONDS - 1) is None
    assert correlator.take(INTERVAL_SECONDS).message == "Joined: m10, m11, m12 and 9987 more."
    assert correlator.take(10 * INTERVAL_SECONDS) is None


def test_joins_delay_neither_an_expiry_nor_another_ring():
    correlator = EventCorrelator()
    for _ in range(2 * BURST):
        correlator.add(ring_event("joined"))
        correlator.take(0)
    correlator.add(ring_event("expired"))
    correlator.add(ring_event("joined", ring="other"))
    assert [correlator.take(0).reason for _ in range(2)] == ["MemberExpired", "MemberJoined"]


def test_the_queue_is_bounded():
    correlator = EventCorrelator()
    added = [correlator.add(ring_event("joined", ring=str(number))) for number in range(MAX_QUEUED + 5)]
    assert sum(added) == MAX_QUEUED
    assert correlator.add(ring_event("joined", ring="0"))
