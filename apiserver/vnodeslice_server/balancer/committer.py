"""Commits independent writes side by side."""

import asyncio
from collections.abc import Sequence

from vnodeslice_server.storage.errors import StorageError
from vnodeslice_server.storage.etcd import Etcd
from vnodeslice_server.storage.records import Write

_CONCURRENCY = 32


async def commit_all(etcd: Etcd, writes: Sequence[Write]) -> None:
    """One that a guard refuses is dropped. The first storage error ends the batch, and is raised."""
    left = iter(writes)

    async def work() -> None:
        for write in left:
            await etcd.commit(write)

    try:
        async with asyncio.TaskGroup() as tasks:
            for _ in range(min(_CONCURRENCY, len(writes))):
                tasks.create_task(work())
    except* StorageError as failures:
        raise failures.exceptions[0] from None
