"""The life cycle of a member, without I/O: events and the time go in, and actions come out.

    NEW ─► CHECKING ─► READING_RING ◄──► REGISTERING ─► ACTIVE ── asked to leave ──► LEAVING
                            ▲                              │                            │ all slices released
                            │                              ▼ the Member is gone         ▼
                            │                           EXPIRED                      STOPPING
                            │                              │                            │ the Member is gone
                            └──── join again ───────── RELEASING ◄──────────────────────┘
                                                           │ it was asked to leave
                                                           ▼
                                                          LEFT

A member that is asked to leave before it has registered goes straight to LEFT, as does one that fails to
join. LEAVING goes straight to RELEASING if the Member is gone, or if the shutdown timeout ends.

The client library, the load generator and the simulator all drive this class. A driver follows two rules:

- After every call, it performs the actions from `take_actions` until there are no more, before it does
  anything else.
- It calls `advance` soon after any event, after progress in an informer's store, after work or a write has
  ended in a draining slice, and at `wake_at`.
"""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from dataclasses import replace as replace_fields
from random import Random

from msgspec.structs import replace

from vnodeslice._api.kinds import (
    API_VERSION,
    HeartbeatStatus,
    Member,
    MemberHealth,
    MemberReference,
    MemberSpec,
    Ring,
    VirtualNodeSlice,
    Watches,
)
from vnodeslice._api.meta import ObjectMeta
from vnodeslice._kube.errors import ApiError, ConfigurationError
from vnodeslice._membership import actions
from vnodeslice._membership.actions import Action, ApiRequest, State
from vnodeslice._membership.heartbeats import HEALTHY, Gone, HeartbeatScheduler, Renewed, Reports
from vnodeslice._membership.hedging import HedgedCall, RequestHedging
from vnodeslice._membership.join_retry import JoinAttempts, NotYet, fatal_error, rejoin_delay, waiting_message
from vnodeslice._membership.lease import Lease
from vnodeslice._membership.ring_watch_timing import member_watch_timing, silence_seconds, slice_watch_timing
from vnodeslice._membership.slices import SliceTracker
from vnodeslice._membership.watch_monitor import WatchMonitor, sends_bookmarks

LEAVE_CALLED = "the program asked for that"
WATCH_RETRY_SECONDS = 10.0  # Even with a short warm timeout, a failing watch gets this long to recover.
_DELAYS_TO_RECONNECT = 1.25  # The first delay is followed by shorter ones.
_RING_REFRESH_SECONDS = 5.0
_FIRST_SLICES_SECONDS = 5.0
_DELETE_RETRY_SECONDS = 0.5
_CREATE_ANSWER_SECONDS = 0.5
_MEMBER_WATCH_ANSWER_SECONDS = 1.0

_JOINING = (State.CHECKING, State.READING_RING, State.REGISTERING)
_REGISTERED = (State.ACTIVE, State.LEAVING, State.STOPPING)


@dataclass(frozen=True)
class MemberConfig:
    spec: MemberSpec
    shutdown_timeout: float = 25.0
    shard_selector: bool = False
    create_ring: bool = False


class MemberStateMachine:
    def __init__(self, config: MemberConfig, rng: Random) -> None:
        self.config = config
        self.state = State.NEW
        self.slices = SliceTracker(shutdown_timeout=config.shutdown_timeout)
        self.gate = self.slices.gate
        self.namespace = ""
        self.member = MemberReference(name="", uid="")  # This is the latest registration, even if it is gone.
        self.failure: Exception | None = None  # The member could not join because of this error.
        self.watches: Watches | None = None  # The member works on these now.
        self.registered_watches: Watches | None = None
        self.report_health: Callable[[float], MemberHealth] = lambda now: HEALTHY
        """The heartbeat thread calls this."""
        self.slice_watch = WatchMonitor(self.slices.spec.lease_duration_seconds)
        """The driver tells this when the watch on the member's slices progresses or closes."""
        self._rng = rng
        self._hedging = RequestHedging()
        self._actions: list[Action] = []
        self._request: ApiRequest | None = None  # The current state is waiting for the answer to this.
        self._join = JoinAttempts(rng)
        self._send_at = math.inf  # The current state sends its request at this time.
        self._timeout_at = math.inf  # The current state stops waiting at this time.
        self._unconfirmed_name = ""  # A Member with this name may or may not have been created.
        self._ring_read_at = -math.inf
        self._last_answer = HeartbeatStatus()
        self._joined_at = math.inf
        self._reports = Reports()
        self._advanced_at = -math.inf
        self._slice_watch_failing_since = math.inf
        self._created_version: int | None = None
        self._watches: actions.StartWatches | None = None  # The first answer to a heartbeat starts these.

    @property
    def leaving(self) -> bool:
        return self.slices.leaving

    @property
    def registered(self) -> bool:
        return self.state in _REGISTERED

    @property
    def has_joined(self) -> bool:
        """Whether the member has ever been registered."""
        return bool(self.member.uid)

    @property
    def members_differ(self) -> str:
        """The message of the Ring's MembersDiffer condition."""
        return self._last_answer.members_differ

    def take_actions(self) -> list[Action]:
        taken, self._actions = self._actions, []
        return self.slices.take_actions() + taken

    def wake_at(self, now: float) -> float:
        deadline = self.gate.lease.deadline if self.state is State.STOPPING else math.inf
        watch = self.slice_watch.wake_at() if self.registered else math.inf
        return min(self.slices.wake_at(now), self._send_at, self._timeout_at, deadline, watch)

    def new_call(self, now: float) -> HedgedCall:
        """Return the schedule by which to hedge one request, or the opening of one watch."""
        return self._hedging.new_call(self.slices.spec.lease_duration_seconds, now)

    def why_suspend_heartbeats(self, now: float) -> str:
        """Return why the member should let its lease expire, or "". Any thread may call this.

        A member that would not notice a grant must not keep slices from members that would.
        """
        timeout = self.slices.spec.warm_timeout_seconds
        if now - self._advanced_at >= timeout:
            hint = "Look for a blocking call in an async handler"
            return f"the event loop has been blocked for {timeout} s. {hint}"
        if now - self._slice_watch_failing_since - self._reconnect_delay >= timeout + WATCH_RETRY_SECONDS:
            return f"the watch on this member's slices has failed for over {timeout} s"
        return ""

    def expects_first_slices(self, now: float) -> bool:
        """Whether the member has only just joined, so that its having no slice means nothing yet."""
        if self.leaving or self.gate.open_count or not self.config.spec.weight:
            return False
        return now < self._joined_at + 5 * self.slices.spec.settle_seconds + _FIRST_SLICES_SECONDS

    def slice_watch_overdue(self, now: float) -> float:
        """For how long the watch on the member's slices has failed, not counting its delays to reconnect."""
        failing_for = now - self._slice_watch_failing_since
        return failing_for - _DELAYS_TO_RECONNECT * self._reconnect_delay if self.registered else -math.inf

    def may_reconnect_slice_watch(self, now: float) -> bool:
        """Heartbeats go first. After an outage they usually show that the watch is obsolete."""
        return not self.slice_watch.heartbeat_is_overdue(now) or bool(self.why_suspend_heartbeats(now))

    @property
    def _reconnect_delay(self) -> float:
        watches = self._watches
        return watches.slice_timing.max_reconnect_delay if watches else 0.0

    # The owner of the member and the clock cause these events.

    def start(self, namespace: str, now: float) -> None:
        self.namespace = namespace
        self._enter(State.LEFT if self.leaving else State.CHECKING, now)

    def leave(self, now: float, *, at_once: bool = False, why: str = LEAVE_CALLED) -> None:
        """Hand the slices over. With `at_once`, cancel running work instead of waiting for it."""
        if not self.leaving and self.has_joined:
            self._actions.append(actions.AskedToLeave(why))
        self.slices.leave(now, at_once=at_once)
        if self.state is State.ACTIVE:
            self._enter(State.LEAVING, now)
        elif self.state is State.EXPIRED:
            self._enter(State.RELEASING, now)
        elif self.state is State.REGISTERING:
            # If the Member is being created, it is better deleted than left to expire.
            self._timeout_at = min(self._timeout_at, now + _CREATE_ANSWER_SECONDS)
        elif self.state in _JOINING:
            self._enter(State.LEFT, now)

    def abort(self, now: float) -> None:
        """Cancel all work and stop without telling the server, which then waits for the lease to expire."""
        self.slices.leave(now, at_once=True)
        if self.state in (*_REGISTERED, State.EXPIRED):
            self._enter(State.RELEASING, now)
        elif self.state in _JOINING:
            self._enter(State.LEFT, now)

    def advance(self, now: float) -> None:
        self.slices.advance(now)
        gave_up = now >= self.gate.give_up_at
        if self.state is State.LEAVING and self.slices.stopped:
            self._enter(State.STOPPING, now)
        # Once the lease has run out, there is no need to tell the server that the work has stopped.
        lease_over = self.state is State.STOPPING and now >= self.gate.lease.deadline
        if lease_over or (self.registered and gave_up):
            self._enter(State.RELEASING, now)
        if now >= self._timeout_at:
            self._enter(State.RELEASING if self.state is State.EXPIRED else State.LEFT, now)
        if self.state is State.RELEASING and (gave_up or not self.gate.owned):
            self._enter(State.LEFT if self.leaving else State.READING_RING, now)
            if not self.leaving:
                self._send_at += rejoin_delay(self._last_answer, self.gate.lease.duration, self._rng)
        if now >= self._send_at:
            self._join.sent(now)
            self._send_state_request(now)
        if self.registered:
            if self.slice_watch.advance(now):
                self._actions.append(actions.ReconnectSliceWatch())
            reports = replace_fields(self.slices.reports(), wanted_at=self.slice_watch.heartbeat_wanted_at)
            if reports != self._reports:
                self._reports = reports
                self._actions.append(actions.SetReports(reports))
        self._advanced_at = now

    # The answers to requests and heartbeats cause these events.

    def request_succeeded(self, request: ApiRequest, result: Ring | Member | None, now: float) -> None:
        if isinstance(request, actions.RefreshRing):
            if isinstance(result, Ring) and result.metadata.uid == self.slices.ring_uid:
                self.slices.set_ring(result)
        elif request is self._request:
            if isinstance(result, Ring):
                self._ring_read(result, now)
            elif isinstance(result, Member):
                self._member_read(result, request, now)
            elif isinstance(request, actions.CheckAccess):
                self._join.succeeded()
                self._enter(State.READING_RING, now)

    def request_failed(self, request: ApiRequest, error: Exception, now: float) -> None:
        if request is not self._request:
            return
        already_exists = isinstance(error, ApiError) and error.reason == "AlreadyExists"
        if isinstance(request, actions.DeleteMember):
            self._actions.append(actions.Retrying(f"Cannot delete this member's Member, retrying: {error}"))
            self._send_at = now + _DELETE_RETRY_SECONDS
        elif isinstance(request, actions.CreateMember) and already_exists:
            self._send(actions.GetMember(self._unconfirmed_name))
        else:
            self._join_failed(error, now)

    def heartbeat_answered(self, answer: Renewed | Gone, now: float) -> None:
        if answer.uid != self.slices.uid:
            return
        if isinstance(answer, Gone):
            self._registration_ended(answer, now)
            return
        self.gate.meter.schedule(answer.status.load_after_seconds, now)
        self._last_answer = answer.status
        if drain := answer.status.drain_timeout_seconds:
            self.slices.set_timeouts(warm=answer.status.warm_timeout_seconds, drain=drain)
            self._ring_read_at = now
        self.slice_watch.heartbeat_answered(answer, now)
        self._hedging.heartbeat_answered(
            answer.sent_at, self.gate.lease.duration, prompt=answer.prompt, limit=answer.status.max_hedges
        )
        if self._watches is None:
            self._start_watches(bookmarks=sends_bookmarks(answer.status))
        elif answer.after_outage:
            self._actions.append(actions.ReconnectWatches())
        elif self.slice_watch.misses_changes():
            self._actions.append(actions.ResumeSliceWatch())
        if answer.status.phase == "Leaving":
            self.leave(now, why=self._why_deleted(answer.status.reason))

    # The watches cause these events.

    def slice_changed(self, vslice: VirtualNodeSlice, now: float, *, deleted: bool) -> None:
        (self.slices.forget if deleted else self.slices.observe)(vslice, now)
        # The Ring's timeouts matter only while slices move. A watch would send its status to every member.
        if now - self._ring_read_at >= _RING_REFRESH_SECONDS:
            self._ring_read_at = now
            if self._last_answer.drain_timeout_seconds:
                self.slice_watch.want_heartbeat(now)
            else:
                self._actions.append(actions.RefreshRing())

    def slice_watch_changed(self, now: float, *, healthy: bool) -> None:
        """The watch on the member's slices has been established, or a request for it has failed."""
        self._slice_watch_failing_since = math.inf if healthy else min(self._slice_watch_failing_since, now)

    def member_changed(self, member: Member, now: float, *, deleted: bool) -> None:
        if member.status.phase == "Leaving" or member.metadata.deletion_timestamp:
            self.leave(now, why=self._why_deleted(member.status.reason))
        if deleted or member.status.phase == "Evicted":
            self.heartbeat_answered(Gone(member.metadata.uid), now)
            if self.state is State.EXPIRED:
                self._enter(State.RELEASING, now)

    def _why_deleted(self, reason: str) -> str:
        if reason == "RingDeleted":
            return f"the Ring {self.namespace}/{self.config.spec.ring} was deleted"
        return f"its Member {self.member.name} was deleted"

    # These methods make the transitions.

    def _enter(self, state: State, now: float) -> None:
        self._actions.append(actions.StateChanged(self.state, state))
        self.state = state
        if state is State.STOPPING:
            return  # The request to delete the Member goes on.
        self._request, self._send_at, self._timeout_at = None, math.inf, math.inf
        if state in (State.CHECKING, State.READING_RING, State.LEAVING):
            self._send_at = now
        elif state is State.EXPIRED:
            self.slices.lose(now)
        elif state is State.RELEASING:
            self.slices.lose(now)
            self._hedging.registration_ended()
            self._actions += [actions.StopHeartbeats(), actions.StopWatches()]

    def _registration_ended(self, gone: Gone, now: float) -> None:
        if gone.why_deleted:
            self.leave(now, why=self._why_deleted(gone.why_deleted))
        if self.state is State.ACTIVE:
            self._enter(State.EXPIRED, now)
            if self._watches and self._watches.member_timing:
                # A heartbeat's 410 can overtake the watch event which shows that the Member was deleted.
                self._actions.append(actions.ResumeMemberWatch())
                self._timeout_at = now + _MEMBER_WATCH_ANSWER_SECONDS
                return
        self._enter(State.RELEASING, now)

    def _start_watches(self, *, bookmarks: bool) -> None:
        spec, lease = self.slices.spec, self.gate.lease.duration
        timing = slice_watch_timing(spec, lease, bookmarks=bookmarks)
        self._watches = actions.StartWatches(
            self.member.name,
            timing._replace(may_reconnect=self.may_reconnect_slice_watch),
            silence_seconds(spec, lease) if bookmarks else math.inf,
            None if bookmarks else member_watch_timing(spec, lease),
            self._created_version,
        )
        self._actions.append(self._watches)

    def _send(self, request: ApiRequest) -> None:
        self._request, self._send_at = request, math.inf
        self._actions.append(request)

    def _send_state_request(self, now: float) -> None:
        if self.registered:
            self._send(actions.DeleteMember(self.member))
        elif self.state is State.READING_RING and self._join.ring_is_known:
            self._register(now)
        else:
            self._send(actions.CheckAccess() if self.state is State.CHECKING else actions.ReadRing())

    def _ring_read(self, ring: Ring, now: float) -> None:
        self.slices.set_ring(ring)
        self._ring_read_at = now
        spec = self.config.spec
        if ring.metadata.deletion_timestamp:
            wanted = f"a new Ring {self.namespace}/{spec.ring}, as the old one is being deleted"
            self._join_failed(NotYet(wanted), now)
        elif self.config.shard_selector and ring.spec.shard_by != "UID":
            message = (
                f"shard_selector=True needs a Ring with shardBy: UID, which API servers can filter by, "
                f"but {self.namespace}/{spec.ring} is sharded by {ring.spec.shard_by}"
            )
            self._join_failed(ConfigurationError(message), now)
        else:
            self._join.ring_is_known = True
            self._register(now)

    def _register(self, now: float) -> None:
        spec = self.config.spec
        # After a create of unknown outcome the name is used again. With a new name, the first Member might
        # exist too, and would be given slices that nobody works on.
        self._unconfirmed_name = self._unconfirmed_name or _member_name(spec.identity, self._rng)
        member = Member(
            api_version=API_VERSION,
            kind="Member",
            metadata=ObjectMeta(name=self._unconfirmed_name),
            spec=replace(spec, ring_uid=self.slices.ring_uid, watches=self.watches, replaces=self.member.uid),
        )
        self._enter(State.REGISTERING, now)
        self._send(actions.CreateMember(member, sent_at=now))

    def _member_read(self, member: Member, request: ApiRequest, now: float) -> None:
        self._unconfirmed_name = ""
        if member.spec.ring_uid != self.slices.ring_uid:
            self._join_failed(NotYet("a new registration, as the Ring has been recreated"), now)
            return
        lease = Lease(member.status.lease_duration_seconds)
        # The lease of a Member that already existed is of unknown age, so work waits for the first heartbeat.
        if isinstance(request, actions.CreateMember):
            lease.renewed(request.sent_at, lease.duration)
        self.member = MemberReference(name=member.metadata.name, uid=member.metadata.uid)
        if isinstance(request, actions.CreateMember):
            self.registered_watches = request.member.spec.watches
            self._created_version = int(member.metadata.resource_version or 0) or None
        else:
            self.registered_watches, self._created_version = member.spec.watches, None
        self.slices.register(self.member.uid, lease, now)
        self._join.succeeded()
        self._reports, self._joined_at = Reports(), now
        self._advanced_at, self._slice_watch_failing_since = now, math.inf
        self.slice_watch, self._watches = WatchMonitor(lease.duration), None
        self._enter(State.ACTIVE, now)
        scheduler = HeartbeatScheduler(self.member, lease, self._rng, self.report_health)
        scheduler.hedging.registered(self._hedging.last_answer_seconds)
        self._actions.append(actions.StartHeartbeats(scheduler))
        if self.leaving:
            self._enter(State.LEAVING, now)

    def _join_failed(self, error: Exception, now: float) -> None:
        self.failure = fatal_error(error, starting=not self.has_joined)
        if self.failure is not None or self.leaving:
            self._enter(State.LEFT, now)
            return
        if self.state is State.REGISTERING:
            self._enter(State.READING_RING, now)
        if self._join.has_timed_out(error, now):
            self._hedging.timed_out()
        self._request = None
        self._send_at = now + self._join.failed(error, now)
        self._actions.append(actions.Retrying(waiting_message(error)))


def _member_name(identity: str, rng: Random) -> str:
    stem = re.sub(r"[^a-z0-9]+", "-", identity.lower())[:200].strip("-") or "member"
    return f"{stem}-{''.join(rng.choices('bcdfghjklmnpqrstvwxz2456789', k=6))}"
