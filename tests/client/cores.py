"""Building blocks for tests that drive the pure cores by hand."""

from vnodeslice._api.hashing import format_bound, slice_range
from vnodeslice._api.kinds import Holder, Ring, RingSpec, SliceSpec, SliceStatus, VirtualNodeSlice
from vnodeslice._api.meta import ObjectMeta
from vnodeslice._core.cache import Entry
from vnodeslice._core.lease import Lease
from vnodeslice._core.membership import Membership
from vnodeslice._core.ranges import Range

A, B, C, D = RANGES = [Range(*slice_range(index, 4)) for index in range(4)]


def shown(index, phase="Active", epoch=5, owner="me", target=None):
    def holder(uid):
        return uid and Holder(name="m", uid=uid, identity="m", lease_duration_seconds=10, create_revision=1)

    start, end = map(format_bound, RANGES[index])
    return VirtualNodeSlice(
        metadata=ObjectMeta(name=f"s{index}"),
        spec=SliceSpec(ring="r", index=index, start=start, end=end),
        status=SliceStatus(phase=phase, epoch=epoch, owner=holder(owner), target=holder(target)),
    )


def ring(uid="ring", **spec):
    return Ring(metadata=ObjectMeta(uid=uid), spec=RingSpec(slices=4, **spec))


def lease(duration=1000, sent_at=0):
    result = Lease(duration)
    result.renewed(sent_at, duration)
    return result


def joined(duration=1000, owning=(), **spec):
    """A membership registered at time 0, with those slices open."""
    membership = Membership()
    membership.set_ring(ring(**spec))
    membership.register("me", lease(duration), 0)
    for index in owning:
        membership.observe(shown(index), 0)
    membership.advance(0)
    return membership


def released(membership):
    return [(report.slice, report.epoch) for report in membership.reports().released]


def entry(key, version, span=A, *, uid="u", parent=""):
    return Entry(key, uid, version, span.start, parent, b"{}")


def run_list(store, now, version, *items):
    listing = store.begin_list(now)
    for item in items:
        store.listed(listing, item)
    store.finish_list(listing, version)
    return listing
