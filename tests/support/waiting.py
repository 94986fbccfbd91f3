"""Waiting on a condition, never on the clock."""

import asyncio
import inspect
import time


def wait_for(condition, what, timeout=30, interval=0.05):
    """Return the condition's first true value, or fail, saying what was awaited."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {timeout} s for {what}; last saw {value!r}"
        time.sleep(interval)
    return value


async def wait_for_async(condition, what, timeout=30, interval=0.02):
    """The same inside an event loop. The condition may be a coroutine function."""
    deadline = time.monotonic() + timeout
    while True:
        value = condition()
        if inspect.isawaitable(value):
            value = await value
        if value:
            return value
        assert time.monotonic() < deadline, f"waited {timeout} s for {what}; last saw {value!r}"
        await asyncio.sleep(interval)
