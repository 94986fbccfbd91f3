"""Helpers that poll for a condition, so that no test needs a fixed sleep."""

import asyncio
import inspect
import time


def wait_for(condition, what, timeout=30, interval=0.05):
    """Return the condition's first true value, or fail with a message that names what was awaited."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {timeout} s for {what}; last saw {value!r}"
        time.sleep(interval)
    return value


async def wait_for_async(condition, what, timeout=30, interval=0.02):
    """Like `wait_for`, inside an event loop. The condition may be a coroutine function."""
    deadline = time.monotonic() + timeout
    while True:
        value = condition()
        if inspect.isawaitable(value):
            value = await value
        if value:
            return value
        assert time.monotonic() < deadline, f"waited {timeout} s for {what}; last saw {value!r}"
        await asyncio.sleep(interval)
