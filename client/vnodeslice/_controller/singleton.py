"""A task that runs once in the whole ring, on the member that owns the slice of its name."""

import asyncio
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from random import Random
from typing import Any

from vnodeslice import _clock
from vnodeslice._api.ranges import point_of
from vnodeslice._arguments import is_async, takes
from vnodeslice._controller.gated_backend import GatedBackend, Services, WorkOptions
from vnodeslice._controller.held import BlockingHeld, Held
from vnodeslice._kube.backoff import backoff
from vnodeslice._kube.errors import describe_error
from vnodeslice._logging import LIBRARY_LOGGER, WorkLogger
from vnodeslice._membership.deferred_move import DeferredMove
from vnodeslice._membership.gate import Hold, NotOwned, Ownership
from vnodeslice._membership.slices import SliceTracker
from vnodeslice._membership.work_queue import FAILING_ATTEMPTS, FAILING_SECONDS

_MAX_RETRY_SECONDS = 60.0


class Singleton:
    def __init__(
        self,
        slices: SliceTracker,
        services: Services,
        options: WorkOptions,
        name: str,
        function: Callable[..., Any],
    ) -> None:
        self.name = name
        self._slices = slices
        self._gate = slices.gate
        self._services = services
        self._options = options
        self._function = function if takes(function, 1) else _ignoring_held(function)
        self._executor = ThreadPoolExecutor(thread_name_prefix=f"vnodeslice-{name}")
        self._hold: Hold | None = None
        self._finished_in: Ownership | None = None
        self._stopped_for: DeferredMove | None = None
        self._failures = 0
        self._error = ""
        self._not_before = -math.inf

    @property
    def error(self) -> str:
        """The latest error, while the singleton keeps failing on this member."""
        hold, ownership = self._hold, self._gate.ownerships.at(self._point)
        recovered = hold is not None and _clock.now() - hold.began > FAILING_SECONDS
        failing = self._failures >= FAILING_ATTEMPTS and ownership is not None and not recovered
        return self._error if failing else ""

    @property
    def _point(self) -> int:
        return point_of(self._slices.spec.shard_by, self.name)

    def start_if_owned(self) -> None:
        now = _clock.now()
        if self._hold is not None or now < self._not_before:
            return
        gate, point = self._gate, self._point
        ownership = gate.ownerships.at(point)
        if ownership is None or ownership is self._finished_in or gate.refusal(point, now):
            return
        if ownership.asks_work_to_stop and ownership.move is self._stopped_for:
            return
        hold = self._hold = gate.hold(point, now, daemon=True)
        backend = GatedBackend(self._services, self.name, hold, self._executor, self._options)
        log = WorkLogger(LIBRARY_LOGGER, backend.controller, self.name, backend.token)
        log.info("Starting the singleton %r with token %d", self.name, backend.token)
        task = self._services.ticker.spawn(self._run(hold, backend, log))
        backend.cancel_through(task)
        task.add_done_callback(lambda _: self._ended(hold))

    async def _run(self, hold: Hold, backend: GatedBackend, log: WorkLogger) -> None:
        began, held = _clock.now(), (Held if is_async(self._function) else BlockingHeld)(self.name, backend)
        try:
            await backend.call_handler(self._function, held)
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            self._failures = 1 if _clock.now() - began > _MAX_RETRY_SECONDS else self._failures + 1
            if hold.revoked_because or isinstance(error, NotOwned):
                self._failures = 0
                self._not_before = _clock.now() + 0.1
                log.info("Stopped the singleton %r: %s", self.name, hold.revoked_because or error)
                return
            self._error = describe_error(error)
            delay = backoff(self._failures, Random(), first=0.5, most=_MAX_RETRY_SECONDS)
            self._not_before = _clock.now() + delay
            log.exception("The singleton %r failed, and starts again in %.1f s", self.name, delay)
        else:
            self._failures = 0
            if backend.saw_draining:  # It may have stopped early, for a move that is then called off.
                self._stopped_for = hold.ownership.move
            elif not hold.revoked_because:
                self._finished_in = hold.ownership

    def _ended(self, hold: Hold) -> None:
        self._hold = None
        self._gate.end(hold, _clock.now())
        self._services.ticker.wake()


def _ignoring_held(function: Callable[[], Any]) -> Callable[[Held], Any]:
    async def call(held: Held) -> Any:
        return await function()

    return call if is_async(function) else lambda held: function()
