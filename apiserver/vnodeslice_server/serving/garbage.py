"""Collects cyclic garbage without long pauses.

A full collection walks every object of every connection: over a second for 15,000 of them, in which no
heartbeat is served. So only young objects are collected routinely. Old ones rarely end up in cycles, and
are walked only once memory has doubled although the server holds no more than before.
"""

import asyncio
import gc
import logging
import sys
import time
from collections.abc import Callable

log = logging.getLogger(__name__)

_YOUNG_SECONDS = 0.1
_YOUNG_PER_CHECK = 100


class Growth:
    """Tells growth that the load explains from growth that it does not. Pure."""

    def __init__(self) -> None:
        self._load = self._blocks = 0

    def unexplained(self, load: int, blocks: int) -> bool:
        if not self._blocks or load > 1.1 * self._load:
            self.settle(load, blocks)
        return blocks > 2 * self._blocks

    def settle(self, load: int, blocks: int) -> None:
        self._load, self._blocks = load, blocks


async def collect(load: Callable[[], int]) -> None:
    """`load` is any measure that grows with what the server has to hold."""
    growth = Growth()
    gc.disable()
    try:
        while True:
            for _ in range(_YOUNG_PER_CHECK):
                await asyncio.sleep(_YOUNG_SECONDS)
                gc.collect(1)
            if growth.unexplained(load(), sys.getallocatedblocks()):
                began, found = time.monotonic(), gc.collect()
                log.info("a full collection freed %d objects in %.2f s", found, time.monotonic() - began)
                growth.settle(load(), sys.getallocatedblocks())
    finally:
        gc.enable()
