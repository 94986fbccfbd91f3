"""Polls the status of every etcd member, for the server's metrics and for safety rule 7."""

import asyncio
import contextlib
import logging
import math
import re
import time
from dataclasses import dataclass

import aiohttp

from vnodeslice_server.storage.errors import StorageError
from vnodeslice_server.storage.etcd import Etcd
from vnodeslice_server.storage.records import EtcdStatus

log = logging.getLogger(__name__)

_POLL_SECONDS = 5.0
_POLL_AFTER_ELECTION_SECONDS = 0.5
_WARN_AFTER_SECONDS = 30.0
_SCRAPE_SECONDS = 30.0
_SCRAPE_TIMEOUT_SECONDS = 3.0
_QUOTA = re.compile(r"^etcd_server_quota_backend_bytes ([0-9.e+]+)$", re.MULTILINE)
_FSYNC_BUCKET = re.compile(r'^etcd_disk_wal_fsync_duration_seconds_bucket{le="([^"]+)"} (\S+)$', re.MULTILINE)
_FSYNC_SUM = re.compile(r"^etcd_disk_wal_fsync_duration_seconds_sum (\S+)$", re.MULTILINE)


@dataclass
class EtcdMember:
    """The last known state of one etcd member. The values are kept while the member is down."""

    up: bool = False
    status: EtcdStatus | None = None
    quota_bytes: float | None = None
    fsync_histogram: tuple[list[tuple[str, float]], float] | None = None
    """The buckets and the sum of the member's own histogram of WAL fsync durations."""
    scrape_at: float = -math.inf


class StatusPoller:
    def __init__(self, etcd: Etcd) -> None:
        self.members: dict[str, EtcdMember] = {}
        """The members by address. A member appears once its first poll has succeeded or failed."""
        self._etcd = etcd

    async def run(self) -> None:
        """Poll until cancelled. After an election, poll more often until all members are in one term."""
        tracker, poll_at = self._etcd.raft_terms, -math.inf
        agreed_at, warned = time.monotonic(), False
        while True:
            if not tracker.agreed or time.monotonic() >= poll_at:
                poll_at = time.monotonic() + _POLL_SECONDS
                answered, total = await self._poll_all()
            if tracker.agreed:
                if warned:
                    log.info("every etcd member has been seen in the same raft term")
                agreed_at, warned = time.monotonic(), False
            elif not warned and time.monotonic() - agreed_at > _WARN_AFTER_SECONDS:
                warned = True
                log.warning(
                    "failover takes one lease longer until every etcd member is seen in the same raft term; "
                    "%d of %d answered. Is one down, or missing from --etcd-servers?",
                    answered,
                    total,
                )
            await asyncio.sleep(_POLL_AFTER_ELECTION_SECONDS)

    async def _poll_all(self) -> tuple[int, int]:
        """Return how many members reported their term, and how many there are, if the terms were needed."""
        etcd, need_terms = self._etcd, not self._etcd.raft_terms.agreed
        member_ids: set[int] = set()
        terms: dict[int, int] = {}

        async def poll(address: str) -> None:
            member = self.members.get(address) or EtcdMember()
            try:
                member.status = status = await etcd.status(address)
                if need_terms:
                    member_ids.update(await etcd.member_ids(address))
                    terms[status.id] = status.term
                if time.monotonic() >= member.scrape_at:
                    await self._scrape(address, member)
                member.up = True
            except StorageError:
                member.up, member.scrape_at = False, -math.inf
            self.members[address] = member

        await asyncio.gather(*map(poll, etcd.options.endpoints))
        if need_terms:
            etcd.raft_terms.record_poll(member_ids, terms, time.monotonic())
        return len(terms), len(member_ids)

    async def _scrape(self, address: str, member: EtcdMember) -> None:
        """etcd reports its quota and fsync durations only in its own metrics, at its client address."""
        member.scrape_at = time.monotonic() + _SCRAPE_SECONDS
        with contextlib.suppress(aiohttp.ClientError, OSError, ValueError):
            tls = self._etcd.options.tls_context()
            async with (
                asyncio.timeout(_SCRAPE_TIMEOUT_SECONDS),
                aiohttp.ClientSession() as session,
                session.get(f"https://{address}/metrics", ssl=tls, allow_redirects=False) as response,
            ):
                text = await response.text()
            if found := _QUOTA.search(text):
                member.quota_bytes = float(found[1])
            buckets = [(bound, float(count)) for bound, count in _FSYNC_BUCKET.findall(text)]
            if buckets and (found := _FSYNC_SUM.search(text)):
                member.fsync_histogram = buckets, float(found[1])
