"""One task in the whole ring, run by the owner of its name's slice."""

import asyncio
import logging
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from random import Random
from typing import Any

from vnodeslice import _clock
from vnodeslice._api.kinds import RingSpec
from vnodeslice._arguments import is_async, takes
from vnodeslice._core.backoff import backoff
from vnodeslice._core.gate import Hold, NotOwned, Tenure
from vnodeslice._core.ranges import point_of
from vnodeslice._gated import Gated, call_handler
from vnodeslice._held import Held
from vnodeslice._runtime import Runtime

log = logging.getLogger("vnodeslice")

_MAX_RETRY_SECONDS = 60.0


class Singleton:
    """A service of the runtime and a listener of the membership."""

    def __init__(self, runtime: Runtime, name: str, function: Callable[..., Any]) -> None:
        self.name = name
        self._runtime = runtime
        self._function = function if takes(function, 1) else _ignoring_its_hold(function)
        self._executor = ThreadPoolExecutor(thread_name_prefix=f"vnodeslice-{name}")
        self._hold: Hold | None = None
        self._finished_in: Tenure | None = None
        self._failures = 0
        self._not_before = -math.inf

    def check(self, spec: RingSpec) -> None:
        """Any ring will do."""

    def pump(self) -> None:
        if self._hold is not None:
            return
        runtime, now = self._runtime, _clock.now()
        point = point_of(runtime.membership.spec.shard_by, self.name)
        if now < self._not_before or runtime.gate.refusal(point, now):
            return
        if runtime.gate.tenures.at(point) is self._finished_in:
            return
        hold = self._hold = runtime.gate.hold(point, now, timed=False)
        log.info("Starting the singleton %r with token %d", self.name, hold.tenure.epoch)
        task = runtime.spawn(self._run(hold))
        hold.on_revoke = task.cancel
        task.add_done_callback(lambda _: self._ended(hold))

    def opened(self, tenure: Tenure, now: float) -> None:
        """The next `pump` starts it."""

    def closed(self, tenure: Tenure, now: float) -> None:
        """It may run for ever, so it is not waited for."""
        if self._hold is not None and self._hold.tenure is tenure:
            self._runtime.gate.revoke(self._hold, f"slice {tenure.slice} is closed: {tenure.why_closed}")

    def released(self, tenure: Tenure, now: float) -> None:
        """It has ended by now."""

    async def _run(self, hold: Hold) -> None:
        began, gated = _clock.now(), Gated(self._runtime, hold, self._executor)
        try:
            await call_handler(self._function, Held(self.name, gated), gated)
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            self._failures = 1 if _clock.now() - began > _MAX_RETRY_SECONDS else self._failures + 1
            if hold.why_over or isinstance(error, NotOwned):
                self._failures = 0
                self._not_before = _clock.now() + 0.1
                log.info("Stopped the singleton %r: %s", self.name, hold.why_over or error)
                return
            delay = backoff(self._failures, Random(), first=0.5, most=_MAX_RETRY_SECONDS)
            self._not_before = _clock.now() + delay
            log.exception("The singleton %r failed, and starts again in %.1f s", self.name, delay)
        else:
            if not hold.why_over:
                self._finished_in = hold.tenure

    def _ended(self, hold: Hold) -> None:
        self._hold = None
        self._runtime.gate.end(hold, _clock.now())
        self._runtime.wake()


def _ignoring_its_hold(function: Callable[[], Any]) -> Callable[[Held], Any]:
    async def call(held: Held) -> Any:
        return await function()

    return call if is_async(function) else lambda held: function()
