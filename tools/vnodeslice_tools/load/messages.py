"""The commands that a run sends to its generator processes, and their replies. Each is one line of JSON."""

from msgspec import Struct

from vnodeslice_tools.load.observations import Observations
from vnodeslice_tools.load.scenario import DesiredState


class Login(Struct, frozen=True):
    kubeconfig: str | None
    context: str | None = None
    ports: tuple[int, ...] = ()
    """The ports of the server replicas, if requests bypass kube-apiserver."""
    account: str = ""
    """If this names a service account, each member gets its own token for that account."""


class Setup(Struct, tag=True, kw_only=True):
    """Makes the process worker `index` of `count`, among those that run members or those that do not."""

    members: bool
    index: int
    count: int
    login: Login
    cluster: Login
    """The credentials for the ConfigMaps that members watch."""
    namespace: str
    label: str
    """The prefix of the names of this run's rings and objects."""


class Prepare(Struct, tag=True):
    """Create the objects and tokens that a state needs."""

    state: DesiredState


class RampUp(Struct, tag=True):
    state: DesiredState
    start: float


class HoldLoad(Struct, tag=True):
    start: float
    seconds: float


class Poll(Struct, tag=True):
    due_before: float
    """Only requests due before this time count as `busy`. With 0, slices are not counted either."""


class Collect(Struct, tag=True):
    pass


Command = Setup | Prepare | RampUp | HoldLoad | Poll | Collect


class Reply(Struct):
    done: int = 0
    """How many objects, tokens, members or watchers the last Prepare or RampUp has created."""
    busy: int = 0
    """How many operations are still in progress."""
    open_slices: int = 0
    leases_lost: int = 0
    observations: Observations | None = None
    error: str = ""


def ring_name(label: str, number: int) -> str:
    return f"{label}-{number}"


def canary_name(label: str) -> str:
    """Return the name of the Ring that the `gets`, `writes` and `watchers` of a scenario use."""
    return f"{label}-canary"
