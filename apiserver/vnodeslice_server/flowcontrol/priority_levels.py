"""The PriorityLevelConfiguration type, and the conversion of its concurrency shares into seats."""

import math
from typing import Annotated, Literal, NamedTuple

from msgspec import Meta

from vnodeslice_server.flowcontrol.flow_schemas import ApiStruct, NameRef

_Count = Annotated[int, Meta(ge=0)]
_Positive = Annotated[int, Meta(ge=1)]


class Queuing(ApiStruct, frozen=True, kw_only=True):
    queues: _Positive = 64
    hand_size: _Positive = 8
    queue_length_limit: _Positive = 50

    def __post_init__(self) -> None:
        if self.hand_size > self.queues:
            raise ValueError("handSize exceeds queues")


class _LimitResponse(ApiStruct, frozen=True, kw_only=True):
    queuing: Queuing | None = None


class _ConcurrencySettings(ApiStruct, frozen=True, kw_only=True):
    nominal_concurrency_shares: _Count = 0
    lendable_percent: Annotated[int, Meta(ge=0, le=100)] = 0
    borrowing_limit_percent: _Count | None = None
    limit_response: _LimitResponse = _LimitResponse()


class _LevelSpec(ApiStruct, frozen=True, kw_only=True):
    type: Literal["Exempt", "Limited"]
    limited: _ConcurrencySettings = _ConcurrencySettings()
    exempt: _ConcurrencySettings = _ConcurrencySettings()


class SeatBounds(NamedTuple):
    nominal: int
    lower: int
    upper: int


class PriorityLevelConfiguration(ApiStruct, frozen=True, kw_only=True):
    metadata: NameRef
    spec: _LevelSpec

    @property
    def exempt(self) -> bool:
        return self.spec.type == "Exempt"

    @property
    def queuing(self) -> Queuing | None:
        """The queuing settings, or None if the level rejects a request that finds no free seat."""
        return self.spec.limited.limit_response.queuing

    @property
    def shares(self) -> int:
        return self._concurrency.nominal_concurrency_shares

    @property
    def _concurrency(self) -> _ConcurrencySettings:
        return self.spec.exempt if self.exempt else self.spec.limited

    def bounds(self, total_seats: int, total_shares: int) -> SeatBounds:
        nominal, borrowing = math.ceil(total_seats * self.shares / (total_shares or 1)), total_seats
        if self._concurrency.borrowing_limit_percent is not None:
            borrowing = _percent(nominal, self._concurrency.borrowing_limit_percent)
        return SeatBounds(
            nominal, nominal - _percent(nominal, self._concurrency.lendable_percent), nominal + borrowing
        )


EXEMPT = PriorityLevelConfiguration(metadata=NameRef(name="exempt"), spec=_LevelSpec(type="Exempt"))
CATCH_ALL = PriorityLevelConfiguration(
    metadata=NameRef(name="catch-all"),
    spec=_LevelSpec(type="Limited", limited=_ConcurrencySettings(nominal_concurrency_shares=5)),
)


def _percent(seats: int, percent: int) -> int:
    return (seats * percent + 50) // 100
