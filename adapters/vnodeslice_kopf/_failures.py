"""Which of one object's handlers are failing, summed up as a Controller reports it for a key."""

from dataclasses import dataclass
from typing import Literal

Result = Literal["success", "requeue", "error", "permanent_error", "interrupted"]


@dataclass(frozen=True, slots=True)
class Outcome:
    """What came of one call of a handler."""

    handler: str
    error: str = ""
    permanent: bool = False
    background: bool = False  # The handler is a timer or a daemon.
    change: int | None = None  # For a change handler, this identifies the state that it handled.
    seconds: float | None = None  # A timer's call took this long.

    @property
    def result(self) -> Result:
        return "success" if not self.error else "permanent_error" if self.permanent else "error"


def result_of(outcomes: list[Outcome], *, delayed: bool) -> Result:
    """Return the result of processing one event."""
    results = {outcome.result for outcome in outcomes}
    if "permanent_error" in results:
        return "permanent_error"
    return "error" if "error" in results else "requeue" if delayed else "success"


class Failures:
    __slots__ = ("_failing",)

    def __init__(self) -> None:
        self._failing: dict[str, tuple[int, Outcome]] = {}  # The number counts the failures in a row.

    def note(self, outcome: Outcome) -> None:
        count, _ = self._failing.pop(outcome.handler, (0, None))
        if outcome.change is not None:  # A permanent error stands until a later change is handled.
            self._failing = {
                handler: (times, last)
                for handler, (times, last) in self._failing.items()
                if not last.permanent or last.change in (None, outcome.change)
            }
        if outcome.error:
            self._failing[outcome.handler] = count + 1, outcome

    def settle(self, outcomes: list[Outcome]) -> None:
        """kopf has nothing left to retry, so a handler that has not just failed no longer applies."""
        self._failing = {
            handler: (times, last)
            for handler, (times, last) in self._failing.items()
            if last.permanent or last.background or last in outcomes
        }

    def count(self, handler: str) -> int:
        return self._failing.get(handler, (0, None))[0]

    def worst(self) -> tuple[int, str]:
        """Return the failures in a row and the last error. A permanent error has no count."""
        if not self._failing:
            return 0, ""
        count, last = max(self._failing.values(), key=lambda each: (each[1].permanent, each[0]))
        return 0 if last.permanent else count, f"{last.handler}: {last.error}"
