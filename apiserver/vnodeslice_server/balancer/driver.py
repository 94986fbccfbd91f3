"""Runs the balancer's pure steps with asyncio."""

import time
from collections.abc import Awaitable, Callable
from typing import Any, cast

from vnodeslice_server.balancer.actions import Action, Steps, T


async def drive(steps: Steps[T], perform: Callable[[Action], Awaitable[Any]]) -> T:
    """Perform each action that `steps` yields, and return what `steps` returns."""
    try:
        action = next(steps)
        while True:
            action = steps.send((await perform(action), time.monotonic()))
    except StopIteration as finished:
        return cast("T", finished.value)
