"""The I/O that the balancer's pure code can ask for.

A heartbeat and a planning round are each a generator that yields these actions. A driver performs each
action, and resumes the generator with its result and the monotonic time. If the action fails, the driver
abandons the generator. The server drives them with asyncio, and the simulator on simulated time.
"""

from collections.abc import Generator
from typing import Any, NamedTuple, TypeVar

from vnodeslice._api.kinds import Member
from vnodeslice_server.storage.entries import CacheEntry
from vnodeslice_server.storage.records import GuardedWrite


class ReadMember(NamedTuple):
    """Read a Member consistently. The result is its entry, or None."""

    namespace: str
    name: str


class RenewLease(NamedTuple):
    """Renew an etcd lease. The result is its duration in seconds, or 0 if etcd did not renew it."""

    lease: int


class SyncCache(NamedTuple):
    """Wait until the cache holds every write that etcd has acknowledged. The result is an `AsOf`."""


class CommitWrites(NamedTuple):
    """Commit independent writes in any order. A write whose guard fails is dropped."""

    writes: list[GuardedWrite]


class ApplyReports(NamedTuple):
    """Run `steps` in the background, and wait at most `timeout_seconds` for them. They may fail."""

    member: CacheEntry[Member]
    steps: "Steps[None]"
    timeout_seconds: float


Action = ReadMember | RenewLease | SyncCache | CommitWrites | ApplyReports
T = TypeVar("T")
Steps = Generator[Action, tuple[Any, float], T]
