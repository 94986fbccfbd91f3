"""What the planner knows of each ring, kept up to date event by event.

Times are the planner's own monotonic ones, counted from when it saw a thing. A new planner starts them
again, which only makes it wait longer. Dicts stand in for sets, so that a plan never depends on hashing.
"""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import chain, takewhile
from typing import Any, NamedTuple

from vnodeslice._api.kinds import Holder, Member, Ring, SliceStatus
from vnodeslice_server.balancer.costs import Costs
from vnodeslice_server.balancer.phases import MemberEntry, RingEntry, SliceEntry, may_receive
from vnodeslice_server.registry.members import MEMBERS
from vnodeslice_server.registry.rings import RINGS
from vnodeslice_server.registry.slices import SLICES
from vnodeslice_server.storage.cache import Cache
from vnodeslice_server.storage.entries import Entry, Event, StoredKind

FIRST_BACKOFF_SECONDS = 10.0
MAX_BACKOFF_SECONDS = 600.0
CHURN_WINDOW_SECONDS = 30.0
_ENTRIES_PER_STEP = 2_000
_MAX_SETTLE_FACTOR = 5
_OWNERLESS_SETTLE_FACTOR = 3


class Backoff(NamedTuple):
    until: float
    seconds: float


@dataclass
class RingView:
    since: float
    """When this planner took office."""
    ring: RingEntry | None = None
    members: dict[str, MemberEntry] = field(default_factory=dict)
    """By uid."""
    weights: dict[str, int] = field(default_factory=dict)
    """Of the Active members. With `departing`, it spares a round from reading every member's object."""
    departing: dict[str, MemberEntry] = field(default_factory=dict)
    """The members that are not Active."""
    stopped_by: dict[str, float] = field(default_factory=dict)
    """For members that went lately: when their deadlines will have passed, however their leases ended."""
    slices: dict[int, SliceEntry] = field(default_factory=dict)
    """By index, like all that follow."""
    unused: dict[int, SliceEntry] = field(default_factory=dict)
    """The Pending slices that have had no owner and are not pinned, so that any one is as good as another."""
    pending: dict[int, SliceEntry] = field(default_factory=dict)
    """The other Pending slices."""
    resting: dict[str, dict[int, SliceEntry]] = field(default_factory=dict)
    """The Active slices, by their owner's uid."""
    moving: dict[int, SliceEntry] = field(default_factory=dict)
    moving_since: dict[int, float] = field(default_factory=dict)
    pinned: dict[int, SliceEntry] = field(default_factory=dict)
    backoffs: dict[str, Backoff] = field(default_factory=dict)
    costs: Costs = field(default_factory=Costs)
    move_times: deque[float] = field(default_factory=deque)
    """When the latest moves from Active members began. Kept, like the costs, only to balance by load."""
    ever_owned: bool = False
    first_join: float = float("-inf")
    last_join: float = float("-inf")
    """The first and the last of the latest run of joins."""
    status_written: float = float("-inf")

    @property
    def empty(self) -> bool:
        return not (self.ring or self.members or self.slices)

    @property
    def by_load(self) -> bool:
        return self.ring is not None and self.ring.obj.spec.balance_by == "Load"

    def live(self, holder: Holder | None) -> MemberEntry | None:
        return self.members.get(holder.uid) if holder else None

    def has_live_owner(self) -> bool:
        return any(uid in self.members for uid in self.resting) or any(
            self.live(piece.obj.status.owner) for piece in self.moving.values()
        )

    def settled_at(self, most: int = _MAX_SETTLE_FACTOR) -> float:
        """When the latest joins may be planned."""
        seconds = self.ring.obj.spec.settle_seconds if self.ring else 0
        if self.ever_owned and not self.has_live_owner():
            seconds *= _OWNERLESS_SETTLE_FACTOR
        return min(self.last_join + seconds, self.first_join + most * seconds)

    def restart_moves(self, now: float) -> None:
        """Give every move its whole time again, as its members' reports could not be written."""
        self.moving_since = dict.fromkeys(self.moving_since, now)

    def ring_changed(self, ring: RingEntry | None) -> None:
        self.ring = ring
        if not self.by_load:
            self.costs.by_index.clear()

    def member_changed(self, before: MemberEntry | None, after: MemberEntry | None, now: float) -> None:
        if before and (after is None or after.obj.metadata.uid != before.obj.metadata.uid):
            for by_uid in (self.members, self.weights, self.departing, self.backoffs):
                by_uid.pop(before.obj.metadata.uid, None)
            self._note_gone(before, now)
        if after:
            uid = after.obj.metadata.uid
            if uid not in self.members:
                # A stream of joins leaves the planner time for a round before it is held again.
                if now >= self.settled_at(_MAX_SETTLE_FACTOR + 1):
                    self.first_join = now
                self.last_join = now
            self.members[uid] = after
            if may_receive(after):
                self.weights[uid] = after.obj.spec.weight
            else:
                self.weights.pop(uid, None)
                self.departing[uid] = after
            load = after.obj.status.load
            if load and self.by_load and (before is None or before.obj.status.load != load):
                self.costs.take(load, self.resting.get(uid, ()), now)

    def slice_changed(self, before: SliceEntry | None, after: SliceEntry | None, now: float) -> None:
        since = now
        if before:
            began = self.moving_since.get(before.obj.spec.index, now)
            self._forget(before)
            if after and _step(after.obj.status) == _step(before.obj.status):
                since = began  # only a label or a pin has changed
            elif after:
                self._judge(before.obj.status, after.obj.status, now - began, now)
                self._count_move(before.obj.status, after.obj.status, now)
            else:
                self.costs.by_index.pop(before.obj.spec.index, None)
        if after:
            self._remember(after, since)

    def _note_gone(self, member: MemberEntry, now: float) -> None:
        for uid in list(takewhile(lambda uid: self.stopped_by[uid] <= now, self.stopped_by)):
            del self.stopped_by[uid]
        self.stopped_by[member.obj.metadata.uid] = now + member.obj.status.lease_duration_seconds

    def _remember(self, piece: SliceEntry, since: float) -> None:
        index, status = piece.obj.spec.index, piece.obj.status
        self.slices[index] = piece
        self.ever_owned |= status.epoch > 0
        if piece.obj.spec.pinned_to:
            self.pinned[index] = piece
        if status.owner is None:
            (self.pending if status.epoch or piece.obj.spec.pinned_to else self.unused)[index] = piece
        elif status.phase == "Active":
            self.resting.setdefault(status.owner.uid, {})[index] = piece
        else:
            self.moving[index], self.moving_since[index] = piece, since

    def _forget(self, piece: SliceEntry) -> None:
        index, status = piece.obj.spec.index, piece.obj.status
        for by_index in (self.slices, self.unused, self.pending, self.moving, self.moving_since, self.pinned):
            by_index.pop(index, None)
        if status.owner and status.phase == "Active":
            del self.resting[status.owner.uid][index]
            if not self.resting[status.owner.uid]:
                del self.resting[status.owner.uid]

    def _judge(self, before: SliceStatus, after: SliceStatus, lasted: float, now: float) -> None:
        """Back off a member that could not warm or open a slice, and forgive one that could."""
        same_epoch = after.owner == before.owner and after.epoch == before.epoch
        if not same_epoch:
            if before.owner and before.phase != "Draining":
                self._back_off(before.owner, now)  # it gave the slice up unasked
        elif before.phase == "Warming" and before.target:
            if after.phase == "Draining":
                if self.backoffs.get(before.target.uid, Backoff(now, 0)).until <= now:
                    self.backoffs.pop(before.target.uid, None)
            elif self.ring and lasted >= self.ring.obj.spec.warm_timeout_seconds:
                self._back_off(before.target, now)

    def _count_move(self, before: SliceStatus, after: SliceStatus, now: float) -> None:
        if self.by_load and after.phase == "Warming" and may_receive(self.live(before.owner)):
            while self.move_times and self.move_times[0] + CHURN_WINDOW_SECONDS <= now:
                self.move_times.popleft()
            self.move_times.append(now)

    def _back_off(self, holder: Holder, now: float) -> None:
        last = self.backoffs.get(holder.uid)
        if may_receive(self.live(holder)) and (last is None or last.until <= now):
            seconds = min(2 * last.seconds, MAX_BACKOFF_SECONDS) if last else FIRST_BACKOFF_SECONDS
            self.backoffs[holder.uid] = Backoff(now + seconds, seconds)


def _step(status: SliceStatus) -> tuple[object, ...]:
    return status.phase, status.epoch, status.target


RingKey = tuple[str, str]


class Views:
    """The views of all rings. It observes the cache, and names each ring that changes to `changed`."""

    def __init__(self, cache: Cache, changed: Callable[[RingKey], None]) -> None:
        self.rings: dict[RingKey, RingView] = {}
        self._cache = cache
        self._changed = changed
        self._since = 0.0
        self._backlog: list[Event[Any]] | None = None
        """What has happened during a restart."""

    def restart(self, now: float) -> None:
        for _ in self.restart_in_steps(now):
            pass

    def restart_in_steps(self, now: float) -> Iterator[None]:
        """The cache may change between steps. Nothing is to be planned until the last."""
        known = list(self.rings)
        self.rings, self._since = {}, now
        backlog = self._backlog = list[Event[Any]]()
        # Slices before members, so that the members' joins are timed knowing whether the ring had owners.
        kinds: list[StoredKind[Any]] = [RINGS.stored, SLICES.stored, MEMBERS.stored]
        for count, entry in enumerate(chain(*(iter(self._cache[kind]) for kind in kinds)), 1):
            self._take(entry, None, entry, now)
            if count % _ENTRIES_PER_STEP == 0:
                yield
                if self._backlog is not backlog:
                    return  # another restart has overtaken this one
        self._backlog = None
        for key in dict.fromkeys([*known, *self.rings]):
            self._changed(key)
        for event in backlog:
            self.observe(event)

    def observe(self, event: Event[Any]) -> None:
        if self._backlog is not None:
            self._backlog.append(event)
        elif entry := event.after or event.before:
            self._changed(self._take(entry, event.before, event.after, event.time))

    def _take(
        self, entry: Entry[Any], before: Entry[Any] | None, after: Entry[Any] | None, now: float
    ) -> RingKey:
        obj = entry.obj
        key = (obj.metadata.namespace, obj.metadata.name if isinstance(obj, Ring) else obj.spec.ring)
        view = self.rings.get(key) or self.rings.setdefault(key, RingView(self._since))
        if isinstance(obj, Ring):
            view.ring_changed(after)
        elif isinstance(obj, Member):
            view.member_changed(before, after, now)
        else:
            view.slice_changed(before, after, now)
        if view.empty:
            del self.rings[key]
        return key
