"""The real listener and Hypercorn on uvloop, with a small app: limits, slow clients and shutdown."""

import asyncio
import contextlib
import http.client
import random
import socket
import ssl
import struct
import threading

import pytest
import uvloop
from prometheus_client import CollectorRegistry
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from tests.support import wait_for
from vnodeslice_certs import PairFiles, issue, new_authority
from vnodeslice_server.endpoints.request_context import Call, User
from vnodeslice_server.filters.instrumentation import Instrumentation
from vnodeslice_server.filters.recovery import Recovery
from vnodeslice_server.filters.shutdown import ShutdownGate
from vnodeslice_server.transport import listener
from vnodeslice_server.transport.connection_limits import TIMEOUT_TICKS
from vnodeslice_server.transport.http import IDLE_SECONDS
from vnodeslice_server.transport.loop_rate_limiter import LoopRateLimiter
from vnodeslice_server.transport.tls import ServingTls

LIMIT = 4
CHUNK = b"x" * 65_536


class ListenerUnderTest:
    """A listener on its own thread. Its timeouts advance only when a test calls `tick`."""

    def __init__(self, directory):
        self.ca, files = new_authority("test"), PairFiles.named(directory, "serving")
        files.write(issue(self.ca, "test", hosts=["127.0.0.1"]))
        self.tls = ssl.create_default_context(cadata=self.ca.certificate_pem.decode())
        self.tls.set_alpn_protocols(["h2", "http/1.1"])
        self.loop, self.registry = uvloop.new_event_loop(), CollectorRegistry()
        self.sent_bytes, self.entered, self.may_finish = 0, threading.Event(), asyncio.Event()
        self.thread = threading.Thread(target=self.loop.run_forever)
        self.thread.start()
        self.run(self._open(files))

    async def _open(self, files):
        app = Instrumentation(
            Recovery(ShutdownGate(self._app, lambda: self.listener.stopped)), [], self.registry
        )
        self.listener = listener.Listener(app, lambda: not self.listener.stopped, LIMIT, self.registry)
        self.listener.open("127.0.0.1", 0, ServingTls(files).context)
        self.address = self.listener._socket.getsockname()

    async def _app(self, scope, receive, send):
        self.entered.set()
        if scope["path"] == "/authenticated":
            Call.of(scope).user = User("ann")
        elif scope["path"] == "/read":
            with contextlib.suppress(Exception):
                await Request(scope, receive).body()
        elif scope["path"] == "/slow":
            await self.may_finish.wait()
        elif scope["path"] == "/echo":
            await Response(await Request(scope, receive).body())(scope, receive, send)
            return
        elif scope["path"] == "/quiet":
            await send({"type": "http.response.start", "status": 200, "headers": []})
            await self.may_finish.wait()
            await send({"type": "http.response.body"})
            return
        elif scope["path"] == "/stream":
            await send({"type": "http.response.start", "status": 200, "headers": []})
            for _ in range(2_000):
                await send({"type": "http.response.body", "body": CHUNK, "more_body": True})
                self.sent_bytes += len(CHUNK)
            return
        await PlainTextResponse("ok")(scope, receive, send)

    def run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop).result(30)

    def tick(self, times=1):
        async def tick():
            for _ in range(times):
                self.listener._limits.tick()

        self.run(tick())

    def dropped(self, reason):
        return self.registry.get_sample_value("vnodeslice_connections_dropped_total", {"reason": reason})

    def wait_until_open(self, count):
        wait_for(
            lambda: self.registry.get_sample_value("vnodeslice_connections") == count,
            f"{count} connections to be open",
        )

    def connect(self):
        connection = http.client.HTTPSConnection(*self.address, context=self.tls, timeout=30)
        connection.connect()
        return connection


@pytest.fixture
def server(tmp_path):
    server = ListenerUnderTest(tmp_path)
    yield server
    server.run(server.listener.stop())
    server.run(server.listener.drain(5))
    server.loop.call_soon_threadsafe(server.loop.stop)
    server.thread.join()
    server.loop.close()


def get(connection, path="/", **options):
    connection.request(options.pop("method", "GET"), path, **options)
    reply = connection.getresponse()
    reply.text = reply.read().decode()
    return reply


def is_closed(sock):
    with contextlib.suppress(ConnectionError, ssl.SSLError):
        while sock.recv(1 << 20):
            pass
    return True  # If the socket stays open, recv raises a timeout.


@pytest.mark.parametrize(
    ("reason", "sent"),
    [
        ("slow-handshake", None),
        ("slow-headers", b""),
        ("slow-body", b"POST /read HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\n{"),
        ("slow-reader", b"GET /stream HTTP/1.1\r\nHost: a\r\n\r\n"),
    ],
)
def test_a_slow_connection_is_dropped(server, reason, sent):
    with socket.create_connection(server.address, 30) if sent is None else server.connect().sock as sock:
        if sent:
            sock.sendall(sent)
            assert server.entered.wait(30)
        wait_for(lambda: server.listener._limits._deadlines[reason], "the server to wait for the client")
        server.tick(TIMEOUT_TICKS[reason] - 1)
        assert server.dropped(reason) == 0
        wait_for(lambda: server.tick() or server.dropped(reason), "the drop")
        assert is_closed(sock)
    wait_for(lambda: not server.listener._tasks, "the connection's task to end")


def test_a_client_that_waits_too_long_for_its_handshake_is_dropped_and_leaves_the_queue(server):
    limiter = server.listener._new_handshakes = LoopRateLimiter(1)
    limiter._admitted = 1  # The limiter stays full, as if this iteration of the loop never ended.
    with socket.create_connection(server.address, 30) as sock:
        sock.sendall(b"\x16\x03\x01")
        wait_for(lambda: server.listener._limits._deadlines["busy"], "the client to queue")
        server.tick(TIMEOUT_TICKS["busy"] + 1)
        assert is_closed(sock) and server.dropped("busy") == 1
    wait_for(lambda: not server.listener._tasks, "the connection's task to end")
    assert [waiter.cancelled() for waiter in limiter._waiting] == [True]


def test_heartbeats_and_probes_do_not_queue_behind_other_requests(server, monkeypatch):
    monkeypatch.setattr("vnodeslice_server.transport.request_admission._BATCH_FROM_CONNECTIONS", 2)
    server.listener._http.admission._others._admitted = 1_000
    with contextlib.closing(server.connect()) as other, contextlib.closing(server.connect()) as member:
        other.request("GET", "/apis/any/heartbeats")
        wait_for(lambda: server.listener._http.admission._others._waiting, "the request to queue")
        assert get(member, "/apis/any/heartbeats?timeout=3s", method="POST").status == 200
        for path in ("/livez", "/readyz?verbose", "/apis/loadbalance.k8s.io/v1"):
            assert get(member, path).status == 200
        server.loop.call_soon_threadsafe(server.listener._http.admission._others._next_iteration)
        assert other.getresponse().status == 200


def test_headers_that_trickle_get_no_more_time_and_an_idle_connection_stays(server):
    with contextlib.closing(server.connect()) as connection:
        get(connection)
        wait_for(lambda: not any(server.listener._limits._deadlines.values()), "the connection to be idle")
        server.tick(100)
        assert get(connection).status == 200
        connection.sock.sendall(b"GET / HTTP/1.1\r\n")

        def trickle():
            with contextlib.suppress(OSError):
                connection.sock.sendall(b"X: y\r\n")
            server.tick()
            return server.dropped("slow-headers")

        wait_for(trickle, "the drop")


def test_an_idle_connection_is_closed_but_later_than_kube_apiserver_would(server, monkeypatch):
    assert IDLE_SECONDS > 90
    monkeypatch.setattr("vnodeslice_server.transport.http.IDLE_SECONDS", 0.2)
    with contextlib.closing(server.connect()) as unused:
        assert is_closed(unused.sock)

    def closed_after_a_response():
        # On a busy machine the connection can time out before its request is sent, so that case is retried.
        with contextlib.closing(server.connect()) as used, contextlib.suppress(ConnectionError, ssl.SSLError):
            return get(used).status == 200 and is_closed(used.sock)

    wait_for(closed_after_a_response, "a connection that is used and then closed")
    server.wait_until_open(0)


def test_at_the_limit_unauthenticated_connections_are_dropped_and_authenticated_ones_stay(server):
    with contextlib.ExitStack() as stack:

        def authenticated():
            connection = stack.enter_context(contextlib.closing(server.connect()))
            assert get(connection, "/authenticated").status == 200
            return connection

        connections = [authenticated()]
        unauthenticated = [
            stack.enter_context(socket.create_connection(server.address, 30)) for _ in range(10)
        ]
        connections += [authenticated() for _ in range(LIMIT - 1)]
        assert all(map(is_closed, unauthenticated))
        with pytest.raises(OSError):
            server.connect()
        assert server.dropped("too-many") == 11
        assert [get(connection).status for connection in connections] == [200] * LIMIT
    server.wait_until_open(0)


def test_a_connection_reset_is_noticed_despite_unread_data(server):
    sock, held = server.connect().sock, threading.Event()
    wait_for(lambda: server.listener._limits._deadlines["slow-headers"], "the handshake to end")
    server.loop.call_soon_threadsafe(lambda: held.set() or server.entered.wait(30))
    assert held.wait(30)
    sock.sendall(b"GET / HTTP/1.1\r\n")
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    sock.close()
    server.entered.set()
    server.wait_until_open(0)


def test_a_stalled_reader_does_not_make_the_server_buffer(server):
    with server.connect().sock as sock:
        sock.sendall(b"GET /stream HTTP/1.1\r\nHost: a\r\n\r\n")
        seen = [-1]
        wait_for(
            lambda: seen.append(server.sent_bytes) or seen[-1] == seen[-2] > 0, "the stall", interval=0.2
        )
        assert server.sent_bytes < 20 << 20  # This is the kernel's buffers. The stream has 125 MiB.


@pytest.mark.parametrize(
    "sent",
    [
        b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n",
        b"GET / HTTP/1.1\r\nHost: a\r\nConnection: Upgrade\r\nUpgrade: h2c\r\nHTTP2-Settings: \r\n\r\n",
        b"GET /\xff HTTP/1.1\r\n\r\n",
    ],
)
def test_http_2_and_malformed_requests_close_the_connection_and_reach_no_app(server, sent):
    with server.connect().sock as sock:
        assert sock.selected_alpn_protocol() == "http/1.1"
        sock.sendall(sent)
        assert is_closed(sock)
    assert not server.entered.is_set()
    server.wait_until_open(0)


def test_an_unread_request_body_loses_neither_the_response_nor_the_connection(server):
    with contextlib.closing(server.connect()) as connection:
        sock = connection.sock
        assert [get(connection, method="POST", body=CHUNK * 32).text for _ in range(2)] == ["ok", "ok"]
        assert connection.sock is sock


@pytest.mark.parametrize("headers", [{}, {"Connection": "close"}])
def test_a_body_larger_than_the_socket_buffers_arrives_whole_in_both_directions(server, headers):
    body = random.Random(1).randbytes(24 << 20)
    with contextlib.closing(server.connect()) as connection:
        connection.request("POST", "/echo", body, headers)
        wait_for(
            lambda: server.listener._limits._deadlines["slow-reader"], "the server to wait for the client"
        )
        assert connection.getresponse().read() == body
    server.wait_until_open(0)


def test_the_server_sends_close_notify_and_does_not_wait_forever_for_the_client(server, monkeypatch):
    monkeypatch.setattr("vnodeslice_server.transport.tls_socket._CLOSE_SECONDS", 0.1)
    plain = socket.create_connection(server.address, 30)
    with server.tls.wrap_socket(plain, server_hostname="127.0.0.1", suppress_ragged_eofs=False) as sock:
        sock.sendall(b"GET / HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n")
        assert sock.makefile("rb").read().endswith(b"ok")
        server.wait_until_open(0)


def test_pipelined_requests_are_answered_in_order(server):
    with server.connect().sock as sock:
        sock.sendall(
            b"GET /slow HTTP/1.1\r\nHost: a\r\n\r\nGET / HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n"
        )
        assert server.entered.wait(30)
        server.loop.call_soon_threadsafe(server.may_finish.set)
        assert sock.makefile("rb").read().count(b"HTTP/1.1 200") == 2


def test_a_disconnect_with_a_request_pipelined_behind_a_stream_frees_the_connection(server):
    with server.connect().sock as sock:
        sock.sendall(b"GET /stream HTTP/1.1\r\nHost: a\r\n\r\nGET / HTTP/1.1\r\nHost: a\r\n\r\n")
        assert sock.recv(12) == b"HTTP/1.1 200"
    server.wait_until_open(0)


@pytest.mark.parametrize(
    "sent",
    [
        b"GET /quiet HTTP/1.1\r\nHost: a\r\n\r\nGET / HTTP/1.1\r\nHost: a\r\n\r\n",
        b"POST /slow HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n" + b"1\r\nx\r\n" * 50,
    ],
    ids=["behind a pipelined request", "behind an unread body"],
)
def test_a_disconnect_is_noticed_while_hypercorn_is_not_reading(server, sent):
    with server.connect().sock as sock:
        sock.sendall(sent)
        assert server.entered.wait(30)
    server.wait_until_open(0)


def test_the_headers_and_the_body_of_a_response_share_one_tls_record(server):
    with server.connect().sock as sock:
        sock.sendall(b"GET / HTTP/1.1\r\nHost: a\r\n\r\n")
        assert sock.recv(1 << 16).endswith(b"\r\n\r\nok")


def test_a_websocket_is_refused_and_reaches_no_app(server):
    headers = {"Connection": "Upgrade", "Upgrade": "websocket", "Sec-WebSocket-Version": "13"}
    with contextlib.closing(server.connect()) as connection:
        assert get(connection, headers=headers | {"Sec-WebSocket-Key": "a2V5"}).status == 403
    assert not server.entered.is_set()
    server.wait_until_open(0)


def test_a_stream_that_ends_after_the_listener_has_stopped_closes_its_connection(server):
    with contextlib.closing(server.connect()) as connection:
        connection.request("GET", "/quiet")
        reply = connection.getresponse()
        server.run(server.listener.stop())
        server.loop.call_soon_threadsafe(server.may_finish.set)
        assert reply.read() == b""
        assert is_closed(connection.sock)


def test_the_thousandth_request_is_answered_like_any_other(server):
    with contextlib.closing(server.connect()) as connection:
        assert {get(connection).text for _ in range(1_002)} == {"ok"}


def test_stopping_finishes_running_requests_closes_idle_connections_and_rejects_late_requests(server):
    with contextlib.ExitStack() as stack:
        running, idle, late = (stack.enter_context(contextlib.closing(server.connect())) for _ in range(3))
        running.request("GET", "/slow")
        assert server.entered.wait(30)
        assert get(idle).status == get(late).status == 200
        late.sock.sendall(b"GET / HTTP/1.1\r\n")
        wait_for(lambda: server.listener._limits._deadlines["slow-headers"], "the late request to begin")

        server.run(server.listener.stop())
        assert is_closed(idle.sock)
        with pytest.raises(ConnectionRefusedError):
            server.connect()
        late.sock.sendall(b"Host: a\r\n\r\n")
        refusal = http.client.HTTPResponse(late.sock)
        refusal.begin()
        assert (refusal.status, refusal.headers["Retry-After"]) == (503, "1")
        assert b'"reason":"ServiceUnavailable"' in refusal.read()
        server.loop.call_soon_threadsafe(server.may_finish.set)
        reply = running.getresponse()
        assert (reply.read(), reply.headers["Connection"]) == (b"ok", "close")
