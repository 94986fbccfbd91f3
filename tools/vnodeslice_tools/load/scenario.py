"""What a run is to do: phases, each with the state to reach and hold."""

from typing import Literal

from msgspec import Struct

Route = Literal["apiserver", "direct"]
Restart = Literal["", "graceful", "kill"]
Objectives = dict[str, float | None]
"""By indicator, the most that it may be. None measures it without judging it."""

OBJECTIVES: Objectives = {
    "call": 1.0,
    "list": 5.0,
    "watch": 1.0,
    "startup": 5.0,
    "handoff": 1.5,
    "failover": 1.5,
    "leasesLost": 0,
}


class DesiredState(Struct, frozen=True, kw_only=True, rename="camel"):
    """Times are in seconds, and rates for each second."""

    rings: int = 1
    slices: int = 256
    members: int = 0
    """In each ring, like `slices`."""
    lease: int = 10
    settle: int = 1
    join_rate: float = 0
    """0 lets the next member join as soon as an earlier one has started."""
    churn: float = 0
    crashes: float = 0
    watchers: int = 1
    gets: float = 5
    writes: float = 2
    lists: float = 0
    objects: int = 0
    object_size: int = 2_048
    changes: float = 0

    def value_of(self, field: str) -> float:
        """By the field's name in a scenario."""
        return float(getattr(self, self.__struct_fields__[self.__struct_encode_fields__.index(field)]))

    def grows_from(self, old: "DesiredState") -> bool:
        """Whether this state is reached by adding to the old one. Any other is built from nothing."""
        return (
            (self.slices, self.lease, self.settle) == (old.slices, old.lease, old.settle)
            and (self.object_size, bool(self.objects)) == (old.object_size, bool(old.objects))
            and self.rings >= old.rings
            and self.members >= old.members
            and self.objects >= old.objects
            and self.watchers >= old.watchers
        )


def title(name: str, state: DesiredState, raised: str) -> str:
    return f"{name}, {raised} {state.value_of(raised):,.10g}" if raised else name


class Phase(Struct, frozen=True, kw_only=True):
    name: str
    state: DesiredState
    hold: float
    objectives: Objectives
    restart: Restart = ""
    raised: str = ""
    """The field of the state that rises from step to step. The steps are phases of one name."""
    against: str = ""
    """The field that the envelope's plot pairs it with."""


class Scenario(Struct, frozen=True, kw_only=True):
    name: str
    route: Route
    replicas: int
    etcd_members: int
    phases: list[Phase]
