"""The kinds of loadbalance.k8s.io/v1. Their descriptions are what `kubectl explain` prints."""

from typing import Annotated, Literal

from msgspec import Meta, field

from vnodeslice._api.hashing import ShardBy as ShardBy
from vnodeslice._api.meta import Condition, Model, Object, Time, defaulted, list_map

GROUP = "loadbalance.k8s.io"
VERSION = "v1"
API_VERSION = f"{GROUP}/{VERSION}"
RING_LABEL = f"{GROUP}/ring"
RETRY_ANNOTATION = f"{GROUP}/retry"  # On a slice, this asks the planner to stop holding it back.
BOOKMARK_PERIOD_PARAMETER = "bookmarkPeriodMilliseconds"  # A watch with this gets bookmarks even if idle.
MIN_BOOKMARK_MILLISECONDS = 250
BUDGET_EXCEEDED = "BudgetExceeded"  # A refusal by a budget has a cause with this reason.
MEMBER_CHANGED_ANNOTATION = f"{GROUP}/member-changed"  # On a bookmark, this asks for a heartbeat at once.
MAX_SLICES = 65_536
MAX_LISTED_SLICES = 512  # One load report lists at most so many slices.
MAX_COST = 1e12
MAX_LISTED_PROBLEMS = 32  # Each list in a health report, and in `Watches`, has at most so many items.
MAX_TEXT_LENGTH = 400  # Each text in those has at most so many characters.
MAX_RING_NAME_LENGTH = 57  # With the suffix "-00000", a slice's name is then still a DNS label.

MemberPhase = Literal["Active", "Leaving", "Evicted"]
SlicePhase = Literal["Pending", "Active", "Warming", "Draining"]


class RingSpec(Model, frozen=True, kw_only=True):
    """How a controller's keys are cut into slices, and how those move."""

    slices: Annotated[
        int,
        Meta(
            ge=1,
            le=MAX_SLICES,
            description="How many slices the hash space is cut into. Choose several times the most members "
            "that you expect. Immutable.",
        ),
    ] = defaulted(256)
    shard_by: Annotated[
        ShardBy,
        Meta(
            description="What is hashed. Name: namespace/name, so an object that is deleted and made again "
            "keeps its owner. Namespace: a whole namespace has one owner. UID: metadata.uid. Immutable."
        ),
    ] = defaulted("Name")
    lease_duration_seconds: Annotated[
        int,
        Meta(
            ge=2,
            le=3600,
            description="How long a silent member keeps its slices, and so how long a failover takes. "
            "A change applies to members that register afterwards.",
        ),
    ] = defaulted(10)
    warm_timeout_seconds: Annotated[
        int,
        Meta(
            ge=1,
            le=86_400,
            description="How long a member may take to fill its caches for a slice. One that is not ready "
            "by then loses the slice and is given no other for a while.",
        ),
    ] = defaulted(120)
    drain_timeout_seconds: Annotated[
        int,
        Meta(
            ge=1,
            le=86_400,
            description="How long running work may go on once a leaving member's slice is Draining, before "
            "it is cancelled. A member that still holds the slice one lease duration later is evicted.",
        ),
    ] = defaulted(30)
    balance_timeout_seconds: Annotated[
        int,
        Meta(
            ge=1,
            le=86_400,
            description="How long a move that is only for balance or a pin waits for running work. The work "
            "is never cancelled: the move is then called off, and another slice is preferred.",
        ),
    ] = defaulted(600)
    settle_seconds: Annotated[
        int,
        Meta(
            ge=0,
            le=3600,
            description="Joins this close together are planned once, and held at most five times as long. "
            "A ring that has lost every owner waits three to five times as long. Failover never waits.",
        ),
    ] = defaulted(1)
    max_slices_per_member: Annotated[
        Annotated[int, Meta(ge=1, le=MAX_SLICES)] | None,
        Meta(description="A guard for members' memory. Slices that fit nowhere stay Pending, unreconciled."),
    ] = None
    paused: Annotated[
        bool, Meta(description="Start no balancing moves. Failover and leaving members are still served.")
    ] = defaulted(False)
    balance_by: Annotated[
        Literal["Count", "Load"],
        Meta(
            description="What is evened out. Count: each member gets its weighted share of the slices. "
            "Load: each gets its weighted share of the cost that members measure and report."
        ),
    ] = defaulted("Count")


class RingStatus(Model, frozen=True, kw_only=True):
    """The ring as the planner last saw it."""

    observed_generation: Annotated[int, Meta(description="The generation that this status describes.")] = 0
    members: Annotated[int, Meta(description="Registered members, leaving ones included.")] = defaulted(0)
    active_slices: Annotated[int, Meta(description="Slices with a live owner, moving or not.")] = defaulted(0)
    moving_slices: Annotated[int, Meta(description="Slices that are Warming or Draining.")] = defaulted(0)
    pending_slices: Annotated[int, Meta(description="Slices without a live owner.")] = defaulted(0)
    unopened_slices: Annotated[
        int, Meta(description="Slices whose live owner reports that it does not work on them.")
    ] = 0
    failing_keys: Annotated[int, Meta(description="Keys whose handlers keep failing, on all members.")] = 0
    queued_keys: Annotated[
        int, Meta(description="Keys that wait for a worker, on the members that report a problem.")
    ] = 0
    conditions: Annotated[
        list[Condition],
        list_map("type"),
        Meta(
            description="Ready: every slice has a live owner, and no owner reports that it cannot work. "
            "Balanced: ready, and no move is running or wanted. "
            "HotSlice, with balanceBy Load: some slice alone costs more than any member's share. "
            "Degraded: keys keep failing, or wait long for a worker. "
            "MembersDiffer: members watch different things. "
            "CrashLoop: some slices are suspected of making their owners crash, or are held back for it."
        ),
    ] = []


class Ring(Object, frozen=True, kw_only=True):
    """A Ring shares the keys of one controller among its replicas.

    Deleting it asks its members to leave; it goes once they and its slices have.
    """

    spec: Annotated[RingSpec, Meta(description="How keys are cut and moved.")] = field(
        default_factory=RingSpec
    )
    status: Annotated[RingStatus, Meta(description="Set by the server.")] = field(default_factory=RingStatus)


class Watches(Model, frozen=True, kw_only=True):
    """What a member works on. Keys can be forgotten for as long as a ring's members differ in this."""

    fingerprint: Annotated[
        str, Meta(max_length=64, description="Equal for members that watch the same things.")
    ]
    items: Annotated[
        list[str], Meta(description="Its resources, namespaces, selectors and singletons, for people.")
    ] = []


class MemberSpec(Model, frozen=True, kw_only=True):
    """Who a member is, and how much it takes."""

    ring: Annotated[str, Meta(description="The Ring, in the same namespace. Immutable.")]
    identity: Annotated[
        str,
        Meta(
            min_length=1,
            max_length=253,
            description="A name that outlives the process, usually its pod's. Immutable.",
        ),
    ]
    ring_uid: Annotated[
        str,
        Meta(description="Register only if the Ring has this uid. Filled in if absent. Immutable."),
    ] = field(default="", name="ringUID")
    weight: Annotated[
        int,
        Meta(
            ge=0,
            le=1_000_000,
            description="Its share of the slices, relative to the other members' weights. 0 takes none.",
        ),
    ] = defaulted(100)
    address: Annotated[
        str, Meta(max_length=261, description="host:port of the member's health port, if it has one.")
    ] = ""
    watches: Annotated[
        Watches | None, Meta(description="What it worked on when it registered. Immutable.")
    ] = None
    defers_moves: Annotated[
        bool,
        Meta(description="It heeds a slice's status.deferrable, so balancing waits for its work. Immutable."),
    ] = False
    replaces: Annotated[
        str,
        Meta(
            max_length=64,
            description="The uid of the Member that the same process had before it lost its lease, which "
            "shows that the process did not crash. Immutable.",
        ),
    ] = ""


Cost = Annotated[float, Meta(description="Seconds of work for each second, or the controller's own cost.")]
Objects = Annotated[int, Meta(description="Cached objects.")]
Busy = Annotated[float, Meta(description="How many workers were busy, on average.")]
Workers = Annotated[int, Meta(description="How many workers the member has.")]


class SliceLoad(Model, frozen=True, kw_only=True):
    """What one slice cost its owner."""

    index: Annotated[int, Meta(description="The slice's spec.index.")]
    cost: Cost = 0.0
    objects: Objects = 0


class MemberLoad(Model, frozen=True, kw_only=True):
    """A member's latest load report. Cost and objects are sums over its slices."""

    time: Annotated[Time, Meta(description="When it was taken in. For people only.")]
    cost: Cost = defaulted(0.0)
    objects: Objects = defaulted(0)
    busy: Busy = defaulted(0.0)
    workers: Workers = defaulted(0)
    slices: Annotated[list[SliceLoad], Meta(description="Its slices, the costliest first.")] = []
    truncated: Annotated[
        bool, Meta(description="Only the costliest are listed, and the others share the rest of the sums.")
    ] = False


class Report(Model, frozen=True, kw_only=True):
    """A statement about one epoch of one slice. It counts for no other epoch."""

    slice: Annotated[str, Meta(description="The VirtualNodeSlice's name.")]
    epoch: Annotated[int, Meta(ge=0, description="The slice's status.epoch.")]


class UnopenedSlice(Report, frozen=True, kw_only=True):
    """A slice that its owner has not opened in good time."""

    cause: Annotated[str, Meta(description="What the owner is waiting for.")] = ""


class FailingWatch(Model, frozen=True, kw_only=True):
    """A resource that a member needs and cannot read, so that it misses the changes to it."""

    resource: Annotated[str, Meta(description="Such as apps/v1/deployments.")]
    error: Annotated[str, Meta(description="The latest error.")] = ""


class FailingKey(Model, frozen=True, kw_only=True):
    """A key whose handler keeps failing, or has failed permanently."""

    key: Annotated[
        str, Meta(description="namespace/name, or the name of a singleton or of an informer's resource.")
    ]
    controller: Annotated[str, Meta(description="The controller's name, `singleton` or `informer`.")] = ""
    error: Annotated[str, Meta(description="The latest error.")] = ""


class MemberHealth(Model, frozen=True, kw_only=True):
    """What is wrong with a member. It is empty while all is well. Each list has at most 32 items."""

    stalled: Annotated[
        str, Meta(description="Why it can work on none of its slices, or would not notice a new one.")
    ] = ""
    unopened_count: Annotated[int, Meta(description="Slices that it has not opened in good time.")] = 0
    unopened: Annotated[list[UnopenedSlice], Meta(description="The first of those slices.")] = []
    failing_watches: Annotated[list[FailingWatch], Meta(description="Resources that it cannot read.")] = []
    failing_count: Annotated[int, Meta(description="Keys whose handlers keep failing.")] = 0
    failing: Annotated[list[FailingKey], Meta(description="The keys that have failed for longest.")] = []
    queued: Annotated[
        int, Meta(description="Keys that wait for a worker. Given only together with a problem.")
    ] = 0
    backlog: Annotated[bool, Meta(description="Some key has waited over a minute for a worker.")] = False
    listing: Annotated[
        bool, Meta(description="A slow list is still making progress, so its Warming slices get more time.")
    ] = False
    watches: Annotated[
        Watches | None, Meta(description="What it works on now, if that differs from spec.watches.")
    ] = None


class MemberStatus(Model, frozen=True, kw_only=True):
    """The state of a registration."""

    phase: Annotated[
        MemberPhase,
        Meta(
            description="Active: may be given slices. Leaving: is handing its slices over. Evicted: held "
            "on to a slice for too long; its lease is running out. The phase never goes back."
        ),
    ] = defaulted("Active")
    reason: Annotated[
        str, Meta(description="RingDeleted, if it is Leaving because its Ring was deleted.")
    ] = ""
    lease_duration_seconds: Annotated[int, Meta(description="The lease duration that etcd granted.")] = 0
    registered_by: Annotated[
        str, Meta(description="The user who created it, and the only one who may send its heartbeats.")
    ] = ""
    load: Annotated[
        MemberLoad | None, Meta(description="Renewed about every 15 s, if its Ring has balanceBy Load.")
    ] = None
    health: Annotated[
        MemberHealth | None, Meta(description="Its problems, if it has any. Renewed at most every 15 s.")
    ] = None


class Member(Object, frozen=True, kw_only=True):
    """A Member is one run of one controller process. It lasts while its heartbeats renew its lease.

    Deleting it, forced or not, asks the process to hand its slices over; it goes once it owns none.
    """

    spec: Annotated[MemberSpec, Meta(description="Who it is, and how much it takes.")]
    status: Annotated[MemberStatus, Meta(description="Set by the server.")] = field(
        default_factory=MemberStatus
    )


class Holder(Model, frozen=True, kw_only=True):
    """The Member that owns a slice, or is about to."""

    name: Annotated[str, Meta(description="The Member's name.")]
    uid: Annotated[str, Meta(description="The Member's uid.")]
    identity: Annotated[str, Meta(description="The Member's identity, usually its pod's name.")]
    lease_duration_seconds: Annotated[int, Meta(description="The Member's lease duration.")]
    create_revision: Annotated[int, Meta(description="The etcd revision that created the Member.")]


class SliceSpec(Model, frozen=True, kw_only=True):
    """A range of the hash space."""

    ring: Annotated[str, Meta(description="The Ring, in the same namespace. Immutable.")]
    index: Annotated[int, Meta(description="Its place in the ring. Go by the range instead. Immutable.")]
    start: Annotated[str, Meta(description="The first hash in the slice, in hexadecimal. Immutable.")]
    end: Annotated[str, Meta(description="The first hash after the slice, in hexadecimal. Immutable.")]
    pinned_to: Annotated[
        str,
        Meta(
            max_length=253,
            description="Keep the slice with the member of this identity. While there is none, the slice "
            "is balanced as usual.",
        ),
    ] = ""


class CrashLoop(Model, frozen=True, kw_only=True):
    """The record of a slice whose owners keep dying soon after they are given it."""

    state: Annotated[
        Literal["Suspected", "Testing", "HeldBack"],
        Meta(
            description="Suspected: waits without an owner for its turn. Testing: is tried on one member. "
            "HeldBack: is to blame, and gets no owner until its delay is over."
        ),
    ]
    deaths: Annotated[int, Meta(description="How many of its owners have died in a row.")] = 0
    delay_seconds: Annotated[int, Meta(description="How long it is held back this time.")] = 0
    failed_trials: Annotated[int, Meta(description="How many of those died while testing it.")] = 0
    deaths_alone: Annotated[
        int, Meta(description="How many of those died while testing only this slice.")
    ] = 0
    trial_seconds: Annotated[int, Meta(description="How long a member must live with it to clear it.")] = 0
    last_owner_uid: Annotated[str, Meta(description="The uid of the Member that died last.")] = field(
        default="", name="lastOwnerUID"
    )


class SliceStatus(Model, frozen=True, kw_only=True):
    """Who holds a slice."""

    phase: Annotated[
        SlicePhase,
        Meta(
            description="Pending: no owner. Active: the owner works. Warming: the owner works while the "
            "target fills its caches. Draining: the target is ready, and the owner finishes what runs."
        ),
    ] = defaulted("Pending")
    epoch: Annotated[
        int, Meta(description="The fencing token of the latest grant. For any key it only grows.")
    ] = defaulted(0)
    owner: Annotated[Holder | None, Meta(description="The one member that may work on its keys.")] = None
    target: Annotated[Holder | None, Meta(description="The member that it is moving to.")] = None
    deferrable: Annotated[
        bool,
        Meta(
            description="It is Draining only for balance or a pin. The owner cancels nothing and goes on "
            "serving its keys until no work runs, and the slice may return to Active."
        ),
    ] = False
    crash_loop: Annotated[
        CrashLoop | None, Meta(description="Set while it is suspected of making its owners crash.")
    ] = None
    last_identity: Annotated[
        str, Meta(description="The identity that last worked on it before, which the planner prefers.")
    ] = ""
    last_transition_time: Annotated[
        Time | None, Meta(description="When its phase or owner last changed. For people only.")
    ] = None


class VirtualNodeSlice(Object, frozen=True, kw_only=True):
    """A VirtualNodeSlice is a range of a Ring's hash space, with at most one owner at a time.

    The server alone makes and removes slices. Users may read, watch, label and pin them.
    """

    spec: Annotated[SliceSpec, Meta(description="The range, and an optional pin.")]
    status: Annotated[SliceStatus, Meta(description="Set by the server.")] = field(
        default_factory=SliceStatus
    )


class MemberReference(Model, frozen=True, kw_only=True):
    """One registration."""

    name: Annotated[str, Meta(min_length=1, description="The Member's name.")]
    uid: Annotated[str, Meta(min_length=1, description="The Member's uid.")]


class SliceReport(Report, frozen=True, kw_only=True):
    """What one slice has cost its owner. It is ignored unless the member owns the slice in that epoch."""

    cost: Cost = 0.0
    objects: Objects = 0


class LoadReport(Model, frozen=True, kw_only=True):
    """Averages since the last report. Cost and objects are sums over all slices, listed or not."""

    cost: Cost = 0.0
    objects: Objects = 0
    busy: Busy = 0.0
    workers: Workers = 0
    slices: Annotated[list[SliceReport], Meta(description="The member's slices, or its 512 costliest.")] = []


class HeartbeatSpec(Model, frozen=True, kw_only=True):
    """A renewal, and what the member has to report. Reports are idempotent."""

    member: Annotated[MemberReference, Meta(description="The Member whose lease is renewed.")]
    ready: Annotated[
        list[Report], Meta(description="Warming slices for which this member, their target, is warm.")
    ] = []
    released: Annotated[
        list[Report], Meta(description="Slices on which this member, their owner, has ended all work.")
    ] = []
    load: Annotated[
        LoadReport | None,
        Meta(
            description="Send it when status.loadAfterSeconds has passed. One that comes sooner, or has a "
            "figure outside 0 to 1e12, is ignored, and the lease is renewed all the same."
        ),
    ] = None
    health: Annotated[
        MemberHealth | None,
        Meta(description="The member's problems. Empty says that it has none, and absent says nothing."),
    ] = None
    stopped: Annotated[
        bool, Meta(description="All work has ended for good: release every slice and remove the Member.")
    ] = False


class HeartbeatStatus(Model, frozen=True, kw_only=True):
    """The answer to a heartbeat."""

    phase: Annotated[MemberPhase | None, Meta(description="The Member's phase. Absent once stopped.")] = None
    lease_duration_seconds: Annotated[
        int, Meta(description="How long the lease now lasts. Absent once stopped.")
    ] = 0
    load_after_seconds: Annotated[
        int | None, Meta(description="When the next load report will be taken. Absent if none is wanted.")
    ] = None
    reason: Annotated[str, Meta(description="The Member's status.reason.")] = ""
    members_differ: Annotated[
        str, Meta(description="The message of the Ring's MembersDiffer condition, while that is true.")
    ] = ""
    slices_resource_version: Annotated[
        str,
        Meta(
            description="The version of the latest recent change to the slices that the Member owns or is "
            "the target of, or 0. A watch on them that stays before this version is behind."
        ),
    ] = ""
    warm_timeout_seconds: Annotated[int, Meta(description="The Ring's spec.warmTimeoutSeconds.")] = 0
    drain_timeout_seconds: Annotated[int, Meta(description="The Ring's spec.drainTimeoutSeconds.")] = 0
    max_hedges: Annotated[
        int,
        Meta(
            description="How often to send an unanswered heartbeat again beside the first, unless such an "
            "attempt has lately been the only one answered. It is lower the more members the server has."
        ),
    ] = 0
    interval_milliseconds: Annotated[
        int,
        Meta(
            description="How long the server would like the member to wait between renewals, as far as its "
            "lease allows. It is longer the more members the server has."
        ),
    ] = 0


class Heartbeat(Object, frozen=True, kw_only=True):
    """A Heartbeat renews a Member's lease and carries its reports. It is never stored.

    The answer 410 means that the Member is gone or evicted for good. If it has the cause MemberDeleted or
    RingDeleted, the member was asked to leave, and should not register again.
    """

    spec: Annotated[HeartbeatSpec, Meta(description="The renewal and the reports.")]
    status: Annotated[HeartbeatStatus, Meta(description="Set by the server.")] = field(
        default_factory=HeartbeatStatus
    )


def slice_name(ring: str, index: int) -> str:
    return f"{ring}-{index:05d}"


def resource_path(plural: str, namespace: str, name: str = "") -> str:
    """The URL path of one of our collections or objects, for names that are already validated."""
    collection = f"/apis/{API_VERSION}/namespaces/{namespace}/{plural}"
    return f"{collection}/{name}" if name else collection
