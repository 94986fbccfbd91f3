"""An informer's decisions: which reads to make, how to merge them with the watch, and when a slice is fresh.

One watch runs from `position`, and its events are filtered here. Beside it run at most one list and one
probe, which are all consistent reads:

    RELIST  No watch is running. The list replaces everything, and the watch then starts at its version.
    FILL    New ranges are listed and merged by version, while the watch goes on for the other ranges.
    AUDIT   A metadata-only list proves that warm ranges of a quiet resource are fresh.
    probe   A one-item list gives a version. Warm ranges are fresh once the watch has passed it.

A range is cold until it has been listed, warm while the watch has kept it current since, and fresh once a
read that began after its grant has confirmed it.

With `watched_ranges` the server may filter too. Before a list begins, the watch then restarts from `position`
with all kept ranges. The list is no older than `position`, so no event falls between the two.
"""

import math

from vnodeslice._api.ranges import EVERYTHING, Range
from vnodeslice._informer.cache import Cache, Entry, Segment, Version, number_of
from vnodeslice._informer.debounce import Debounce
from vnodeslice._informer.listing import Listing, Purpose
from vnodeslice._informer.probes import AnsweredProbes, Probe
from vnodeslice._informer.shard_selector import WatchedRanges
from vnodeslice._informer.status import InformerStatus

_WATCH_GRACE_SECONDS = 0.05  # The watch has this long to pass a probe, before an audit races it.
_RESTART_LIST_SECONDS = 0.5


class InformerStore:
    """Call `begin_list` and `begin_probe` after any input and at `wake_at`, and make the reads they return.

    Cancel a read once it is no longer `listing` or `probe`, and restart the watch when `watch_id` changes.
    """

    keeps_objects = True

    def __init__(
        self, name: str = "", *, sharded: bool = True, auditable: bool = True, server_filters: bool = False
    ) -> None:
        self.status = InformerStatus(name)
        self.sharded = sharded
        self.watched_ranges = WatchedRanges() if server_filters else None
        self.cache = Cache()
        self.position: Version | None = None
        self.watch_id = 0
        self.listing: Listing | None = None
        self.probe: Probe | None = None
        # This grows whenever a range becomes warm or fresh, or the running reads may need to change.
        self.progress = 0
        # This grows whenever a list gets further than those that have failed since the last complete one.
        self.list_progress = 0
        self._furthest_list = 0
        self._newest = -1  # This is the highest version that a read or an event has shown.
        self._may_be_restored = False
        self._unfilled: dict[Segment, None] = {}
        self.proofs_need_lists = False  # This says whether the latest proof for a warm range needed a list.
        self._silent = True  # The watch has shown nothing since then, or since ranges last began to arrive.
        self._auditable = auditable  # An audit works only if metadata is enough to find an object's slice.
        self._ordered = True
        self._cold: dict[Segment, None] = {}
        self._unproven: dict[Segment, None] = {}
        self._probes = AnsweredProbes()
        self._probe_failed = False
        self._new_ranges = Debounce(quiet=0.15, most=2.0)
        self._grants = Debounce(quiet=0.04, most=0.25)
        if not sharded:
            self._add(EVERYTHING)

    # Safety rule 6: before any work, the cache of a slice is as fresh as a consistent read that began after
    # the slice was granted.

    def begun_after_grant(self, segment: Segment, grant_at_start: int) -> bool:
        """A read proves nothing about a grant that came after the read began."""
        return segment.grant == grant_at_start

    def watch_has_passed(self, probe: Probe) -> bool:
        """A warm range is fresh once the watch has reached the version that a probe returned."""
        return isinstance(self.position, int) and self.position >= probe.version

    def audit_agrees(self, segment: Segment, listed: list[Entry], listing: Listing, version: int) -> bool:
        """A warm range is also fresh if the cache has all that an audit lists, and nothing older besides."""
        keys = {item.key for item in listed}
        return all(listing.is_known(self.cache, item) for item in listed) and all(
            key in keys or number_of(entry.version) > version for key, entry in segment.entries.items()
        )

    def listed_since(self, segment: Segment, version: int) -> bool:
        """A lagging watch must not bring back an object that a list has since shown to be gone."""
        return version <= segment.listed_version

    def went_back(self, read: Probe | Listing, version: int) -> bool:
        """A consistent read that is older than the cache shows that the cluster's etcd was restored."""
        return version < read.newest

    def watch_all_that_is_kept(self) -> None:
        """A range is warm only if the watch has asked for it since before its list began."""
        if self.watched_ranges and self.watched_ranges.fit(segment.range for segment in self.cache.segments):
            self.watch_id += 1

    # The slice tracker calls these methods. An unsharded store only needs to have listed once.

    def keep(self, span: Range, now: float) -> None:
        if self.sharded:
            for segment in self.cache.segments.overlapping(span):
                self.drop(segment.range)
            self._new_ranges.note(now, first=not self._cold)
            self._silent = self._silent or not (self._cold or self._unproven)
            self._add(span)
            # A busy member may see the rest of a burst of grants late. Starting again saves a second list.
            fill = self.listing if self.listing and self.listing.purpose is Purpose.FILL else None
            if fill and now < min(fill.began + _RESTART_LIST_SECONDS, self._new_ranges.ends_at):
                self.listing = None

    def drop(self, span: Range) -> None:
        if self.sharded and (segment := self._segment(span)):
            self.cache.drop(segment)
            if self.watched_ranges:
                self.watched_ranges.too_wide = True
            self._cold.pop(segment, None)
            self._unfilled.pop(segment, None)
            self._stop_proving(segment)

    def require_fresh(self, span: Range, now: float) -> None:
        """The range has been granted, so it is not fresh until a read that begins from now on proves it."""
        if self.sharded and (segment := self._segment(span)):
            segment.grant += 1
            segment.fresh, segment.granted = False, True
            self._grants.note(now, first=not self._unproven)
            self._unproven[segment] = None

    def expect_grants(self, now: float, *, more: bool) -> None:
        """Say whether more grants are coming, so that an audit begins right after the last of them."""
        self._grants.expect(now, more=more)

    def is_warm(self, span: Range) -> bool:
        segment = self._segment(span)
        return segment is not None and (segment.warm if self.sharded else segment.open)

    def is_fresh(self, span: Range) -> bool:
        segment = self._segment(span)
        return segment is not None and (segment.fresh if self.sharded else segment.open)

    def mark_unfilled(self, span: Range) -> None:
        """Work runs in this range although this store has yet to prove it fresh."""
        if self.sharded and (segment := self._segment(span)):
            self._unfilled[segment] = None

    def make_readable(self, span: Range) -> None:
        if self.sharded and (segment := self._segment(span)):
            segment.readable = True
            self._unfilled.pop(segment, None)

    def open(self, span: Range) -> None:
        """Deliver the range's objects to the listeners, and from now on its changes."""
        if self.sharded and (segment := self._segment(span)):
            self.cache.open(segment)

    def close(self, span: Range) -> None:
        """Stop delivering the range's changes. Its objects stay cached and current until `drop`."""
        if self.sharded and (segment := self._segment(span)):
            segment.open = False
            self._stop_proving(segment)

    def release(self, span: Range) -> None:
        if self.sharded and (segment := self._segment(span)):
            segment.fresh = segment.readable = segment.granted = False
            self._unfilled.pop(segment, None)
            self._stop_proving(segment)

    # Readers call these methods.

    def is_filled(self, point: int | None = None) -> bool:
        """Whether a miss at this hash, or at any, really means that the object is not in an open slice."""
        if not self.sharded:
            return self.is_fresh(EVERYTHING)
        return not self._unfilled or (
            point is not None and self.cache.segments.at(point) not in self._unfilled
        )

    @property
    def behind(self) -> bool:
        """Whether some range waits for a list, or for a proof that it is fresh."""
        return bool(self._cold or self._unproven)

    @property
    def has_cold_ranges(self) -> bool:
        return bool(self._cold)

    @property
    def has_listed(self) -> bool:
        return self._newest >= 0

    @property
    def awaited(self) -> bool:
        """Whether a granted range has yet to become readable."""
        return any(segment.granted and not segment.readable for segment in self.cache.segments)

    @property
    def waits_for_watch(self) -> bool:
        return bool(self._probes.waiting)

    # The reflector passes in the watch's events through these methods.

    def apply(self, entry: Entry, *, deleted: bool, added: bool = False) -> None:
        version = entry.version
        if not self._note_order(version):
            return
        cache = self.cache
        old = cache.entries.get(entry.key)
        segment = cache.segments.at(entry.point)
        superseded = False
        if self._ordered and isinstance(version, int):
            if self.listing is not None:
                self.listing.watched[entry.key] = version
            # Some servers give a deletion the version that the object last had.
            if old is not None and number_of(old.version) >= version + deleted:
                self._move_to(version)
                return
            superseded = segment is not None and self.listed_since(segment, version)
        if segment is not None and deleted:
            if old is None:
                cache.note_unknown_deletion(segment, entry)
            else:
                entry.json = bytes(entry.json)
                cache.remove(old, entry if entry.point == old.point else None)
        elif segment is not None and not superseded:
            cache.put(segment, entry, added=added)
        elif old is not None:
            cache.remove(old, moved=not deleted and old.uid == entry.uid and old.point != entry.point)
        self._move_to(version)

    def bookmark(self, version: Version) -> None:
        if self._note_order(version):
            self._move_to(version)

    def watch_interrupted(self) -> None:
        """Probe after an outage. A restored server accepts a watch from its future, and then says nothing."""
        self._may_be_restored = True

    def watch_expired(self) -> None:
        """The watch cannot resume. A running FILL goes on, and the watch restarts from its version."""
        listing = self.listing
        self.gap()
        if listing is not None and listing.purpose is Purpose.FILL and self._ordered:
            listing.purpose, listing.newest = Purpose.RELIST, self._newest
            self.listing = listing

    def gap(self) -> None:
        """Events have been lost, so no range is warm. Work in open ranges goes on with the cached objects."""
        self.position = self.listing = self.probe = None
        self._may_be_restored = False
        self.watch_id += 1
        self.progress += 1
        self._probes = AnsweredProbes()
        for segment in self.cache.segments:
            segment.warm = False
            self._cold[segment] = None

    # These methods schedule lists and merge their results.

    def wake_at(self) -> float:
        if self.listing is not None:
            return math.inf
        if self._cold:
            return self._new_ranges.ends_at
        if not self._unproven:
            return math.inf
        if not self._ordered or self._probe_failed or self.proofs_need_lists:
            return self._grants.ends_at
        # An audit is expensive, and starting it early would slow down the probe that may make it needless.
        answered_at = self._probes.waiting[0].answered_at if self._probes.waiting else math.inf
        return max(self._grants.ends_at, answered_at + (0.0 if self._silent else _WATCH_GRACE_SECONDS))

    def begin_list(self, now: float) -> Listing | None:
        if self.listing is not None and self.listing.purpose is Purpose.AUDIT:
            wanted = (s in self._unproven and s.grant == d for s, d in self.listing.grants.items())
            if not any(wanted):
                self.listing = None  # The watch has already proven these ranges fresh.
        if self.watched_ranges and self.watched_ranges.should_narrow(now):
            self.watch_all_that_is_kept()
        if now < self.wake_at():
            return None
        if self._cold:
            self.watch_all_that_is_kept()
        if self.position is not None and not self._ordered:
            self.gap()  # A list cannot be merged with the watch if versions have no order.
        if self.position is None:
            purpose = Purpose.RELIST
        else:
            purpose = Purpose.FILL if self._cold or not self._auditable else Purpose.AUDIT
        grants = {segment: segment.grant for segment in self._cold | self._unproven}
        self.listing = Listing(purpose, grants, -1 if purpose is Purpose.RELIST else self._newest, now)
        return self.listing

    def listed(self, listing: Listing, item: Entry) -> None:
        if not isinstance(item.version, int):
            self._lose_order()
        if listing is not self.listing:
            return
        listing.received += 1
        if listing.received > self._furthest_list:
            self._furthest_list = listing.received
            self.list_progress += 1
        listing.collect(self.cache, item)

    def finish_list(self, listing: Listing, version: Version) -> None:
        if not isinstance(version, int):
            self._lose_order()
        if listing is not self.listing:
            return
        if self._ordered and self.went_back(listing, number_of(version)):
            self.gap()
            return
        self.listing = None
        self.progress += 1
        self._furthest_list = 0
        self._newest = number_of(version) if self.position is None else max(self._newest, number_of(version))
        listed = listing.by_segment(self.cache)
        for segment, items in listed.items():
            if listing.purpose is Purpose.AUDIT:
                if not self.audit_agrees(segment, items, listing, number_of(version)):
                    if segment in self._unproven:
                        self._cold[segment] = None  # The watch lags or hangs, so list the range in full.
                    continue
            else:
                listing.merge(self.cache, segment, items, number_of(version))
            segment.listed_version = number_of(version)
            was_warm, segment.warm = segment.warm, True
            self._cold.pop(segment, None)
            if self._prove(segment, listing.grants[segment]) and was_warm:
                self.proofs_need_lists = self._silent = True
        if listing.purpose is Purpose.RELIST:
            self.position = version
        if not self.sharded:
            for segment in listed:
                self.cache.open(segment)

    def abandon_list(self, listing: Listing) -> None:
        if listing is self.listing:
            self.listing = None

    # These methods schedule probes and take their results.

    def begin_probe(self) -> Probe | None:
        # A silent watch would pass no probe, and one waiting probe is enough to notice that it is busy again.
        # A probe also delays an audit, since kube-apiserver asks etcd for its progress only every 100 ms.
        needless = self.proofs_need_lists and (self._silent or self._probes.waiting)
        if self.probe is not None or not self._ordered or (needless and not self._may_be_restored):
            return None
        grants = {s: s.grant for s in self._unproven if s.warm and not self._probes.covers(s)}
        if grants or self._may_be_restored:
            self.probe, self._may_be_restored = Probe(grants, self._newest), False
        return self.probe

    def finish_probe(self, probe: Probe, version: Version, now: float) -> None:
        if not isinstance(version, int):
            self._lose_order()
        elif probe is self.probe and self.went_back(probe, version):
            self.gap()
        elif probe is self.probe:
            self.probe = None
            self._probe_failed = False
            probe.version, probe.answered_at = version, now
            probe.grants = {s: grant for s, grant in probe.grants.items() if s in self._unproven}
            if probe.grants:
                self._probes.add(probe)
                self._check_probes()

    def abandon_probe(self, probe: Probe) -> None:
        if probe is self.probe:
            self.probe = None
            self._probe_failed = self._may_be_restored = True

    def _add(self, span: Range) -> None:
        segment = Segment(span)
        self.cache.segments.add(span, segment)
        self._cold[segment] = None

    def _segment(self, span: Range) -> Segment | None:
        segment = self.cache.segments.at(span.start)
        return segment if segment is not None and (segment.range == span or not self.sharded) else None

    def _note_order(self, version: Version) -> bool:
        """Note whether versions have an order, and return whether the current watch is still valid."""
        if not isinstance(version, int):
            self._lose_order()
        return self.position is not None

    def _lose_order(self) -> None:
        """Versions are compared only when they are decimal numbers. Otherwise every proof is a full list."""
        if self._ordered:
            self._ordered = False
            if self.position is not None:
                self.gap()

    def _move_to(self, version: Version) -> None:
        self._silent = False
        if not self._ordered or number_of(version) > number_of(self.position):
            self.position = version
            self._newest = max(self._newest, number_of(version))
        if self._probes.waiting:
            self._check_probes()

    def _check_probes(self) -> None:
        for probe in self._probes.take(self.watch_has_passed):
            for segment, grant in probe.grants.items():
                if self._prove(segment, grant):
                    self.proofs_need_lists = False

    def _prove(self, segment: Segment, grant: int) -> bool:
        if segment not in self._unproven or not self.begun_after_grant(segment, grant):
            return False
        segment.fresh = True
        self.progress += 1
        self._cold.pop(segment, None)
        self._stop_proving(segment)
        return True

    def _stop_proving(self, segment: Segment) -> None:
        self._unproven.pop(segment, None)
        self._probes.forget(segment)
