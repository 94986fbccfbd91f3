"""Tells a work queue how a handler ended, and logs that."""

import asyncio
import logging
import reprlib

from vnodeslice._controller.informer import NotReady
from vnodeslice._controller.results import PermanentError, Requeue
from vnodeslice._kube.errors import ApiError, VnodesliceError, describe_error
from vnodeslice._logging import LIBRARY_LOGGER, WorkLogger
from vnodeslice._membership.gate import Gate, Hold, NotOwned, Stage
from vnodeslice._membership.work_queue import WorkItem, WorkQueue

_QUIET_CONFLICTS = 6  # More conflicts in a row than this are no ordinary race, and count as errors.


class Outcomes:
    def __init__(self, gate: Gate, queue: WorkQueue, controller: str, doing: str) -> None:
        """`doing` begins each log line, as in "Reconciling v1/pods"."""
        self._gate = gate
        self._queue = queue
        self._controller = controller
        self._doing = doing

    def record(
        self, item: WorkItem, hold: Hold, outcome: object, now: float, *, exists: bool, gave_way: bool
    ) -> str:
        """Return the result for the metrics. `gave_way` says that the handler saw `draining` true."""
        queue = self._queue
        if not hold.revoked_because:
            if gave_way and (outcome is None or (isinstance(outcome, Requeue) and not outcome.after)):
                queue.stopped_early(item, now)
                return "success" if outcome is None else "requeue"
            if outcome is None:
                queue.done(item, now, exists=exists)
                return "success"
            if isinstance(outcome, Requeue):
                queue.done(item, now, exists=exists, after=outcome.after)
                return "requeue"
        log = WorkLogger(LIBRARY_LOGGER, self._controller, item.key, hold.ownership.epoch)
        what = f"{self._doing} {item.key!r}"
        if hold.revoked_because or (isinstance(outcome, NotOwned) and self._ownership_in_doubt(hold, now)):
            log.debug("%s has been stopped: %s", what, hold.revoked_because or outcome)
            # A daemon that started again at once would be in the way of the move that stopped it.
            (queue.stopped_early if hold.daemon and hold.draining else queue.interrupted)(item, now)
            return "interrupted"
        if not isinstance(outcome, BaseException):
            outcome = TypeError(f"reconcile must return None or a Requeue, not {reprlib.repr(outcome)}")
        error = describe_error(outcome)
        if isinstance(outcome, PermanentError):
            log.error("%s failed permanently: %s", what, error)
            queue.done(item, now, exists=exists, error=error)
            return "permanent_error"
        delay = queue.failed(item, now, error, outcome.retry_after if isinstance(outcome, ApiError) else None)
        quiet = item.failures <= _QUIET_CONFLICTS and (_is_race(outcome) or isinstance(outcome, NotReady))
        trace = (
            None if isinstance(outcome, VnodesliceError) else (type(outcome), outcome, outcome.__traceback__)
        )
        level = logging.DEBUG if quiet else logging.ERROR
        log.log(level, "%s failed, retrying in %.3g s: %s", what, delay, error, exc_info=trace)
        return "conflict" if quiet and _is_race(outcome) else "error"

    def _ownership_in_doubt(self, hold: Hold, now: float) -> bool:
        """Whether a NotOwned was about this key, and not about another key that the handler tried to hold."""
        return hold.ownership.stage is not Stage.OPEN or not self._gate.in_time(now)


def outcome_of(task: asyncio.Task[object]) -> object:
    """Return the task's result or its exception. An exception object may be falsy."""
    if task.cancelled():
        return asyncio.CancelledError()
    error = task.exception()
    return task.result() if error is None else error


def _is_race(error: BaseException) -> bool:
    races = ("Conflict", "AlreadyExists", "NotFound")
    return isinstance(error, ApiError) and error.reason in races and not error._lasting
