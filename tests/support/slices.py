"""Builders for tests that drive the client's I/O-free parts by hand."""

from vnodeslice._api.hashing import format_bound, slice_range
from vnodeslice._api.kinds import (
    HeartbeatStatus,
    Holder,
    MemberReference,
    Ring,
    RingSpec,
    SliceSpec,
    SliceStatus,
    VirtualNodeSlice,
)
from vnodeslice._api.meta import ObjectMeta
from vnodeslice._api.ranges import Range
from vnodeslice._informer.cache import Entry
from vnodeslice._membership.actions import CancelWork, OpenStore
from vnodeslice._membership.lease import Lease
from vnodeslice._membership.slices import SliceTracker

ME = MemberReference(name="m", uid="me")
RENEWED = HeartbeatStatus(phase="Active", lease_duration_seconds=10)
A, B, C, D = RANGES = [Range(*slice_range(index, 4)) for index in range(4)]


class DrivenTracker(SliceTracker):
    """Performs its own actions after each call, as a driver would."""

    def __init__(self):
        super().__init__()
        self.observers = []

    def observe(self, *args):
        super().observe(*args)
        self._perform()

    def forget(self, *args):
        super().forget(*args)
        self._perform()

    def lose(self, now):
        super().lose(now)
        self._perform()

    def advance(self, now):
        super().advance(now)
        self._perform()
        if self.wake_at(now) <= now:
            self.advance(now)

    def _perform(self):
        for action in self.take_actions():
            if isinstance(action, OpenStore):
                action.store.open(action.range)
            elif isinstance(action, CancelWork) and action.hold.cancel:
                action.hold.cancel()
            for observer in self.observers:
                observer(action)


def vslice(index, phase="Active", epoch=5, owner="me", target=None, deferrable=False):
    def holder(uid):
        return uid and Holder(name="m", uid=uid, identity="m", lease_duration_seconds=10, create_revision=1)

    start, end = map(format_bound, RANGES[index])
    return VirtualNodeSlice(
        metadata=ObjectMeta(name=f"s{index}"),
        spec=SliceSpec(ring="r", index=index, start=start, end=end),
        status=SliceStatus(
            phase=phase, epoch=epoch, owner=holder(owner), target=holder(target), deferrable=deferrable
        ),
    )


def ring(uid="ring", **spec):
    return Ring(metadata=ObjectMeta(uid=uid), spec=RingSpec(slices=4, **spec))


def lease(duration=1000, sent_at=0):
    result = Lease(duration)
    result.renewed(sent_at, duration)
    return result


def joined(duration=1000, owning=(), stores=(), **spec):
    """Return a slice tracker that registered at time 0, with those slices granted."""
    tracker = DrivenTracker()
    tracker.set_ring(ring(**spec))
    tracker.register("me", lease(duration), 0)
    for store in stores:
        tracker.add_store(store, 0)
    for index in owning:
        tracker.observe(vslice(index), 0)
    tracker.advance(0)
    return tracker


def released(tracker):
    return [(report.slice, report.epoch) for report in tracker.reports().released]


def entry(key, version, span=A, *, uid="u", parent=""):
    return Entry(key, uid, version, span.start, parent, b"{}")


def run_list(store, now, version, *items):
    listing = store.begin_list(now)
    for item in items:
        store.listed(listing, item)
    store.finish_list(listing, version)
    return listing
