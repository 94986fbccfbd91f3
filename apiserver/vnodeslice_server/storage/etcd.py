"""The etcd client. Every request has a timeout, and fails over to the next endpoint.

It uses only aetcd's message types, because `aetcd.Client` has no TLS, failover or ranges at a revision.
"""

import asyncio
import logging
import ssl
import time
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import aclosing
from typing import Any, NamedTuple, TypeVar

from aetcd import rpc

from vnodeslice_server.storage import errors
from vnodeslice_server.storage.grpc_connection import GrpcConnection, RpcFailed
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
_REQUIRE_LEADER = {"hasleader": "true"}
"""Without this metadata, an etcd member that has lost its quorum leaves requests and watches hanging."""


class WatchBatch(NamedTuple):
    """The changes to the server's keys in etcd's revisions up to `revision`."""

    records: list[Record]
    revision: int


class _RenewalStream:
    """One keep-alive stream that all lease renewals share. etcd answers them in the order of the requests."""

    def __init__(self, connection: GrpcConnection, not_before: float) -> None:
        self.opens_at = max(not_before, time.monotonic())
        self._requests: asyncio.Queue[Any] = asyncio.Queue()
        self._unanswered: deque[tuple[int, asyncio.Future[int]]] = deque()
        self._task: asyncio.Task[None] | None = asyncio.create_task(self._run(connection))

    @property
    def closed(self) -> bool:
        return self._task is None

    async def renew(self, lease: int) -> int:
        result: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        self._unanswered.append((lease, result))
        self._requests.put_nowait(rpc.LeaseKeepAliveRequest(ID=lease))
        try:
            async with asyncio.timeout(_RENEW_SECONDS):
                return await result
        except TimeoutError:
            self.close()  # This also bounds the number of unanswered renewals.
            raise RpcFailed("a lease renewal timed out", sent=True) from None

    def close(self, why: str = "the stream of lease renewals was closed") -> None:
        task, self._task = self._task, None
        if task:
            task.cancel()
        while self._unanswered:
            if not (result := self._unanswered.popleft()[1]).done():
                result.set_exception(RpcFailed(why, sent=True))

    async def _run(self, connection: GrpcConnection) -> None:
        why = "etcd answered the lease renewals out of order"
        types = rpc.LeaseKeepAliveRequest, rpc.LeaseKeepAliveResponse
        stream = connection.stream(
            "/etcdserverpb.Lease/LeaseKeepAlive", self._requests, types, _REQUIRE_LEADER
        )
        try:
            await asyncio.sleep(self.opens_at - time.monotonic())
            async with aclosing(stream):
                async for response in stream:
                    if not self._unanswered or self._unanswered[0][0] != response.ID:
                        return
                    if not (result := self._unanswered.popleft()[1]).done():
                        result.set_result(max(response.TTL, 0))
        except RpcFailed as error:
            why = str(error)
        finally:
            self.close(why)


class _Endpoint:
    """The connections to one etcd member. Each stream has its own, so that a large list cannot delay it."""

    def __init__(self, address: str, tls: ssl.SSLContext) -> None:
        self.address, self.tls = address, tls
        self.watches: set[GrpcConnection] = set()
        self._unary = GrpcConnection(address, tls)
        self._renewals: _RenewalStream | None = None

    async def call(self, method: str, request: Any, seconds: float, *, require_leader: bool = True) -> Any:
        response_type = getattr(rpc, type(request).__name__.replace("Request", "Response"))
        metadata = _REQUIRE_LEADER if require_leader else {}
        return await self._unary.call(f"/etcdserverpb.{method}", request, response_type, seconds, metadata)

    async def renew(self, lease: int) -> int:
        if self._renewals is None or self._renewals.closed:
            # Pause between streams: each costs a TLS handshake, and an etcd without a leader ends it at once.
            not_before = self._renewals.opens_at + _RETRY_PAUSE_SECONDS if self._renewals else 0
            self._renewals = _RenewalStream(GrpcConnection(self.address, self.tls), not_before)
        return await self._renewals.renew(lease)

    def end_watches(self) -> None:
        """A watch cannot tell a frozen member from an idle one, so it fails over when other requests do."""
        for connection in self.watches:
            connection.close("other requests have moved to another connection")

    def close(self) -> None:
        self.end_watches()
        if self._renewals is not None:
            self._renewals.close()
        self._unary.close()


class Etcd:
    def __init__(self, options: EtcdOptions) -> None:
        self.options = options
        self.on_request: Callable[[str, float, bool], None] = lambda operation, seconds, failed: None
        self.raft_terms = RaftTermTracker()
        self._endpoints = _endpoints(options.endpoints, options)
        """Requests go to the first endpoint. A failure rotates it to the end."""
        self._retiring: set[_Endpoint] = set()
        self._prefix = options.prefix.rstrip("/") + "/"
        self._prefix_bytes = self._prefix.encode()

    async def close(self) -> None:
        for endpoint in (*self._endpoints, *self._retiring):
            endpoint.close()

    def reconnect(self, options: EtcdOptions) -> None:
        """Use new credentials for all later requests."""
        old, self._endpoints = (
            self._endpoints,
            _endpoints([each.address for each in self._endpoints], options),
        )
        self.options = options
        for endpoint in old:
            self._retire(endpoint)

    async def status(self, address: str) -> EtcdStatus:
        reply = await self._call_member(address, "Maintenance/Status", rpc.StatusRequest())
        sizes = reply.dbSize, reply.dbSizeInUse
        return EtcdStatus(reply.header.member_id, reply.raftTerm, reply.version, *sizes, list(reply.errors))

    async def member_ids(self, address: str) -> list[int]:
        reply = await self._call_member(address, "Cluster/MemberList", rpc.MemberListRequest())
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

    async def commit(self, write: Write) -> int | None:
        key, value = self._key(write.key), write.encoded()
        if value is None:
            operation = rpc.RequestOp(request_delete_range=rpc.DeleteRangeRequest(key=key))
        else:
            # A put without ignore_lease would detach the key from its lease permanently.
            put = rpc.PutRequest(key=key, value=value, lease=write.lease, ignore_lease=write.replaces != 0)
            operation = rpc.RequestOp(request_put=put)
        request = rpc.TxnRequest(compare=map(self._compare, write.conditions), success=[operation])
        reply = await self._request(
            "txn", lambda endpoint: endpoint.call("KV/Txn", request, _WRITE_SECONDS), idempotent=False
        )
        return int(reply.header.revision) if reply.succeeded else None

    async def grant(self, seconds: int) -> EtcdLease:
        request = rpc.LeaseGrantRequest(TTL=seconds)
        reply = await self._request(
            "grant", lambda endpoint: endpoint.call("Lease/LeaseGrant", request, _WRITE_SECONDS)
        )
        return EtcdLease(reply.ID, reply.TTL)

    async def renew(self, lease: int) -> int:
        return await self._request("renew", lambda endpoint: endpoint.renew(lease))

    async def revoke(self, lease: int) -> None:
        try:
            await self._endpoints[0].call(
                "Lease/LeaseRevoke", rpc.LeaseRevokeRequest(ID=lease), _RENEW_SECONDS
            )
        except RpcFailed as error:
            log.debug("could not revoke lease %x: %s", lease, error)

    async def watch(self, after: int) -> AsyncGenerator[WatchBatch]:
        """Yield every revision after `after`, in order. Iterate in a task that ends with the watch.

        The watch covers all of etcd and not only the server's prefix, so that no revision is missing.
        """
        # A watch that starts at the compaction revision misses a delete there (etcd#18089). So start one
        # revision earlier, which etcd then refuses as compacted, and skip the repeated event.
        create = rpc.WatchCreateRequest(key=b"\0", range_end=b"\0", start_revision=after)
        requests: asyncio.Queue[Any] = asyncio.Queue()
        requests.put_nowait(rpc.WatchRequest(create_request=create))
        endpoint, types = self._endpoints[0], (rpc.WatchRequest, rpc.WatchResponse)
        endpoint.watches.add(connection := GrpcConnection(endpoint.address, endpoint.tls))
        stream = connection.stream("/etcdserverpb.Watch/Watch", requests, types, _REQUIRE_LEADER)
        try:
            async for reply in stream:
                if reply.compact_revision:
                    raise errors.TooOld(after, reply.compact_revision)
                if reply.canceled:
                    raise RpcFailed("the watch was cancelled", sent=True)
                self.raft_terms.observe(reply.header.raft_term)
                # On etcd 3.4 the header's revision can be ahead of the events, so it is never used.
                if events := [event for event in reply.events if event.kv.mod_revision > after]:
                    records = [
                        self._record(event.kv, None if event.type == rpc.Event.DELETE else event.kv.value)
                        for event in events
                        if event.kv.key.startswith(self._prefix_bytes)
                    ]
                    yield WatchBatch(records, events[-1].kv.mod_revision)
        except RpcFailed as error:
            self._fail_over(endpoint)
            raise errors.Unavailable(f"etcd at {endpoint.address}: {error}") from None
        finally:
            endpoint.watches.remove(connection)
            await stream.aclose()

    async def _range(self, request: Any) -> Any:
        try:
            reply = await self._request(
                "range", lambda endpoint: endpoint.call("KV/Range", request, _READ_SECONDS)
            )
        except _FutureRevision:
            raise errors.TooNew(request.revision, await self.revision()) from None
        self.raft_terms.observe(reply.header.raft_term)
        return reply

    async def _call_member(self, address: str, method: str, request: Any) -> Any:
        """Send a request to one member, without failing over."""
        endpoint = next(endpoint for endpoint in self._endpoints if endpoint.address == address)
        try:
            return await endpoint.call(method, request, _READ_SECONDS, require_leader=False)
        except RpcFailed as error:
            self._replace_if_unusable(endpoint, error)
            raise errors.Unavailable(f"etcd at {address}: {error}") from None

    async def _request(
        self, operation: str, send: Callable[[_Endpoint], Awaitable[T]], *, idempotent: bool = True
    ) -> T:
        began, failed = time.monotonic(), False
        try:
            return await self._try_endpoints(send, idempotent)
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
            endpoint = self._endpoints[0]
            try:
                return await send(endpoint)
            except RpcFailed as error:
                why = str(error)
                _raise_if_refused(why)
                self._fail_over(endpoint)
                self._replace_if_unusable(endpoint, error)
                # A member without a leader refuses a request before it proposes it.
                if not idempotent and error.sent and "etcdserver: no leader" not in why:
                    break
        raise errors.Unavailable(f"etcd at {endpoint.address}: {why}")

    def _fail_over(self, failed: _Endpoint) -> None:
        if self._endpoints[0] is failed and len(self._endpoints) > 1:
            self._endpoints.rotate(-1)
            failed.end_watches()

    def _replace_if_unusable(self, endpoint: _Endpoint, error: RpcFailed) -> None:
        """A connection whose packets are dropped stays open for as long as TCP keeps retransmitting."""
        if error.unusable and endpoint in self._endpoints:
            self._endpoints[self._endpoints.index(endpoint)] = _Endpoint(endpoint.address, endpoint.tls)
            self._retire(endpoint)
            endpoint.end_watches()

    def _retire(self, endpoint: _Endpoint) -> None:
        """Close an endpoint's connections once the requests in flight on them have finished."""

        def close() -> None:
            self._retiring.remove(endpoint)
            endpoint.close()

        self._retiring.add(endpoint)
        asyncio.get_running_loop().call_later(_WRITE_SECONDS + 1, close)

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


def _endpoints(addresses: Sequence[str], options: EtcdOptions) -> deque[_Endpoint]:
    tls = options.tls_context()
    tls.set_alpn_protocols(["h2"])
    return deque(_Endpoint(address, tls) for address in addresses)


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
