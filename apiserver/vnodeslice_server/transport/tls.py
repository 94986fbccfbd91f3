"""The listener's TLS context, which is reloaded when the certificate files or the cluster's CAs change."""

import asyncio
import functools
import logging
import ssl
import tempfile
from collections.abc import Callable
from typing import Any, TypeVar

from vnodeslice_certs import (
    CertificateError,
    KeyPair,
    PairFiles,
    encode_certificates,
    parse_certificates,
    read_file,
)
from vnodeslice_server.filters.client_certificates import ClusterAuthenticationInfo, Peer

log = logging.getLogger(__name__)
T = TypeVar("T")

_POLL_SECONDS = 1.0


def read_chain(files: PairFiles) -> tuple[bytes, bytes]:
    """Return the normalized PEM of a certificate chain, leaf first, and of its key."""
    return _parse_chain(read_file(files.certificate), read_file(files.key), str(files.certificate))


@functools.lru_cache(maxsize=4)  # Validating an RSA key takes tens of milliseconds.
def _parse_chain(data: bytes, key: bytes, source: str) -> tuple[bytes, bytes]:
    pair = KeyPair.parse(data, key, source)
    others = [
        certificate for certificate in parse_certificates(data, source) if certificate != pair.certificate
    ]
    return encode_certificates([pair.certificate, *others]), pair.key_pem


def load_chain(context: ssl.SSLContext, pem: tuple[bytes, bytes]) -> None:
    with tempfile.NamedTemporaryFile() as file:  # The ssl module can load a key only from a file.
        file.write(b"".join(pem))
        file.flush()
        context.load_cert_chain(file.name)


def expiries_in(pem: bytes) -> list[float]:
    return [each.not_valid_after_utc.timestamp() for each in parse_certificates(pem, "a loaded bundle")]


async def follow_files(what: str, current: T, read: Callable[[], T], use: Callable[[T], None]) -> None:
    """Poll `read`, and pass each new value to `use`. Invalid or half-replaced files are ignored."""
    last_error = ""
    while True:
        await asyncio.sleep(_POLL_SECONDS)
        try:
            if (found := read()) != current:
                use(found)
                current = found
                log.info("now using the new %s", what)
            last_error = ""
        except (CertificateError, OSError) as error:
            if last_error != (last_error := str(error)):
                log.warning("keeping the old %s: %s", what, last_error)


class ServingTls:
    """An SSLContext cannot stop trusting a CA, so each change builds a new context."""

    def __init__(self, files: PairFiles) -> None:
        self._files = files
        self._pem = read_chain(files)
        self._authorities = ""
        self._current = self._build_context(self._pem)
        self.context = self._build_context(self._pem)
        """The listener's context. It switches every handshake to the current context."""
        self.context.sni_callback = self._select

    def set_client_cas(self, info: ClusterAuthenticationInfo) -> None:
        self._authorities = info.bundle
        self._current = self._build_context(self._pem)

    async def run(self) -> None:
        await follow_files("serving certificate", self._pem, lambda: read_chain(self._files), self._use)

    def expiries(self) -> dict[str, float]:
        return {"serving": min(expiries_in(self._pem[0]))}

    def _use(self, pem: tuple[bytes, bytes]) -> None:
        self._current, self._pem = self._build_context(pem), pem

    def _select(self, connection: Any, server_name: str | None, context: object) -> None:
        connection.context = self._current

    def _build_context(self, pem: tuple[bytes, bytes]) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.minimum_version = ssl.TLSVersion.TLSv1_2
        # Probes and clients with a token send no certificate. A trusted CA may be an intermediate CA.
        context.verify_mode = ssl.CERT_OPTIONAL
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        # A resumed session would skip verification against the current CAs.
        context.options |= ssl.OP_NO_TICKET
        context.num_tickets = 0
        context.options |= ssl.OP_NO_RENEGOTIATION
        context.set_alpn_protocols(["http/1.1"])
        if self._authorities:
            context.load_verify_locations(cadata=self._authorities)
        load_chain(context, pem)
        return context


def peer_of(connection: Any) -> Peer | None:
    """Return the client certificate that a completed handshake verified, if there was one."""
    if connection.getpeercert(binary_form=True) is None:
        return None
    chain = connection._sslobj.get_verified_chain()  # This method is public only from Python 3.13.
    return _peer(*(link.public_bytes() for link in chain)) if chain else None


@functools.lru_cache(maxsize=1_024)
def _peer(*chain: str) -> Peer:
    """This is cached because a peer opens many connections, and parsing costs half a handshake."""
    return Peer.of(parse_certificates("".join(chain).encode(), "the client's chain"))
