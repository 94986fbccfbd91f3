"""How an informer's reads are going, for the member's health report and for the priority of lists."""

import math
from typing import NamedTuple

_ACTIVE_SECONDS = 1.0


class ReadFailure(NamedTuple):
    since: float
    message: str
    refused: bool  # The resource is not served or is forbidden, so waiting alone will not help.


class InformerStatus:
    def __init__(self, name: str) -> None:
        self.name = name
        self.needed = True  # Keys are forgotten while this informer fails.
        self.cpu_seconds = 0.0  # Decoding lists and events has taken this long.
        self.active_at = -math.inf  # The informer last began to catch up, or received data, at this time.
        self._failures: dict[str, ReadFailure] = {}  # The keys are operations, such as "list".

    @property
    def failure(self) -> ReadFailure | None:
        """The latest error, with the time since which some operation has been failing."""
        if not self._failures:
            return None
        latest = next(reversed(self._failures.values()))
        return latest._replace(since=min(failure.since for failure in self._failures.values()))

    def failed(self, operation: str, message: str, now: float, *, refused: bool = False) -> None:
        earlier = self._failures.pop(operation, None)
        self._failures[operation] = ReadFailure(earlier.since if earlier else now, message, refused)

    def succeeded(self, operation: str) -> None:
        self._failures.pop(operation, None)

    def forget_refusals(self) -> None:
        """A list has succeeded, so the resource is served. A watch that still fails stays on record."""
        self._failures = {name: each._replace(refused=False) for name, each in self._failures.items()}

    def is_active(self, now: float) -> bool:
        return now - self.active_at < _ACTIVE_SECONDS
