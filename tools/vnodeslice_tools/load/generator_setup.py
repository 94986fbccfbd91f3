"""What a run tells its generator processes about the target, and the names that it gives to its objects."""

from msgspec import Struct

OBJECT_LABEL = "vnodeslice-load"


class Login(Struct, frozen=True):
    kubeconfig: str | None
    context: str | None = None
    ports: tuple[int, ...] = ()
    """The ports of the server replicas, if requests bypass kube-apiserver."""
    account: str = ""
    """If this names a service account, each member gets its own token for that account."""


class Setup(Struct, kw_only=True):
    """Makes the process worker `index` of `count`, among those that run members or those that do not."""

    members: bool
    newcomers: bool
    """Whether its members are a phase's newcomers."""
    index: int
    count: int
    login: Login
    cluster: Login
    """The credentials for the ConfigMaps that members watch."""
    namespace: str
    label: str
    """The prefix of the names of this run's rings and objects."""


def ring_name(label: str, number: int) -> str:
    return f"{label}-{number}"


def canary_name(label: str) -> str:
    """Return the name of the Ring that the `gets`, `writes` and `watchers` of a scenario use."""
    return f"{label}-canary"
