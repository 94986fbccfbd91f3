"""PriorityLevelConfigurations, and the seats that their shares come to."""

import math
from typing import Annotated, Literal, NamedTuple

from msgspec import Meta

from vnodeslice_server.flowcontrol.schemas import Named, Part

_Count = Annotated[int, Meta(ge=0)]
_Positive = Annotated[int, Meta(ge=1)]


class Queuing(Part, frozen=True, kw_only=True):
    queues: _Positive = 64
    hand_size: _Positive = 8
    queue_length_limit: _Positive = 50

    def __post_init__(self) -> None:
        if self.hand_size > self.queues:
            raise ValueError("handSize exceeds queues")


class _LimitResponse(Part, frozen=True, kw_only=True):
    queuing: Queuing | None = None


class _Shares(Part, frozen=True, kw_only=True):
    nominal_concurrency_shares: _Count = 0
    lendable_percent: Annotated[int, Meta(ge=0, le=100)] = 0
    borrowing_limit_percent: _Count | None = None
    limit_response: _LimitResponse = _LimitResponse()


class _LevelSpec(Part, frozen=True, kw_only=True):
    type: Literal["Exempt", "Limited"]
    limited: _Shares = _Shares()
    exempt: _Shares = _Shares()


class Bounds(NamedTuple):
    nominal: int
    lower: int
    upper: int


class LevelConfiguration(Part, frozen=True, kw_only=True):
    metadata: Named
    spec: _LevelSpec

    @property
    def exempt(self) -> bool:
        return self.spec.type == "Exempt"

    @property
    def queuing(self) -> Queuing | None:
        """None if a request that finds no seat is refused."""
        return self.spec.limited.limit_response.queuing

    @property
    def shares(self) -> int:
        return self._terms.nominal_concurrency_shares

    @property
    def _terms(self) -> _Shares:
        return self.spec.exempt if self.exempt else self.spec.limited

    def bounds(self, total_seats: int, total_shares: int) -> Bounds:
        nominal, borrowing = math.ceil(total_seats * self.shares / (total_shares or 1)), total_seats
        if self._terms.borrowing_limit_percent is not None:
            borrowing = _percent(nominal, self._terms.borrowing_limit_percent)
        return Bounds(nominal, nominal - _percent(nominal, self._terms.lendable_percent), nominal + borrowing)


EXEMPT = LevelConfiguration(metadata=Named(name="exempt"), spec=_LevelSpec(type="Exempt"))
CATCH_ALL = LevelConfiguration(
    metadata=Named(name="catch-all"),
    spec=_LevelSpec(type="Limited", limited=_Shares(nominal_concurrency_shares=5)),
)


def _percent(seats: int, percent: int) -> int:
    return (seats * percent + 50) // 100
