"""The etcd client. Every request has a timeout, and fails over to the next endpoint.

It uses only aetcd's generated code, because `aetcd.Client` has no TLS, failover or ranges at a revision.
Unary calls run on grpc.aio, where they cost half the CPU that they do on grpclib. Streams run on grpclib.
"""

import asyncio
import logging
import math
import time
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import grpc
from aetcd import rpc

from vnodeslice_server.storage import errors
from vnodeslice_server.storage.grpc_stream import GrpcStream, StreamEnded
from vnodeslice_server.storage.options import EtcdOptions
from vnodeslice_server.storage.raft_terms import RaftTermTracker
from vnodeslice_server.storage.records import (
    Deleted,
    EtcdLease,
    EtcdStatus,
    Guard,
    GuardedWrite,
    NoneCreated,
    RangeResult,
    Record,
    prefix_end,
)
from vnodeslice_server.storage.renewals import Renewals

log = logging.getLogger(__name__)
T = TypeVar("T")

_READ_SECONDS = 3.0
_WRITE_SECONDS = 5.0
_REVOKE_SECONDS = 1.5
_RETRY_PAUSE_SECONDS = 0.1
_REQUIRE_LEADER = (("hasleader", "true"),)
"""Without this metadata, an etcd member that has lost its quorum leaves requests and watches hanging."""
_CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", -1),  # A page of large objects can have any size.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.min_reconnect_backoff_ms", 5_000),  # Despite its name, this is the timeout of a handshake.
    # An etcd pod comes back with a new address, and by default gRPC looks a name up only every 30 s.
    ("grpc.dns_min_time_between_resolutions_ms", 500),
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),
)
_UNRESOLVED = ("DNS resolution failed", "errors resolving")
_NOT_APPLIED = ("failed to connect to all addresses", *_UNRESOLVED, "etcdserver: no leader")
"""These errors prove that etcd did not apply the request. After any other, a write's outcome is unknown."""
_KEEP_ALIVE = "/etcdserverpb.Lease/LeaseKeepAlive", rpc.LeaseKeepAliveRequest, rpc.LeaseKeepAliveResponse
_WATCH = "/etcdserverpb.Watch/Watch", rpc.WatchRequest, rpc.WatchResponse


class WatchBatch(NamedTuple):
    """The changes to the server's keys in etcd's revisions up to `revision`."""

    records: list[Record]
    revision: int


class _Endpoint:
    """The connections to one etcd member: a channel for unary calls, and a connection for each watch."""

    def __init__(self, address: str, options: EtcdOptions) -> None:
        self.address = address
        credentials = grpc.ssl_channel_credentials(options.ca, options.key, options.certificate)
        self.channel = grpc.aio.secure_channel(address, credentials, options=_CHANNEL_OPTIONS)
        self.kv = rpc.KVStub(self.channel)
        self.leases = rpc.LeaseStub(self.channel)
        self.tls = options.tls_context()
        self.tls.set_alpn_protocols(["h2"])
        self.watches: set[GrpcStream] = set()
        self.promoted_at = -math.inf

    def end_watches(self) -> None:
        """A watch cannot tell a frozen member from an idle one, so it fails over when other requests do."""
        for stream in self.watches:
            stream.close("other requests have moved to another connection")

    async def close(self) -> None:
        self.end_watches()
        await self.channel.close()


class Etcd:
    def __init__(self, options: EtcdOptions) -> None:
        self.options = options
        self.on_request: Callable[[str, float, bool], None] = lambda operation, seconds, failed: None
        self.raft_terms = RaftTermTracker()
        self._endpoints = deque(_Endpoint(address, options) for address in options.endpoints)
        """Requests go to the first endpoint. A failure rotates it to the end."""
        self._retiring: set[asyncio.Task[None]] = set()
        self._prefix = options.prefix.rstrip("/") + "/"
        self._prefix_bytes = self._prefix.encode()
        self._renewals = Renewals(
            lambda: [endpoint.address for endpoint in self._endpoints],
            lambda address: GrpcStream(address, self._endpoint(address).tls, *_KEEP_ALIVE),
            lambda lease: rpc.LeaseKeepAliveRequest(ID=lease),
            _REQUIRE_LEADER,
            self._promote,
        )

    async def close(self) -> None:
        self._renewals.close()
        for task in self._retiring:
            task.cancel()
        await asyncio.gather(*self._retiring, return_exceptions=True)
        for endpoint in self._endpoints:
            await endpoint.close()

    def reconnect(self, options: EtcdOptions) -> None:
        """Use new credentials for all later requests."""
        endpoints = deque(_Endpoint(each.address, options) for each in self._endpoints)
        self._retire(self._endpoints)
        self._endpoints, self.options = endpoints, options
        self._renewals.reconnect()

    async def status(self, address: str) -> EtcdStatus:
        reply = await self._call_member(address, rpc.MaintenanceStub, "Status", rpc.StatusRequest())
        sizes = reply.dbSize, reply.dbSizeInUse
        return EtcdStatus(reply.header.member_id, reply.raftTerm, reply.version, *sizes, list(reply.errors))

    async def member_ids(self, address: str) -> list[int]:
        reply = await self._call_member(address, rpc.ClusterStub, "MemberList", rpc.MemberListRequest())
        return [member.ID for member in reply.members]

    async def revision(self) -> int:
        """Return a revision at least as new as every write that was acknowledged before this call."""
        reply = await self._range(rpc.RangeRequest(key=self._prefix_bytes, count_only=True))
        return int(reply.header.revision)

    async def range(self, start: str, end: str | None, *, revision: int = 0, limit: int = 0) -> RangeResult:
        """Read the keys in [start, end), now or at `revision`. With no `end`, read all later keys."""
        range_end = prefix_end(self._prefix).encode() if end is None else self._key(end)
        request = rpc.RangeRequest(key=self._key(start), range_end=range_end, revision=revision, limit=limit)
        reply = await self._range(request)
        records = [self._record(kv, kv.value) for kv in reply.kvs]
        return RangeResult(records, revision or reply.header.revision, reply.count - len(records))

    async def commit(self, write: GuardedWrite) -> int | None:
        key, value = self._key(write.key), write.encoded()
        if value is None:
            operation = rpc.RequestOp(request_delete_range=rpc.DeleteRangeRequest(key=key))
        else:
            # A put without ignore_lease would detach the key from its lease permanently.
            put = rpc.PutRequest(key=key, value=value, lease=write.lease, ignore_lease=write.replaces != 0)
            operation = rpc.RequestOp(request_put=put)
        request = rpc.TxnRequest(compare=map(self._compare, write.conditions), success=[operation])
        reply = await self._request(
            "txn", lambda endpoint: _call(endpoint.kv.Txn, request, _WRITE_SECONDS), idempotent=False
        )
        return int(reply.header.revision) if reply.succeeded else None

    async def grant(self, seconds: int) -> EtcdLease:
        request = rpc.LeaseGrantRequest(TTL=seconds)
        reply = await self._request(
            "grant", lambda endpoint: _call(endpoint.leases.LeaseGrant, request, _WRITE_SECONDS)
        )
        return EtcdLease(reply.ID, reply.TTL)

    async def renew(self, lease: int) -> int:
        return await self._measured("renew", self._renewals.renew(lease))

    async def revoke(self, lease: int) -> None:
        try:
            await _call(
                self._endpoints[0].leases.LeaseRevoke, rpc.LeaseRevokeRequest(ID=lease), _REVOKE_SECONDS
            )
        except grpc.RpcError as error:
            log.debug("could not revoke lease %x: %s", lease, _details(error))

    async def watch(self, after: int) -> AsyncGenerator[WatchBatch]:
        """Yield every revision after `after`, in order. Iterate in a task that ends with the watch.

        The watch covers all of etcd and not only the server's prefix, so that no revision is missing.
        """
        # A watch that starts at the compaction revision misses a delete there (etcd#18089). So start one
        # revision earlier, which etcd then refuses as compacted, and skip the repeated event.
        create = rpc.WatchCreateRequest(key=b"\0", range_end=b"\0", start_revision=after)
        endpoint = self._endpoints[0]
        stream = GrpcStream(endpoint.address, endpoint.tls, *_WATCH)
        stream.send(rpc.WatchRequest(create_request=create))
        endpoint.watches.add(stream)
        replies = stream.responses(_REQUIRE_LEADER)
        try:
            async for reply in replies:
                if reply.compact_revision:
                    raise errors.TooOld(after, reply.compact_revision)
                if reply.canceled:
                    raise StreamEnded(_why_cancelled(reply.cancel_reason))
                self.raft_terms.observe(reply.header.raft_term)
                # On etcd 3.4 the header's revision can be ahead of the events, so it is never used.
                if events := [event for event in reply.events if event.kv.mod_revision > after]:
                    records = [
                        self._record(event.kv, None if event.type == rpc.Event.DELETE else event.kv.value)
                        for event in events
                        if event.kv.key.startswith(self._prefix_bytes)
                    ]
                    yield WatchBatch(records, events[-1].kv.mod_revision)
        except StreamEnded as error:
            self._fail_over(endpoint)
            raise errors.Unavailable(f"etcd at {endpoint.address}: {error}") from None
        finally:
            endpoint.watches.remove(stream)
            await replies.aclose()

    async def _range(self, request: Any) -> Any:
        try:
            reply = await self._request(
                "range", lambda endpoint: _call(endpoint.kv.Range, request, _READ_SECONDS)
            )
        except _FutureRevision:
            raise errors.TooNew(request.revision, await self.revision()) from None
        self.raft_terms.observe(reply.header.raft_term)
        return reply

    async def _call_member(self, address: str, stub: Any, method: str, request: Any) -> Any:
        """Send a request to one member, without failing over. The member need not have a leader."""
        endpoint = self._endpoint(address)
        try:
            return await getattr(stub(endpoint.channel), method)(request, timeout=_READ_SECONDS)
        except grpc.RpcError as error:
            self._replace_if_silent(endpoint, error)
            # A pod's name is missing from DNS while the pod has no address. gRPC's pause between failed
            # lookups grows to two minutes and has no option, but a new channel looks the name up at once.
            if _is_unresolved(_details(error)):
                self._replace(endpoint)
            raise errors.Unavailable(f"etcd at {address}: {_details(error)}") from None

    async def _request(
        self, operation: str, send: Callable[[_Endpoint], Awaitable[T]], *, idempotent: bool = True
    ) -> T:
        return await self._measured(operation, self._try_endpoints(send, idempotent))

    async def _measured(self, operation: str, request: Awaitable[T]) -> T:
        began, failed = time.monotonic(), False
        try:
            return await request
        except (errors.Unavailable, errors.OutOfSpace):
            failed = True
            raise
        finally:
            self.on_request(operation, time.monotonic() - began, failed)

    async def _try_endpoints(self, send: Callable[[_Endpoint], Awaitable[T]], idempotent: bool) -> T:
        """Try each endpoint, then the first again. Retry a write only if it was certainly not applied."""
        for attempt in range(len(self._endpoints) + 1):
            if attempt:
                await asyncio.sleep(_RETRY_PAUSE_SECONDS)
            endpoint, began = self._endpoints[0], time.monotonic()
            try:
                return await send(endpoint)
            except grpc.RpcError as error:
                why = _details(error)
                _raise_if_refused(why)
                if endpoint.promoted_at < began:  # Otherwise the next endpoint may be the one that is lost.
                    self._fail_over(endpoint)
                self._replace_if_silent(endpoint, error)
            if not idempotent and not any(text in why for text in _NOT_APPLIED):
                break
        raise errors.Unavailable(f"etcd at {endpoint.address}: {why}")

    def _endpoint(self, address: str) -> _Endpoint:
        return next(endpoint for endpoint in self._endpoints if endpoint.address == address)

    def _promote(self, address: str) -> None:
        """Renewals are the first to find a member that answers, so the other requests follow them."""
        endpoint = self._endpoint(address)
        endpoint.promoted_at = time.monotonic()
        while self._endpoints[0] is not endpoint:
            self._fail_over(self._endpoints[0])

    def _fail_over(self, failed: _Endpoint) -> None:
        if self._endpoints[0] is failed and len(self._endpoints) > 1:
            self._endpoints.rotate(-1)
            failed.end_watches()

    def _replace_if_silent(self, endpoint: _Endpoint, error: Any) -> None:
        """To gRPC, a connection whose packets are dropped looks ready for as long as TCP keeps retrying."""
        if (
            error.code() == grpc.StatusCode.DEADLINE_EXCEEDED
            and endpoint in self._endpoints
            and endpoint.channel.get_state() == grpc.ChannelConnectivity.READY
        ):
            self._replace(endpoint)

    def _replace(self, endpoint: _Endpoint) -> None:
        if endpoint in self._endpoints:
            self._endpoints[self._endpoints.index(endpoint)] = _Endpoint(endpoint.address, self.options)
            self._retire([endpoint])
            endpoint.end_watches()

    def _retire(self, endpoints: Sequence[_Endpoint]) -> None:
        """Close the endpoints' connections once the requests in flight on them have finished."""

        async def retire() -> None:
            try:
                await asyncio.sleep(_WRITE_SECONDS + 1)
            finally:
                for endpoint in endpoints:
                    await endpoint.close()

        task = asyncio.create_task(retire())
        self._retiring.add(task)
        task.add_done_callback(self._retiring.discard)

    def _key(self, key: str) -> bytes:
        return self._prefix_bytes + key.encode()

    def _record(self, kv: Any, value: bytes | None) -> Record:
        key = kv.key[len(self._prefix_bytes) :].decode(errors="replace")
        return Record(key, value, kv.mod_revision, kv.create_revision, kv.lease)

    def _compare(self, guard: Guard) -> Any:
        compare, key = rpc.Compare, self._key(guard.key)
        if isinstance(guard, NoneCreated):
            return compare(
                key=key,
                range_end=self._key(prefix_end(guard.key)),
                target=compare.CREATE,
                result=compare.LESS,
                create_revision=guard.after + 1,
            )
        if isinstance(guard, Deleted):
            return compare(
                key=key,
                target=compare.CREATE,
                result=compare.NOT_EQUAL,
                create_revision=guard.create_revision,
            )
        return compare(key=key, target=compare.MOD, result=compare.EQUAL, mod_revision=guard.revision)


def _call(method: Any, request: Any, seconds: float) -> Any:
    return method(request, timeout=seconds, metadata=_REQUIRE_LEADER)


def _details(error: Any) -> str:
    return str(error.details() or error.code().name)


def _is_unresolved(why: str) -> bool:
    return any(text in why for text in _UNRESOLVED)


def _why_cancelled(reason: str) -> str:
    why = f"the watch was cancelled: {reason or 'etcd gave no reason'}"
    if "permission denied" in reason:
        why += ". The server watches every key, so its etcd role must also read those outside its prefix"
    return why


class _FutureRevision(Exception):
    pass


def _raise_if_refused(why: str) -> None:
    """Raise the storage error for a refusal that every other etcd member would repeat."""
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
