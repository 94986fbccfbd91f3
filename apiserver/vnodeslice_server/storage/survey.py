"""After each of etcd's elections, asks its members for their terms until all agree."""

import asyncio
import contextlib
import logging
import time

from vnodeslice_server.storage.errors import StorageError
from vnodeslice_server.storage.etcd import Etcd

log = logging.getLogger(__name__)

_PAUSE_SECONDS = 0.5
_PATIENCE_SECONDS = 30.0


async def survey(etcd: Etcd) -> None:
    """Until cancelled."""
    while True:
        began, complained = time.monotonic(), False
        while not etcd.leadership.agreed:
            terms: dict[int, int] = {}
            members: set[int] = set()
            await asyncio.gather(*(_ask(etcd, address, members, terms) for address in etcd.addresses))
            etcd.leadership.surveyed(members, terms, time.monotonic())
            if not complained and time.monotonic() - began > _PATIENCE_SECONDS:
                complained = True
                log.warning(
                    "failover takes one lease longer until every member of etcd is seen in the same term; "
                    "%d of %d answered. Is one down, or missing from --etcd-servers?",
                    len(terms),
                    len(members),
                )
            await asyncio.sleep(_PAUSE_SECONDS)
        if complained:
            log.info("every member of etcd has been seen in the same term")
        await asyncio.sleep(_PAUSE_SECONDS)


async def _ask(etcd: Etcd, address: str, members: set[int], terms: dict[int, int]) -> None:
    with contextlib.suppress(StorageError):
        status = await etcd.status(address)
        members.update(await etcd.member_ids(address))
        terms[status.id] = status.term
