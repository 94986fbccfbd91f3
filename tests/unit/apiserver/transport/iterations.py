"""Observes the event loop one iteration at a time."""

import asyncio


async def admitted_by_iteration(admitted, count):
    """Run the loop `count` times, and return who was admitted in each iteration that admitted anyone."""
    found = []
    for _ in range(count):
        await asyncio.sleep(0)
        found.append(admitted[:])
        admitted.clear()
    return [each for each in found if each]
