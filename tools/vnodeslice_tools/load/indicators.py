"""Computes the indicators that docs/operations/load-testing.md defines. It does no I/O and reads no clock."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from vnodeslice_tools.load.observations import STARTUP, WATCH, SliceEvent
from vnodeslice_tools.load.results import Distribution, Indicator
from vnodeslice_tools.load.scenario import Objectives

HANDOFF = "handoff"
FAILOVER = "failover"
RECOVERY = "recovery"
LABELS = {
    "call": "call latency, p99",
    "list": "list latency, p99",
    WATCH: "watch delay, p99",
    STARTUP: "member start-up, p99",
    HANDOFF: "handoff pause, p99",
    FAILOVER: "failover beyond the lease, p99",
    RECOVERY: "recovery beyond the lease",
    "leasesLost": "leases lost",
}


def distribution(samples: Iterable[float]) -> Distribution:
    """Percentiles use the nearest rank, so the p99 of fewer than 100 samples is their maximum."""
    ordered = sorted(samples)
    count = len(ordered)
    return Distribution(
        count, ordered[(count - 1) // 2], ordered[math.ceil(count * 99 / 100) - 1], ordered[-1]
    )


class PauseTracker:
    """Measures the pause from one owner closing a slice to the next owner opening it, across processes."""

    def __init__(self) -> None:
        self._ended: dict[str, SliceEvent] = {}
        self._epochs: dict[str, int] = {}

    def pauses(self, events: Iterable[SliceEvent], now: float) -> dict[str, list[float]]:
        """Return the pauses by indicator. A slice that is still closed counts with its pause so far."""
        pauses: defaultdict[str, list[float]] = defaultdict(list)

        def record(ended: SliceEvent, until: float) -> None:
            pauses[FAILOVER if ended.kind == "crashed" else HANDOFF].append(max(0, until - ended.time))

        for event in sorted(events, key=lambda event: (event.epoch, event.kind != "opened")):
            if event.kind == "opened":
                self._epochs[event.slice] = event.epoch
                if ended := self._ended.pop(event.slice, None):
                    record(ended, event.time)
            elif event.epoch >= self._epochs.get(event.slice, 0):
                self._ended.setdefault(event.slice, event)
        for ended in self._ended.values():
            record(ended, now)
        return pauses


def whole_again_at(events: Iterable[SliceEvent], since: float, now: float) -> float | None:
    """When the last of the slices that closed after `since` first opened again, or `now` if one has not."""
    reopened: dict[str, float | None] = {}
    for event in sorted(events, key=lambda event: event.time):
        if event.time >= since and event.kind != "opened":
            reopened.setdefault(event.slice, None)
        elif event.kind == "opened" and reopened.get(event.slice, since) is None:
            reopened[event.slice] = event.time
    return max((now if time is None else time for time in reopened.values()), default=None)


def evaluate(
    durations: Mapping[str, Sequence[float]], leases_lost: int, objectives: Objectives
) -> tuple[dict[str, Indicator], dict[str, Distribution]]:
    distributions = {name: distribution(samples) for name, samples in sorted(durations.items()) if samples}
    indicators = {name: Indicator(None, objective) for name, objective in objectives.items()}
    for kind, each in distributions.items():
        verb, _, resource = kind.partition(" ")
        name = kind if not resource else "list" if verb in ("list", "watchlist") else "call"
        if each.p99 >= (indicators[name].value or 0):
            indicators[name] = Indicator(each.p99, objectives[name], each.count, kind if resource else "")
    indicators["leasesLost"] = Indicator(leases_lost, objectives["leasesLost"])
    return indicators, distributions


def format_value(name: str, value: float | None) -> str:
    if value is None:
        return "-"
    if name == "leasesLost":
        return f"{value:,.0f}"
    return f"{value:,.2f} s" if value >= 1 else f"{value * 1000:.{int(value < 0.01)}f} ms"
