"""Commits independent writes side by side."""

from collections.abc import Sequence

from vnodeslice_server.storage.etcd import Etcd
from vnodeslice_server.storage.records import Write
from vnodeslice_server.storage.tasks import all_of

_CONCURRENCY = 32


async def commit_all(etcd: Etcd, writes: Sequence[Write]) -> None:
    """One that a guard refuses is dropped. The first storage error ends the batch, and is raised."""
    left = iter(writes)

    async def work() -> None:
        for write in left:
            await etcd.commit(write)

    await all_of(work() for _ in range(min(_CONCURRENCY, len(writes))))
