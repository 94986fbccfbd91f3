"""A load scenario is a list of phases. Each phase has a state to ramp up to and then hold."""

from typing import Literal

from msgspec import Struct

Route = Literal["apiserver", "direct"]
Restart = Literal["", "graceful", "kill"]
Freeze = Literal["", "replicas", "etcd", "kube-apiserver"]
Objectives = dict[str, float | None]
"""The highest acceptable value of each indicator. With None, it is measured but cannot fail."""

OBJECTIVES: Objectives = {
    "call": 1.0,
    "list": 5.0,
    "watch": 1.0,
    "startup": 5.0,
    "handoff": 1.5,
    "failover": 1.5,
    "recovery": 5.0,
    "leasesLost": 0,
}


class DesiredState(Struct, frozen=True, kw_only=True, rename="camel"):
    """Times are in seconds, and rates are per second."""

    rings: int = 1
    slices: int = 256
    members: int = 0
    """Like `slices`, this is per ring."""
    lease: int = 10
    settle: int = 1
    join_rate: float = 0
    """With 0, the next member joins as soon as an earlier one has started."""
    churn: float = 0
    crashes: float = 0
    newcomers: int = 0
    """So many more members try to join during the hold, at `join_rate` or at once. They may have to wait."""
    watchers: int = 1
    gets: float = 5
    writes: float = 2
    lists: float = 0
    objects: int = 0
    object_size: int = 2_048
    changes: float = 0

    @property
    def all_members(self) -> int:
        return self.rings * self.members

    def offered_newcomers(self, hold: float) -> int:
        """At `join_rate`, a short hold may end before all newcomers have begun."""
        return min(self.newcomers, int(self.join_rate * hold)) if self.join_rate else self.newcomers

    def value_of(self, field: str) -> float:
        """Look up a field by the name that it has in a scenario file."""
        return float(getattr(self, self.__struct_fields__[self.__struct_encode_fields__.index(field)]))

    def grows_from(self, old: "DesiredState") -> bool:
        """Return whether adding to the old state reaches this one. If not, the target must be reset."""
        return (
            (self.slices, self.lease, self.settle) == (old.slices, old.lease, old.settle)
            and (self.object_size, bool(self.objects)) == (old.object_size, bool(old.objects))
            and not old.newcomers
            and self.rings >= old.rings
            and self.members >= old.members
            and self.objects >= old.objects
            and self.watchers >= old.watchers
        )


EMPTY = DesiredState(rings=0, watchers=0)
"""The state of a target before its first phase."""


def title(name: str, state: DesiredState, raised: str) -> str:
    return f"{name}, {raised} {state.value_of(raised):,.10g}" if raised else name


class Phase(Struct, frozen=True, kw_only=True):
    name: str
    state: DesiredState
    hold: float
    objectives: Objectives
    restart: Restart = ""
    freeze: Freeze = ""
    raised: str = ""
    """The field of the state that increases at each step. The steps are phases with the same name."""
    against: str = ""
    """The field that the report plots the raised field against."""


class Scenario(Struct, frozen=True, kw_only=True):
    name: str
    route: Route
    replicas: int
    etcd_members: int
    phases: list[Phase]
