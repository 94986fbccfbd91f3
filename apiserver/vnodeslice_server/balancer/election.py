"""Leader election for the planner, on an etcd lease. Safety does not depend on having only one leader."""

import asyncio
import logging
import time

from vnodeslice_server.balancer.planner_loop import PlannerLoop
from vnodeslice_server.storage.errors import StorageError, Unavailable
from vnodeslice_server.storage.records import EtcdLease, GuardedWrite, Unchanged
from vnodeslice_server.storage.store import Store
from vnodeslice_server.storage.tasks import first_of

log = logging.getLogger(__name__)

PLANNER_KEY = "planner"
_LEASE_SECONDS = 4
_RENEW_SECONDS = 1.0
_RETRY_SECONDS = 0.5


class Election:
    def __init__(self, store: Store, identity: str) -> None:
        self.leading = False
        self._store = store
        self._identity = identity

    async def run(self) -> None:
        """Campaign whenever there is no planner. Cancelling this resigns at once."""
        store, last_error = self._store, ""
        while True:
            await store.wait_until(lambda: PLANNER_KEY not in store.cache.control_keys)
            try:
                await self._campaign()
                await store.sync()
                last_error = ""
            except StorageError as error:
                if last_error != (last_error := str(error)):
                    log.warning("cannot act as the planner: %s", last_error)
                await asyncio.sleep(_RETRY_SECONDS)

    async def _campaign(self) -> None:
        store = self._store
        lease = await store.grant(_LEASE_SECONDS)
        try:
            if revision := await store.commit(
                GuardedWrite(PLANNER_KEY, self._identity.encode(), 0, lease=lease.id)
            ):
                await self._lead(lease, revision)
        finally:
            await store.revoke(lease.id)

    async def _lead(self, lease: EtcdLease, revision: int) -> None:
        store = self._store
        await store.sync()
        log.info("this replica is now the planner")
        self.leading = True
        try:
            await first_of(
                store.wait_until(lambda: self._elected_at() != revision),
                self._keep_alive(lease),
                PlannerLoop(store, Unchanged(PLANNER_KEY, revision)).run(),
            )
        finally:
            self.leading = False
            log.info("this replica is no longer the planner")

    def _elected_at(self) -> int:
        record = self._store.cache.control_keys.get(PLANNER_KEY)
        return record.revision if record else 0

    async def _keep_alive(self, lease: EtcdLease) -> None:
        renewed_at = time.monotonic()
        while time.monotonic() - renewed_at < lease.seconds:
            await asyncio.sleep(_RENEW_SECONDS)
            try:
                if await self._store.renew(lease.id):
                    renewed_at = time.monotonic()
            except Unavailable as error:
                log.warning("could not renew the planner's lease: %s", error)
        raise Unavailable("the planner's lease has run out")
