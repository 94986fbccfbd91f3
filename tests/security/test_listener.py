"""The real listener on uvloop, with a small app and a fast clock: its limits, and Hypercorn's faults."""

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
from vnodeslice_server.endpoints.call import Call, User
from vnodeslice_server.filters.recording import Recording
from vnodeslice_server.filters.recovery import Recovery
from vnodeslice_server.filters.shutdown import ShutdownGate
from vnodeslice_server.transport import listener
from vnodeslice_server.transport.connection_limits import PATIENCE_TICKS, Connections
from vnodeslice_server.transport.http import IDLE_SECONDS
from vnodeslice_server.transport.rate_limiter import LoopRateLimiter
from vnodeslice_server.transport.tls import Tls

LIMIT = 4
CHUNK = b"x" * 65_536


class Served:
    """Its clock ticks only when a test says so."""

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
        app = Recording(Recovery(ShutdownGate(self._app, lambda: self.listener.stopped)), [], self.registry)
        self.listener = listener.Listener(app, lambda: not self.listener.stopped, LIMIT, self.registry)
        self.listener.open("127.0.0.1", 0, Tls(files).context)
        self.address = self.listener._socket.getsockname()

    async def _app(self, scope, receive, send):
        self.entered.set()
        if scope["path"] == "/known":
            Call.of(scope).user = User("ann")
        elif scope["path"] == "/read":
            with contextlib.suppress(Exception):
                await Request(scope, receive).body()
        elif scope["path"] == "/slow":
            await self.may_finish.wait()
        elif scope["path"] == "/echo":
            await Response(await Request(scope, receive).body())(scope, receive, send)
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
            lambda: self.registry.get_sample_value("vnodeslice_connections") == count, f"{count} to be open"
        )

    def connect(self):
        connection = http.client.HTTPSConnection(*self.address, context=self.tls, timeout=30)
        connection.connect()
        return connection


@pytest.fixture
def served(tmp_path):
    served = Served(tmp_path)
    yield served
    served.run(served.listener.stop())
    served.run(served.listener.drain(5))
    served.loop.call_soon_threadsafe(served.loop.stop)
    served.thread.join()
    served.loop.close()


def get(connection, path="/", **options):
    connection.request(options.pop("method", "GET"), path, **options)
    reply = connection.getresponse()
    reply.text = reply.read().decode()
    return reply


def is_closed(sock):
    with contextlib.suppress(ConnectionError, ssl.SSLError):
        while sock.recv(1 << 20):
            pass
    return True  # or recv has timed out


@pytest.mark.parametrize(
    ("reason", "sent"),
    [
        ("slow-handshake", None),
        ("slow-headers", b""),
        ("slow-body", b"POST /read HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\n{"),
        ("slow-reader", b"GET /stream HTTP/1.1\r\nHost: a\r\n\r\n"),
    ],
)
def test_a_slow_connection_is_dropped(served, reason, sent):
    with socket.create_connection(served.address, 30) if sent is None else served.connect().sock as sock:
        if sent:
            sock.sendall(sent)
            assert served.entered.wait(30)
        wait_for(lambda: served.listener._limits._due[reason], "the server to wait for the client")
        served.tick(PATIENCE_TICKS[reason] - 1)
        assert served.dropped(reason) == 0
        wait_for(lambda: served.tick() or served.dropped(reason), "the drop")
        assert is_closed(sock)
    wait_for(lambda: not served.listener._tasks, "all to be cleaned up")


def test_a_client_that_waits_long_for_its_handshake_is_sent_away_and_takes_no_turn(served):
    hellos = served.listener._hellos = LoopRateLimiter(1)
    hellos._admitted = 1  # as in a turn of the loop that never ends
    with socket.create_connection(served.address, 30) as sock:
        sock.sendall(b"\x16\x03\x01")
        wait_for(lambda: served.listener._limits._due["busy"], "the client to queue")
        served.tick(PATIENCE_TICKS["busy"] + 1)
        assert is_closed(sock) and served.dropped("busy") == 1
    wait_for(lambda: not served.listener._tasks, "all to be cleaned up")
    assert [waiter.cancelled() for waiter in hellos._waiting] == [True]


def test_heartbeats_and_probes_do_not_queue_behind_other_requests(served, monkeypatch):
    monkeypatch.setattr("vnodeslice_server.transport.http._GATHER_FROM_CONNECTIONS", 2)
    served.listener._site._others._admitted = 1_000
    with contextlib.closing(served.connect()) as other, contextlib.closing(served.connect()) as member:
        other.request("GET", "/apis/any/heartbeats")
        wait_for(lambda: served.listener._site._others._waiting, "the request to queue")
        assert get(member, "/apis/any/heartbeats?timeout=3s", method="POST").status == 200
        for path in ("/livez", "/readyz?verbose", "/apis/loadbalance.k8s.io/v1"):
            assert get(member, path).status == 200
        served.loop.call_soon_threadsafe(served.listener._site._others._next_turn)
        assert other.getresponse().status == 200


def test_headers_that_trickle_get_no_more_time_and_an_idle_connection_stays(served):
    with contextlib.closing(served.connect()) as connection:
        get(connection)
        wait_for(lambda: not any(served.listener._limits._due.values()), "the connection to be idle")
        served.tick(100)
        assert get(connection).status == 200
        connection.sock.sendall(b"GET / HTTP/1.1\r\n")

        def trickle():
            with contextlib.suppress(OSError):
                connection.sock.sendall(b"X: y\r\n")
            served.tick()
            return served.dropped("slow-headers")

        wait_for(trickle, "the drop")


def test_an_idle_connection_outlasts_kube_apiserver_s_and_then_ends(served):
    assert IDLE_SECONDS > 90
    served.listener._site.config.keep_alive_timeout = 0.5
    with contextlib.closing(served.connect()) as connection:
        assert is_closed(connection.sock)
    served.wait_until_open(0)


def test_when_full_strangers_make_room_and_known_callers_keep_theirs(served):
    with contextlib.ExitStack() as stack:

        def known():
            connection = stack.enter_context(contextlib.closing(served.connect()))
            assert get(connection, "/known").status == 200
            return connection

        connections = [known()]
        strangers = [stack.enter_context(socket.create_connection(served.address, 30)) for _ in range(10)]
        connections += [known() for _ in range(LIMIT - 1)]
        assert all(map(is_closed, strangers))
        with pytest.raises(OSError):
            served.connect()
        assert served.dropped("too-many") == 11
        assert [get(connection).status for connection in connections] == [200] * LIMIT
    served.wait_until_open(0)


def test_when_full_one_who_waits_makes_room_before_one_whose_handshake_has_begun():
    dropped = []
    connections = Connections(2, lambda connection, reason: dropped.append(connection))
    connections.add("begun")
    connections.add("waiting")
    connections.attended("begun")
    connections.add("new")
    assert dropped == ["waiting"]


def test_a_reset_behind_unread_data_is_noticed(served):
    sock, held = served.connect().sock, threading.Event()
    wait_for(lambda: served.listener._limits._due["slow-headers"], "the handshake to end")
    served.loop.call_soon_threadsafe(lambda: held.set() or served.entered.wait(30))
    assert held.wait(30)
    sock.sendall(b"GET / HTTP/1.1\r\n")
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    sock.close()
    served.entered.set()
    served.wait_until_open(0)


def test_a_reader_that_stalls_is_not_buffered_for(served):
    with served.connect().sock as sock:
        sock.sendall(b"GET /stream HTTP/1.1\r\nHost: a\r\n\r\n")
        seen = [-1]
        wait_for(
            lambda: seen.append(served.sent_bytes) or seen[-1] == seen[-2] > 0, "the stall", interval=0.2
        )
        assert served.sent_bytes < 20 << 20  # the kernel's buffers, and not the stream's 125 MiB


@pytest.mark.parametrize(
    "sent",
    [
        b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n",
        b"GET / HTTP/1.1\r\nHost: a\r\nConnection: Upgrade\r\nUpgrade: h2c\r\nHTTP2-Settings: \r\n\r\n",
        b"GET /\xff HTTP/1.1\r\n\r\n",
    ],
)
def test_http_2_and_nonsense_end_the_connection_and_reach_no_app(served, sent):
    with served.connect().sock as sock:
        assert sock.selected_alpn_protocol() == "http/1.1"
        sock.sendall(sent)
        assert is_closed(sock)
    assert not served.entered.is_set()
    served.wait_until_open(0)


def test_a_reply_that_needs_no_body_loses_neither_itself_nor_the_connection(served):
    with contextlib.closing(served.connect()) as connection:
        sock = connection.sock
        assert [get(connection, method="POST", body=CHUNK * 32).text for _ in range(2)] == ["ok", "ok"]
        assert connection.sock is sock


@pytest.mark.parametrize("headers", [{}, {"Connection": "close"}])
def test_more_than_the_sockets_hold_arrives_whole_in_both_directions(served, headers):
    body = random.Random(1).randbytes(24 << 20)
    with contextlib.closing(served.connect()) as connection:
        connection.request("POST", "/echo", body, headers)
        wait_for(lambda: served.listener._limits._due["slow-reader"], "the server to wait for the client")
        assert connection.getresponse().read() == body
    served.wait_until_open(0)


def test_the_server_ends_tls_in_order_and_does_not_wait_for_ever_for_the_client(served, monkeypatch):
    monkeypatch.setattr("vnodeslice_server.transport.tls_socket._CLOSE_SECONDS", 0.1)
    plain = socket.create_connection(served.address, 30)
    with served.tls.wrap_socket(plain, server_hostname="127.0.0.1", suppress_ragged_eofs=False) as sock:
        sock.sendall(b"GET / HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n")
        assert sock.makefile("rb").read().endswith(b"ok")
        served.wait_until_open(0)


def test_pipelined_requests_are_answered_in_turn(served):
    with served.connect().sock as sock:
        sock.sendall(
            b"GET /slow HTTP/1.1\r\nHost: a\r\n\r\nGET / HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n"
        )
        assert served.entered.wait(30)
        served.loop.call_soon_threadsafe(served.may_finish.set)
        assert sock.makefile("rb").read().count(b"HTTP/1.1 200") == 2


def test_a_client_that_goes_with_a_request_waiting_behind_a_stream_leaves_nothing(served):
    with served.connect().sock as sock:
        sock.sendall(b"GET /stream HTTP/1.1\r\nHost: a\r\n\r\nGET / HTTP/1.1\r\nHost: a\r\n\r\n")
        assert sock.recv(12) == b"HTTP/1.1 200"
    served.wait_until_open(0)


def test_the_thousandth_request_is_answered_like_any_other(served):
    with contextlib.closing(served.connect()) as connection:
        assert {get(connection).text for _ in range(1_002)} == {"ok"}


def test_stopping_finishes_what_runs_closes_what_idles_and_refuses_what_is_late(served):
    with contextlib.ExitStack() as stack:
        running, idle, late = (stack.enter_context(contextlib.closing(served.connect())) for _ in range(3))
        running.request("GET", "/slow")
        assert served.entered.wait(30)
        assert get(idle).status == get(late).status == 200
        late.sock.sendall(b"GET / HTTP/1.1\r\n")
        wait_for(lambda: served.listener._limits._due["slow-headers"], "the late request to begin")

        served.run(served.listener.stop())
        assert is_closed(idle.sock)
        with pytest.raises(ConnectionRefusedError):
            served.connect()
        late.sock.sendall(b"Host: a\r\n\r\n")
        refusal = http.client.HTTPResponse(late.sock)
        refusal.begin()
        assert (refusal.status, refusal.headers["Retry-After"]) == (503, "1")
        assert b'"reason":"ServiceUnavailable"' in refusal.read()
        served.loop.call_soon_threadsafe(served.may_finish.set)
        reply = running.getresponse()
        assert (reply.read(), reply.headers["Connection"]) == (b"ok", "close")
