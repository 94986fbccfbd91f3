"""An informer's logic: which reads to make, how to merge them with the watch, and the barrier (rule 6).

One watch runs from `position` and is filtered here. Beside it run at most one list and one probe, all of
them consistent reads:

    RELIST  there is no watch; the list replaces everything, and the watch starts at its version
    FILL    new ranges are listed and merged by version, while the watch goes on for the others
    AUDIT   a metadata-only list, to prove warm ranges of a quiet resource fresh
    probe   a one-item list; warm ranges are fresh once the watch has passed its version

With a `coverage` the server may filter too. The watch then starts again from `position`, for all kept
ranges, before a list begins: that list is no older than `position`, so no event falls between the two.
"""

import math
from dataclasses import dataclass, field
from enum import Enum

from vnodeslice._core.cache import Cache, Change, Entry, Segment, Version
from vnodeslice._core.coverage import Coverage
from vnodeslice._core.ranges import EVERYTHING, Range

_WATCH_GRACE_SECONDS = 0.05  # how long the watch has to pass a probe, before an audit races it


class Purpose(Enum):
    RELIST = "relist"
    FILL = "fill"
    AUDIT = "audit"


@dataclass(eq=False)
class Probe:
    demands: dict[Segment, int]  # what it covers, with each one's demand when it began
    version: int = -1
    answered_at: float = math.inf


@dataclass(eq=False)
class Listing:
    purpose: Purpose
    demands: dict[Segment, int]
    items: dict[str, Entry] = field(default_factory=dict)
    # The latest version that the watch has shown of each key meanwhile. These are the tombstones.
    watched: dict[str, int] = field(default_factory=dict)


class _Burst:
    """A plan arrives as a burst of events. Wait for a lull, so that one list serves them all."""

    def __init__(self, lull: float, most: float) -> None:
        self._lull, self._most = lull, most
        self._first = self.over_at = -math.inf

    def note(self, now: float, *, first: bool) -> None:
        if first:
            self._first = now
        self.over_at = min(now + self._lull, self._first + self._most)

    def expect(self, now: float, *, more: bool) -> None:
        self.over_at = self._first + self._most if more else min(self.over_at, now)


class Store:
    """Call `begin_list` and `begin_probe` after any input and at `wake_at`, and carry out what they return.

    A read is called off once it is no longer `listing` or `probe`, and the watch once `watch_id` changes.
    """

    def __init__(self, *, sharded: bool = True, auditable: bool = True, selective: bool = False) -> None:
        self.sharded = sharded
        self.coverage = Coverage() if selective else None
        self.cache = Cache()
        self.position: Version | None = None
        self.watch_id = 0
        self.listing: Listing | None = None
        self.probe: Probe | None = None
        self.progress = 0  # grows whenever a range becomes warm or fresh, or a read must be reconsidered
        self.proofs_need_lists = False  # whether the latest proof of a warm range did
        self._auditable = auditable  # whether metadata is enough to place an object
        self._ordered = True
        self._cold: dict[Segment, None] = {}
        self._unproved: dict[Segment, None] = {}
        self._probed: dict[Segment, int] = {}
        self._probes: list[Probe] = []  # answered, and waiting for the watch
        self._probe_failed = False
        self._wants = _Burst(lull=0.15, most=2.0)
        self._demands = _Burst(lull=0.04, most=0.25)
        if not sharded:
            self._add(EVERYTHING)

    # The safety rules.

    def begun_after_grant(self, segment: Segment, demand_at_beginning: int) -> bool:
        """Rule 6: a read proves nothing about a grant that came after it began."""
        return segment.demand == demand_at_beginning

    def watch_has_passed(self, probe: Probe) -> bool:
        """Rule 6: the first proof for a warm range."""
        return isinstance(self.position, int) and self.position >= probe.version

    def audit_agrees(self, segment: Segment, listed: list[Entry], listing: Listing, version: int) -> bool:
        """Rule 6: the second proof. Nothing listed is ahead of the cache, and nothing else is stale."""
        keys = {item.key for item in listed}
        return all(self._has_seen(item, listing) for item in listed) and all(
            key in keys or _number(entry.version) > version for key, entry in segment.entries.items()
        )

    def watched_since(self, item: Entry, listing: Listing) -> bool:
        """Rule 6: a list must not bring back what the watch has since deleted or replaced."""
        return listing.watched.get(item.key, -1) >= _number(item.version)

    def listed_since(self, segment: Segment, version: int) -> bool:
        """Rule 6: a lagging watch must not bring back what a list has since shown to be gone."""
        return version <= segment.floor

    def watch_all_that_is_kept(self) -> None:
        """Rule 6: a range is warm only if the watch has asked for it since before its list began."""
        if self.coverage and self.coverage.fit(segment.range for segment in self.cache.segments):
            self.watch_id += 1

    # What the membership asks. An unsharded store only has to have listed.

    def keep(self, span: Range, now: float) -> None:
        if self.sharded:
            for segment in self.cache.segments.overlapping(span):
                self.drop(segment.range)
            self._wants.note(now, first=not self._cold)
            self._add(span)

    def drop(self, span: Range) -> None:
        if self.sharded and (segment := self._segment(span)):
            self.cache.drop(segment)
            if self.coverage:
                self.coverage.too_wide = True
            self._cold.pop(segment, None)
            self._settle(segment)

    def demand(self, span: Range, now: float) -> None:
        """The range has been granted: it is not fresh until a read begun from now on proves it."""
        if self.sharded and (segment := self._segment(span)):
            segment.demand += 1
            segment.fresh = False
            self._demands.note(now, first=not self._unproved)
            self._unproved[segment] = None

    def expect_demands(self, now: float, *, more: bool) -> None:
        """Where that is known, an audit neither waits for a lull nor begins just before another grant."""
        self._demands.expect(now, more=more)

    def is_warm(self, span: Range) -> bool:
        segment = self._segment(span)
        return segment is not None and (segment.warm if self.sharded else segment.open)

    def is_fresh(self, span: Range) -> bool:
        segment = self._segment(span)
        return segment is not None and (segment.fresh if self.sharded else segment.open)

    def open(self, span: Range) -> None:
        if self.sharded and (segment := self._segment(span)):
            self.cache.open(segment)

    def close(self, span: Range) -> None:
        """Stop reporting. The objects stay, and stay current, until `drop`."""
        if self.sharded and (segment := self._segment(span)):
            segment.open = False
            self._settle(segment)

    def release(self, span: Range) -> None:
        if self.sharded and (segment := self._segment(span)):
            segment.fresh = segment.readable = False

    # The watch.

    def apply(self, entry: Entry, *, deleted: bool) -> None:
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
            if old is not None and _number(old.version) >= version + deleted:
                self._move_to(version)
                return
            superseded = segment is not None and self.listed_since(segment, version)
        if segment is not None and deleted:
            entry.json = bytes(entry.json)
            if old is None:
                cache.report(segment, Change(entry, None))
            else:
                cache.remove(old, entry if entry.point == old.point else None)
        elif segment is not None and not superseded:
            cache.put(segment, entry)
        elif old is not None:
            cache.remove(old)
        self._move_to(version)

    def bookmark(self, version: Version) -> None:
        if self._note_order(version):
            self._move_to(version)

    def gap(self) -> None:
        """Events have been lost, so nothing is warm. Open ranges work on from what they have."""
        self.position = self.listing = self.probe = None
        self.watch_id += 1
        self.progress += 1
        self._probes.clear()
        self._probed.clear()
        for segment in self.cache.segments:
            segment.warm = False
            self._cold[segment] = None

    # Lists.

    def wake_at(self) -> float:
        if self.listing is not None:
            return math.inf
        if self._cold:
            return self._wants.over_at
        if not self._unproved:
            return math.inf
        if not self._ordered or self._probe_failed or self.proofs_need_lists:
            return self._demands.over_at
        # An audit is dear, and would slow down the very probe that it races.
        answered_at = self._probes[0].answered_at if self._probes else math.inf
        return max(self._demands.over_at, answered_at + _WATCH_GRACE_SECONDS)

    def begin_list(self, now: float) -> Listing | None:
        if self.listing is not None and self.listing.purpose is Purpose.AUDIT:
            wanted = (s in self._unproved and s.demand == d for s, d in self.listing.demands.items())
            if not any(wanted):
                self.listing = None  # the watch won the race
        if self.coverage and self.coverage.should_narrow(now):
            self.watch_all_that_is_kept()
        if now < self.wake_at():
            return None
        if self._cold:
            self.watch_all_that_is_kept()
        if self.position is not None and not self._ordered:
            self.gap()  # versions without an order cannot be merged
        if self.position is None:
            purpose = Purpose.RELIST
        else:
            purpose = Purpose.FILL if self._cold or not self._auditable else Purpose.AUDIT
        self.listing = Listing(purpose, {segment: segment.demand for segment in self._cold | self._unproved})
        return self.listing

    def listed(self, listing: Listing, item: Entry) -> None:
        """Items gather aside, so that nobody sees half a list. Foreign ones are let go at once."""
        if not isinstance(item.version, int):
            self._lose_order()
        if listing is not self.listing or self.cache.segments.at(item.point) not in listing.demands:
            return
        old = self.cache.entries.get(item.key)
        if old is not None and (old.version, old.uid, old.point) == (item.version, item.uid, item.point):
            item = old
        else:
            item.json = b"" if listing.purpose is Purpose.AUDIT else bytes(item.json)
        listing.items[item.key] = item

    def finish_list(self, listing: Listing, version: Version) -> None:
        if not isinstance(version, int):
            self._lose_order()
        if listing is not self.listing:
            return
        self.listing = None
        self.progress += 1
        listed: dict[Segment, list[Entry]] = {s: [] for s in listing.demands if self._segment(s.range) is s}
        for item in listing.items.values():
            if (segment := self.cache.segments.at(item.point)) in listed:
                listed[segment].append(item)
        for segment, items in listed.items():
            if listing.purpose is Purpose.AUDIT:
                if not self.audit_agrees(segment, items, listing, _number(version)):
                    if segment in self._unproved:
                        self._cold[segment] = None  # the watch lags or hangs; a list does not depend on it
                    continue
            else:
                self._merge(segment, items, listing, _number(version))
            segment.floor = _number(version)
            was_warm, segment.warm = segment.warm, True
            self._cold.pop(segment, None)
            if self._prove(segment, listing.demands[segment]) and was_warm:
                self.proofs_need_lists = True
        if listing.purpose is Purpose.RELIST:
            self.position = version
        if not self.sharded:
            for segment in listed:
                self.cache.open(segment)

    def abandon_list(self, listing: Listing) -> None:
        if listing is self.listing:
            self.listing = None

    # Probes.

    def begin_probe(self) -> Probe | None:
        # While the watch is this quiet, one waiting probe is enough to notice that it has livened up.
        if self.probe is not None or not self._ordered or (self.proofs_need_lists and self._probes):
            return None
        demands = {s: s.demand for s in self._unproved if s.warm and self._probed.get(s) != s.demand}
        if demands:
            self.probe = Probe(demands)
        return self.probe

    def finish_probe(self, probe: Probe, version: Version, now: float) -> None:
        if not isinstance(version, int):
            self._lose_order()
        elif probe is self.probe:
            self.probe = None
            self._probe_failed = False
            probe.version, probe.answered_at = version, now
            probe.demands = {s: demand for s, demand in probe.demands.items() if s in self._unproved}
            if probe.demands:
                self._probed.update(probe.demands)
                self._probes.append(probe)
                self._check_probes()

    def abandon_probe(self, probe: Probe) -> None:
        if probe is self.probe:
            self.probe = None
            self._probe_failed = True

    def _add(self, span: Range) -> None:
        segment = Segment(span)
        self.cache.segments.add(span, segment)
        self._cold[segment] = None

    def _segment(self, span: Range) -> Segment | None:
        segment = self.cache.segments.at(span.start)
        return segment if segment is not None and (segment.range == span or not self.sharded) else None

    def _note_order(self, version: Version) -> bool:
        """Whether the watch that showed this version still counts."""
        if not isinstance(version, int):
            self._lose_order()
        return self.position is not None

    def _lose_order(self) -> None:
        """Rule 6: versions are compared only when they are decimal; otherwise list again."""
        if self._ordered:
            self._ordered = False
            if self.position is not None:
                self.gap()

    def _move_to(self, version: Version) -> None:
        if not self._ordered or _number(version) > _number(self.position):
            self.position = version
        if self._probes:
            self._check_probes()

    def _check_probes(self) -> None:
        passed = [probe for probe in self._probes if self.watch_has_passed(probe)]
        self._probes = [probe for probe in self._probes if probe not in passed]
        for probe in passed:
            for segment, demand in probe.demands.items():
                if self._prove(segment, demand):
                    self.proofs_need_lists = False

    def _prove(self, segment: Segment, demand: int) -> bool:
        if segment not in self._unproved or not self.begun_after_grant(segment, demand):
            return False
        segment.fresh = True
        self.progress += 1
        self._cold.pop(segment, None)
        self._settle(segment)
        return True

    def _settle(self, segment: Segment) -> None:
        """No proof is awaited for it any more, so a probe for it alone is of no use."""
        self._unproved.pop(segment, None)
        self._probed.pop(segment, None)
        for probe in self._probes:
            probe.demands.pop(segment, None)
        self._probes = [probe for probe in self._probes if probe.demands]

    def _has_seen(self, item: Entry, listing: Listing) -> bool:
        cached = self.cache.entries.get(item.key)
        if cached is not None and _number(cached.version) >= _number(item.version):
            return True
        return self.watched_since(item, listing)

    def _merge(self, segment: Segment, items: list[Entry], listing: Listing, version: int) -> None:
        # No watch runs during a relist, so it is right even if versions went back, as after a restore.
        replace = listing.purpose is Purpose.RELIST
        keys = {item.key for item in items}
        for key, entry in list(segment.entries.items()):
            if key not in keys and (replace or _number(entry.version) <= version):
                self.cache.remove(entry)
        for item in items:
            if item is not self.cache.entries.get(item.key) and (
                replace or not self._has_seen(item, listing)
            ):
                self.cache.put(segment, item, routine=segment.floor < 0 and item.key not in segment.missed)


def _number(version: Version | None) -> int:
    return version if isinstance(version, int) else -1
