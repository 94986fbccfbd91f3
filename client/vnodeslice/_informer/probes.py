"""The one-item lists whose versions the watch has to pass."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from vnodeslice._informer.cache import Segment


@dataclass(eq=False)
class Probe:
    # The read covers these segments. Each value is the segment's grant number when the read began.
    grants: dict[Segment, int]
    newest: int = -1  # The store had seen this version when the read began.
    version: int = -1
    answered_at: float = math.inf


class AnsweredProbes:
    def __init__(self) -> None:
        self.waiting: list[Probe] = []  # These wait for the watch to catch up, the oldest first.
        self._grants: dict[Segment, int] = {}

    def covers(self, segment: Segment) -> bool:
        return self._grants.get(segment) == segment.grant

    def add(self, probe: Probe) -> None:
        self._grants.update(probe.grants)
        self.waiting.append(probe)

    def take(self, has_passed: Callable[[Probe], bool]) -> list[Probe]:
        passed = list(filter(has_passed, self.waiting))
        self.waiting = [probe for probe in self.waiting if probe not in passed]
        return passed

    def forget(self, segment: Segment) -> None:
        """The segment no longer needs a proof, so drop the probes that were waiting only for it."""
        self._grants.pop(segment, None)
        for probe in self.waiting:
            probe.grants.pop(segment, None)
        self.waiting = [probe for probe in self.waiting if probe.grants]
