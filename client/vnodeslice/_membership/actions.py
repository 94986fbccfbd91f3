"""The member's states, and the actions that its state machine returns for a driver to perform."""

from dataclasses import dataclass
from enum import Enum

from vnodeslice._api.kinds import Member, MemberReference
from vnodeslice._api.ranges import Range
from vnodeslice._informer.store import InformerStore
from vnodeslice._informer.watch_timing import WatchTiming
from vnodeslice._membership.gate import Hold, Ownership
from vnodeslice._membership.heartbeats import HeartbeatScheduler, Reports


class State(Enum):
    """`state_machine.py` has a diagram of the transitions."""

    NEW = "not started"
    CHECKING = "checking that the API is installed and that the member may use it"
    READING_RING = "reading the Ring, or waiting to try that again"
    REGISTERING = "creating its Member"
    ACTIVE = "taking part in the ring"
    LEAVING = "handing its slices over"
    STOPPING = "telling the server that all its work has stopped"
    EXPIRED = "finding out from a server of version 0.1.0 whether its Member expired or was deleted"
    RELEASING = "waiting for its remaining work to end"
    LEFT = "finished"


# The driver answers each of these requests by calling `request_succeeded` or `request_failed`.


class CheckAccess:
    """Check the APIService and RBAC, and connect the informers. The result is None."""


class ReadRing:
    """Get the Ring in order to join it. The result is the Ring."""


class RefreshRing:
    """Get the Ring again, as a server of version 0.1.0 does not tell its timeouts. The result is the Ring."""


@dataclass(frozen=True)
class CreateMember:
    """The result is the Member."""

    member: Member
    sent_at: float


@dataclass(frozen=True)
class GetMember:
    """Get a Member that an earlier attempt created without receiving the answer. The result is the Member."""

    name: str


@dataclass(frozen=True)
class DeleteMember:
    """Ask the server to move this member's slices to others. The result is None."""

    member: MemberReference


ApiRequest = CheckAccess | ReadRing | RefreshRing | CreateMember | GetMember | DeleteMember


@dataclass(frozen=True)
class StartHeartbeats:
    scheduler: HeartbeatScheduler


@dataclass(frozen=True)
class SetReports:
    """Pass these to the heartbeat scheduler."""

    reports: Reports


class StopHeartbeats:
    """Abandon the heartbeats that are in flight, and send no more."""


HeartbeatAction = StartHeartbeats | SetReports | StopHeartbeats


@dataclass(frozen=True)
class StartWatches:
    """Watch the slices of the Member with this name and, given `member_timing`, the Member itself."""

    name: str
    slice_timing: WatchTiming
    silence_seconds: float  # The watch on the slices fails if it is silent for this long.
    member_timing: WatchTiming | None
    created_version: int | None  # The Member had no slices at this version, so no list is needed.


class ReconnectWatches:
    """Resume all watches on new connections, the informers' too. An outage may have killed them."""


class ReconnectSliceWatch:
    """Resume the watch on the member's slices on a new connection, because it is behind or dead."""


class ResumeSliceWatch:
    """If the watch on the member's slices is waiting to reconnect, reconnect it now."""


class ResumeMemberWatch:
    """If the watch on the Member is waiting to reconnect, reconnect it now."""


class StopWatches:
    """Stop the watches, if they were started."""


@dataclass(frozen=True)
class CancelWork:
    hold: Hold


@dataclass(frozen=True)
class OpenStore:
    """Call `store.open(range)`, which delivers the slice's objects to the store's listeners."""

    store: InformerStore
    range: Range


# The remaining actions are notifications for work queues, logs and metrics.


@dataclass(frozen=True)
class SliceOpened:
    ownership: Ownership


@dataclass(frozen=True)
class MoveDeferred:
    """The slice stays open until a moment when none of its work runs."""

    ownership: Ownership


@dataclass(frozen=True)
class SliceClosed:
    """This is the last chance for a work queue to add to the ownership's pending deletes."""

    ownership: Ownership


@dataclass(frozen=True)
class SliceReleased:
    ownership: Ownership


@dataclass(frozen=True)
class StateChanged:
    old: State
    new: State


@dataclass(frozen=True)
class AskedToLeave:
    why: str


@dataclass(frozen=True)
class Retrying:
    """A request failed, and will be sent again. The message is for the log."""

    message: str


WatchAction = (
    StartWatches | ReconnectWatches | ReconnectSliceWatch | ResumeSliceWatch | ResumeMemberWatch | StopWatches
)
Notification = (
    SliceOpened | MoveDeferred | SliceClosed | SliceReleased | StateChanged | AskedToLeave | Retrying
)
Action = ApiRequest | HeartbeatAction | WatchAction | CancelWork | OpenStore | Notification
