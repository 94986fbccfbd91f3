"""What passes between a run and its generator processes: one line of JSON each way for each order."""

from msgspec import Struct

from vnodeslice_tools.load.observations import Observations
from vnodeslice_tools.load.scenario import DesiredState


class Login(Struct, frozen=True):
    kubeconfig: str | None
    context: str | None = None
    ports: tuple[int, ...] = ()
    """Of the replicas, where these are called directly."""
    account: str = ""
    """A service account, of which each member is to have a token of its own."""


class Setup(Struct, tag=True, kw_only=True):
    """The process is number `index` of `count` that have the same part: members, or all other traffic."""

    members: bool
    index: int
    count: int
    login: Login
    cluster: Login
    """For the watched objects."""
    namespace: str
    label: str
    """What the names of this run's rings and objects begin with."""


class Prepare(Struct, tag=True):
    """Make the objects of a state."""

    state: DesiredState


class RampUp(Struct, tag=True):
    state: DesiredState
    start: float


class HoldLoad(Struct, tag=True):
    start: float
    seconds: float


class Poll(Struct, tag=True):
    due_before: float
    """With 0, only `done` is wanted."""


class Collect(Struct, tag=True):
    pass


Command = Setup | Prepare | RampUp | HoldLoad | Poll | Collect


class Reply(Struct):
    done: int = 0
    """Of the objects, tokens, members or watchers of the last Prepare or RampUp."""
    busy: int = 0
    """How many things are still under way."""
    open_slices: int = 0
    leases_lost: int = 0
    observations: Observations | None = None
    error: str = ""


def ring_name(label: str, number: int) -> str:
    return f"{label}-{number}"


def canary_name(label: str) -> str:
    """The Ring that `gets`, `writes` and `watchers` are about."""
    return f"{label}-canary"
