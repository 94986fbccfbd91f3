"""The one module that speaks to etcd.

It sits on aetcd's generated stubs, because `aetcd.Client` has no TLS, no failover and no ranges at a
revision. Every call is bounded in time and moves on to the next endpoint when one fails.
"""

import asyncio
import logging
import time
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import grpc
from aetcd import rpc

from vnodeslice_server.storage import errors
from vnodeslice_server.storage.grpc_stream import Ended, Pem, Stream
from vnodeslice_server.storage.options import EtcdOptions
from vnodeslice_server.storage.raft_terms import RaftTermTracker
from vnodeslice_server.storage.records import (
    EtcdLease,
    EtcdStatus,
    Gone,
    Guard,
    RangeResult,
    Record,
    Write,
    prefix_end,
)

log = logging.getLogger(__name__)
T = TypeVar("T")

_READ_SECONDS = 3.0
_WRITE_SECONDS = 5.0
_RENEW_SECONDS = 1.5
_RETRY_PAUSE_SECONDS = 0.1
# Without this a member that has lost its quorum keeps calls and watches hanging.
_NEEDS_LEADER = (("hasleader", "true"),)
_CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", -1),  # a page of large objects can have any size
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.min_reconnect_backoff_ms", 5_000),  # despite its name, how long a handshake may take
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),
)
# Failures that prove that etcd never took the request in.
_NOT_SENT = ("failed to connect to all addresses", "DNS resolution failed", "etcdserver: no leader")


class Batch(NamedTuple):
    """The changes to our keys among all of etcd's revisions up to `revision`."""

    records: list[Record]
    revision: int


class _Renewals:
    """One keep-alive stream that all renewals share. etcd answers in the order asked."""

    def __init__(self, stream: Stream, not_before: float) -> None:
        self.opens_at = max(not_before, time.monotonic())
        self._stream = stream
        self._unanswered: deque[tuple[int, asyncio.Future[int]]] = deque()
        self._task: asyncio.Task[None] | None = asyncio.create_task(self._run())

    @property
    def broken(self) -> bool:
        return self._task is None

    async def renew(self, lease: int) -> int:
        answer: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        self._unanswered.append((lease, answer))
        self._stream.send(rpc.LeaseKeepAliveRequest(ID=lease).SerializeToString())
        try:
            async with asyncio.timeout(_RENEW_SECONDS):
                return await answer
        except TimeoutError:
            self.close()  # which also bounds what waits
            raise errors.Unavailable("etcd did not answer a lease renewal") from None

    def close(self, why: str = "the stream of lease renewals ended") -> None:
        task, self._task = self._task, None
        if task:
            task.cancel()
        self._stream.close()
        while self._unanswered:
            if not (answer := self._unanswered.popleft()[1]).done():
                answer.set_exception(errors.Unavailable(why))

    async def _run(self) -> None:
        why = "etcd answered a renewal that was not the next"
        try:
            await asyncio.sleep(self.opens_at - time.monotonic())
            while True:
                for reply in map(rpc.LeaseKeepAliveResponse.FromString, await self._stream.read()):
                    if not self._unanswered or self._unanswered[0][0] != reply.ID:
                        return
                    if not (answer := self._unanswered.popleft()[1]).done():
                        answer.set_result(max(reply.TTL, 0))
        except Ended as ended:
            why = str(ended)
        finally:
            self.close(why)


class _Endpoint:
    def __init__(self, address: str, pem: Pem) -> None:
        self.address, self.pem = address, pem
        credentials = grpc.ssl_channel_credentials(pem.ca, pem.key, pem.certificate)
        self.channel = grpc.aio.secure_channel(address, credentials, options=_CHANNEL_OPTIONS)
        self.kv = rpc.KVStub(self.channel)
        self.leases = rpc.LeaseStub(self.channel)
        self.watching: set[Stream] = set()
        self._renewals: _Renewals | None = None

    def stream(self, method: str) -> Stream:
        return Stream(self.address, self.pem, f"/etcdserverpb.{method}", _NEEDS_LEADER)

    async def renew(self, lease: int) -> int:
        if self._renewals is None or self._renewals.broken:
            # Each stream costs a handshake, and an etcd without a leader ends them as fast as they come.
            not_before = self._renewals.opens_at + _RETRY_PAUSE_SECONDS if self._renewals else 0
            self._renewals = _Renewals(self.stream("Lease/LeaseKeepAlive"), not_before)
        return await self._renewals.renew(lease)

    def end_watches(self) -> None:
        """A watch cannot tell a silent member from a quiet one, so it moves on when the calls do."""
        for stream in self.watching:
            stream.close("calls have moved to another connection")

    async def close(self) -> None:
        self.end_watches()
        if self._renewals is not None:
            self._renewals.close()
        await self.channel.close()


class Etcd:
    def __init__(self, options: EtcdOptions) -> None:
        self.options = options
        self.on_request: Callable[[str, float, bool], None] = lambda operation, seconds, failed: None
        self.raft_terms = RaftTermTracker()
        self._endpoints = _connect(options.endpoints, options)
        self._retiring: set[asyncio.Task[None]] = set()
        self._prefix = options.prefix.rstrip("/") + "/"
        self._prefix_bytes = self._prefix.encode()

    async def close(self) -> None:
        for task in self._retiring:
            task.cancel()
        await asyncio.gather(*self._retiring, return_exceptions=True)
        for endpoint in self._endpoints:
            await endpoint.close()

    def reconnect(self, options: EtcdOptions) -> None:
        """Use new credentials from now on."""
        self.options = options
        self._retire(list(self._endpoints))
        self._endpoints = _connect([endpoint.address for endpoint in self._endpoints], options)

    def _replace_silent(self, endpoint: _Endpoint) -> None:
        """A connection that has died without a word looks ready to gRPC for as long as TCP keeps trying."""
        if endpoint in self._endpoints and endpoint.channel.get_state() == grpc.ChannelConnectivity.READY:
            self._endpoints[self._endpoints.index(endpoint)] = _Endpoint(endpoint.address, endpoint.pem)
            self._retire([endpoint])
            endpoint.end_watches()

    def _retire(self, endpoints: list[_Endpoint]) -> None:
        """Calls under way finish on the old connections."""

        async def retire() -> None:
            try:
                await asyncio.sleep(_WRITE_SECONDS + 1)
            finally:
                for endpoint in endpoints:
                    await endpoint.close()

        task = asyncio.create_task(retire())
        self._retiring.add(task)
        task.add_done_callback(self._retiring.discard)

    async def status(self, address: str) -> EtcdStatus:
        reply = await self._ask(address, lambda to: rpc.MaintenanceStub(to).Status, rpc.StatusRequest())
        sizes = reply.dbSize, reply.dbSizeInUse
        return EtcdStatus(reply.header.member_id, reply.raftTerm, reply.version, *sizes, list(reply.errors))

    async def member_ids(self, address: str) -> list[int]:
        reply = await self._ask(address, lambda to: rpc.ClusterStub(to).MemberList, rpc.MemberListRequest())
        return [member.ID for member in reply.members]

    async def _ask(self, address: str, method: Callable[[Any], Any], request: Any) -> Any:
        """A call to that member and no other."""
        endpoint = next(endpoint for endpoint in self._endpoints if endpoint.address == address)
        try:
            return await method(endpoint.channel)(request, timeout=_READ_SECONDS)
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
                self._replace_silent(endpoint)
            raise errors.Unavailable(f"etcd at {address}: {_details(error)}") from None

    async def revision(self) -> int:
        """A revision at least as new as every write that was acknowledged before this call."""
        reply = await self._range(rpc.RangeRequest(key=self._prefix_bytes, count_only=True))
        return int(reply.header.revision)

    async def range(self, start: str, end: str | None, *, revision: int = 0, limit: int = 0) -> RangeResult:
        """Our keys in [start, end), now or at `revision`. No `end` means to the last of them."""
        range_end = prefix_end(self._prefix).encode() if end is None else self._key(end)
        request = rpc.RangeRequest(key=self._key(start), range_end=range_end, revision=revision, limit=limit)
        reply = await self._range(request)
        records = [self._record(kv, kv.value) for kv in reply.kvs]
        return RangeResult(records, revision or reply.header.revision, reply.count - len(records))

    async def commit(self, write: Write) -> int | None:
        """The revision of the write, or None if one of its conditions did not hold."""
        key, value = self._key(write.key), write.encoded()
        if value is None:
            operation = rpc.RequestOp(request_delete_range=rpc.DeleteRangeRequest(key=key))
        else:
            # A put without ignore_lease would take the key off its lease for good.
            put = rpc.PutRequest(key=key, value=value, lease=write.lease, ignore_lease=write.replaces != 0)
            operation = rpc.RequestOp(request_put=put)
        request = rpc.TxnRequest(compare=map(self._compare, write.conditions), success=[operation])
        reply = await self._call(
            "txn",
            lambda endpoint: endpoint.kv.Txn(request, timeout=_WRITE_SECONDS, metadata=_NEEDS_LEADER),
            repeatable=False,
        )
        return int(reply.header.revision) if reply.succeeded else None

    async def grant(self, seconds: int) -> EtcdLease:
        request = rpc.LeaseGrantRequest(TTL=seconds)
        reply = await self._call(
            "grant",
            lambda endpoint: endpoint.leases.LeaseGrant(
                request, timeout=_WRITE_SECONDS, metadata=_NEEDS_LEADER
            ),
        )
        return EtcdLease(reply.ID, reply.TTL)

    async def renew(self, lease: int) -> int:
        """The seconds that the lease now has left: 0 if etcd does not know it. This writes nothing."""
        return await self._call("renew", lambda endpoint: endpoint.renew(lease))

    async def revoke(self, lease: int) -> None:
        """Try once: a lease that this misses runs out by itself."""
        try:
            await self._endpoints[0].leases.LeaseRevoke(
                rpc.LeaseRevokeRequest(ID=lease), timeout=_RENEW_SECONDS, metadata=_NEEDS_LEADER
            )
        except grpc.RpcError as error:
            log.debug("could not revoke lease %x: %s", lease, _details(error))

    async def watch(self, after: int) -> AsyncGenerator[Batch]:
        """Every revision after `after`, in order. It watches all of etcd, so that none is ever missing."""
        endpoint = self._endpoints[0]
        stream = endpoint.stream("Watch/Watch")
        # A watch that starts at the compaction revision misses a delete there (etcd#18089), so start
        # one earlier, which is then refused as compacted, and skip the repeat.
        create = rpc.WatchCreateRequest(key=b"\0", range_end=b"\0", start_revision=after)
        stream.send(rpc.WatchRequest(create_request=create).SerializeToString())
        endpoint.watching.add(stream)
        try:
            while True:
                for reply in map(rpc.WatchResponse.FromString, await stream.read()):
                    if reply.compact_revision:
                        raise errors.TooOld(after, reply.compact_revision)
                    if reply.canceled:
                        raise Ended("it ended the watch")
                    self.raft_terms.observe(reply.header.raft_term)
                    # On etcd 3.4 the header's revision can run ahead of the events, so it is never used.
                    if events := [event for event in reply.events if event.kv.mod_revision > after]:
                        records = [
                            self._record(event.kv, None if event.type == rpc.Event.DELETE else event.kv.value)
                            for event in events
                            if event.kv.key.startswith(self._prefix_bytes)
                        ]
                        yield Batch(records, events[-1].kv.mod_revision)
        except Ended as ended:
            why = str(ended)
        finally:
            endpoint.watching.remove(stream)
            stream.close()
        self._pass_over(endpoint)
        raise errors.Unavailable(f"etcd at {endpoint.address}: {why}")

    async def _range(self, request: Any) -> Any:
        try:
            reply = await self._call(
                "range",
                lambda endpoint: endpoint.kv.Range(request, timeout=_READ_SECONDS, metadata=_NEEDS_LEADER),
            )
        except _FutureRevision:
            raise errors.TooNew(request.revision, await self.revision()) from None
        self.raft_terms.observe(reply.header.raft_term)
        return reply

    async def _call(
        self, operation: str, send: Callable[[_Endpoint], Awaitable[T]], *, repeatable: bool = True
    ) -> T:
        began, failed = time.monotonic(), False
        try:
            return await self._attempts(send, repeatable)
        except (errors.Unavailable, errors.OutOfSpace):
            failed = True
            raise
        finally:
            self.on_request(operation, time.monotonic() - began, failed)

    async def _attempts(self, send: Callable[[_Endpoint], Awaitable[T]], repeatable: bool) -> T:
        """Try each endpoint, and the first once more. A write is repeated only if it was surely not sent."""
        for attempt in range(len(self._endpoints) + 1):
            if attempt:
                await asyncio.sleep(_RETRY_PAUSE_SECONDS)
            endpoint = self._endpoints[0]
            try:
                return await send(endpoint)
            except grpc.RpcError as error:
                why = _details(error)
                _raise_if_refused(why)
                self._pass_over(endpoint)
                if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
                    self._replace_silent(endpoint)
            except errors.Unavailable as error:
                why = str(error)
                self._pass_over(endpoint)
            if not repeatable and not any(sign in why for sign in _NOT_SENT):
                break
        raise errors.Unavailable(f"etcd at {endpoint.address}: {why}")

    def _pass_over(self, failed: _Endpoint) -> None:
        if self._endpoints[0] is failed and len(self._endpoints) > 1:
            self._endpoints.rotate(-1)
            failed.end_watches()

    def _key(self, key: str) -> bytes:
        return self._prefix_bytes + key.encode()

    def _record(self, kv: Any, value: bytes | None) -> Record:
        key = kv.key[len(self._prefix_bytes) :].decode(errors="replace")
        return Record(key, value, kv.mod_revision, kv.create_revision, kv.lease)

    def _compare(self, guard: Guard) -> Any:
        compare, key = rpc.Compare, self._key(guard.key)
        if isinstance(guard, Gone):
            return compare(
                key=key,
                target=compare.CREATE,
                result=compare.NOT_EQUAL,
                create_revision=guard.create_revision,
            )
        return compare(key=key, target=compare.MOD, result=compare.EQUAL, mod_revision=guard.revision)


def _connect(addresses: Sequence[str], options: EtcdOptions) -> deque[_Endpoint]:
    pem = Pem(options.ca, options.certificate, options.key)
    return deque(_Endpoint(address, pem) for address in addresses)


class _FutureRevision(Exception):
    pass


def _details(error: Any) -> str:
    return str(error.details() or error.code().name)


def _raise_if_refused(why: str) -> None:
    """Raise for an answer that any other endpoint would give too."""
    if "database space exceeded" in why:
        raise errors.OutOfSpace
    if "required revision has been compacted" in why:
        raise errors.TooOld(0)
    if "required revision is a future revision" in why:
        raise _FutureRevision
    if "requested lease not found" in why:
        raise errors.LeaseExpired
    if "request is too large" in why or "larger than max" in why:
        raise errors.ValueTooLarge
