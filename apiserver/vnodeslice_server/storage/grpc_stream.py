"""One streaming gRPC call, on a connection of its own. It knows nothing of etcd.

grpc.aio passes each message of a stream through a thread, and takes the next only two turns of the event loop
later. On a busy loop that is a few dozen messages a second. Here a turn's messages share one write or read.
"""

import asyncio
import contextlib
import ssl
import tempfile
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import unquote

from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.exceptions import H2Error
from h2.settings import SettingCodes

_CONNECT_SECONDS = 5.0
_READ_BYTES = 64 << 10
_WINDOW_BYTES = 4 << 20
_STREAM = 1
_PREFIX_BYTES = 5
"""Before each message: a flag for compression, which we never offer, and the length."""


class Pem(NamedTuple):
    ca: bytes
    certificate: bytes
    key: bytes


class Ended(Exception):
    """The stream is over, for whatever reason."""


class Stream:
    """One task reads it, which also connects it. That task is to `close` it in the end."""

    def __init__(self, address: str, pem: Pem, method: str, metadata: tuple[tuple[str, str], ...]) -> None:
        self._address, self._pem = address, pem
        self._ends: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None
        self._unsent, self._received = bytearray(), bytearray()
        self._why = ""
        self._http = H2Connection(H2Configuration(header_encoding="latin-1"))
        self._http.initiate_connection()
        self._http.update_settings({SettingCodes.INITIAL_WINDOW_SIZE: _WINDOW_BYTES})
        self._http.increment_flow_control_window(_WINDOW_BYTES)
        target = [(":method", "POST"), (":scheme", "https"), (":authority", address), (":path", method)]
        self._http.send_headers(
            _STREAM, [*target, ("content-type", "application/grpc"), ("te", "trailers"), *metadata]
        )

    def send(self, message: bytes) -> None:
        """It never waits, so the caller has to bound what is unanswered."""
        if not self._unsent:
            asyncio.get_running_loop().call_soon(self._flush)
        self._unsent += len(message).to_bytes(_PREFIX_BYTES) + message

    async def read(self) -> list[bytes]:
        """All the messages that have come, and at least one. Raises Ended."""
        while not (messages := self._whole_messages()):
            if self._why:
                raise Ended(self._why)
            try:
                reader, _ = self._ends or await self._connect()
                self._flush()
                if data := b"" if self._why else await reader.read(_READ_BYTES):
                    for event in self._http.receive_data(data):
                        self._take(event)
                else:
                    self.close("the connection was closed")
            except (OSError, H2Error) as error:
                self.close(str(error) or type(error).__name__)
        return messages

    def close(self, why: str = "the stream was closed") -> None:
        self._why = self._why or why
        if self._ends:
            self._ends[1].transport.abort()

    async def _connect(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        host, _, port = self._address.rpartition(":")
        async with asyncio.timeout(_CONNECT_SECONDS):
            self._ends = await asyncio.open_connection(host.strip("[]"), int(port), ssl=_context(self._pem))
        return self._ends

    def _flush(self) -> None:
        if self._ends is None or self._why or self._ends[1].transport.is_closing():
            return
        http = self._http
        while (
            self._unsent
            and (room := min(http.local_flow_control_window(_STREAM), http.max_outbound_frame_size)) > 0
        ):
            http.send_data(_STREAM, bytes(self._unsent[:room]))
            del self._unsent[:room]
        if data := http.data_to_send():
            with contextlib.suppress(RuntimeError):  # uvloop's word for a lost connection, which `read` meets
                self._ends[1].write(data)

    def _take(self, event: events.Event) -> None:
        if isinstance(event, events.DataReceived):
            self._received += event.data
            self._http.acknowledge_received_data(event.flow_controlled_length, _STREAM)
        elif isinstance(event, events.ResponseReceived | events.TrailersReceived):
            headers = {str(name): str(value) for name, value in event.headers}
            if "grpc-status" in headers:
                self.close(unquote(headers.get("grpc-message", f"gRPC status {headers['grpc-status']}")))
            elif headers.get(":status", "200") != "200":
                raise H2Error(f"HTTP status {headers[':status']}")
        elif isinstance(event, events.StreamEnded | events.StreamReset | events.ConnectionTerminated):
            self.close("the server ended the stream")

    def _whole_messages(self) -> list[bytes]:
        received, messages = self._received, []
        while len(received) >= (end := _PREFIX_BYTES + int.from_bytes(received[1:_PREFIX_BYTES])):
            messages.append(bytes(received[_PREFIX_BYTES:end]))
            del received[:end]
        return messages


@lru_cache(maxsize=2)
def _context(pem: Pem) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # as gRPC, which takes an intermediate CA too
    context.load_verify_locations(cadata=pem.ca.decode())
    context.set_alpn_protocols(["h2"])
    with tempfile.NamedTemporaryFile() as file:  # the ssl module reads keys from files alone
        file.write(pem.certificate + b"\n" + pem.key)
        file.flush()
        context.load_cert_chain(file.name)
    return context
