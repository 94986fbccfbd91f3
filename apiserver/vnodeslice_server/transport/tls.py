"""The listener's TLS settings, which follow the certificate files and the cluster's authorities."""

import asyncio
import functools
import logging
import ssl
import tempfile
from collections.abc import Callable
from typing import Any, TypeVar

from cryptography import x509

from vnodeslice_certs import (
    CertificateError,
    KeyPair,
    PairFiles,
    encode_certificates,
    parse_certificates,
    read_file,
)
from vnodeslice_server.filters.client_certificates import Peer, Trust

log = logging.getLogger(__name__)
T = TypeVar("T")

_POLL_SECONDS = 1.0


def read_chain(files: PairFiles) -> tuple[bytes, bytes]:
    """Clean PEM of a certificate, followed by the others in its file, and of its key."""
    return _parse_chain(read_file(files.certificate), read_file(files.key), str(files.certificate))


@functools.lru_cache(maxsize=4)  # checking an RSA key takes tens of milliseconds
def _parse_chain(data: bytes, key: bytes, source: str) -> tuple[bytes, bytes]:
    pair = KeyPair.parse(data, key, source)
    others = [
        certificate for certificate in parse_certificates(data, source) if certificate != pair.certificate
    ]
    return encode_certificates([pair.certificate, *others]), pair.key_pem


def load_chain(context: ssl.SSLContext, pem: tuple[bytes, bytes]) -> None:
    with tempfile.NamedTemporaryFile() as file:  # the ssl module reads keys from files alone
        file.write(b"".join(pem))
        file.flush()
        context.load_cert_chain(file.name)


def expiries_in(pem: bytes) -> list[float]:
    return [each.not_valid_after_utc.timestamp() for each in x509.load_pem_x509_certificates(pem)]


async def follow_files(what: str, current: T, read: Callable[[], T], use: Callable[[T], None]) -> None:
    """Use what `read` gives whenever it changes. Files that are broken or half replaced change nothing."""
    complaint = ""
    while True:
        await asyncio.sleep(_POLL_SECONDS)
        try:
            if (found := read()) != current:
                use(found)
                current = found
                log.info("now using the new %s", what)
            complaint = ""
        except (CertificateError, OSError) as error:
            if complaint != (complaint := str(error)):
                log.warning("keeping the old %s: %s", what, complaint)


class Tls:
    """A context can gain authorities but never lose one, so each change makes a new context."""

    def __init__(self, files: PairFiles) -> None:
        self._files = files
        self._pem = read_chain(files)
        self._authorities = ""
        self._current = self._make(self._pem)
        self.context = self._make(self._pem)
        """For the listener. It hands every handshake on to the current context."""
        self.context.sni_callback = self._select

    def trust(self, trust: Trust) -> None:
        self._authorities = trust.bundle
        self._current = self._make(self._pem)

    async def run(self) -> None:
        await follow_files("serving certificate", self._pem, lambda: read_chain(self._files), self._use)

    def expiries(self) -> dict[str, float]:
        return {"serving": min(expiries_in(self._pem[0]))}

    def _use(self, pem: tuple[bytes, bytes]) -> None:
        self._current, self._pem = self._make(pem), pem

    def _select(self, connection: Any, server_name: str | None, context: object) -> None:
        connection.context = self._current

    def _make(self, pem: tuple[bytes, bytes]) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.minimum_version = ssl.TLSVersion.TLSv1_2
        # Probes and token holders bring no certificate. An authority may be an intermediate one.
        context.verify_mode = ssl.CERT_OPTIONAL
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        # A resumed session would skip verification against today's authorities.
        context.options |= ssl.OP_NO_TICKET
        context.num_tickets = 0
        context.options |= ssl.OP_NO_RENEGOTIATION
        context.set_alpn_protocols(["http/1.1"])
        if self._authorities:
            context.load_verify_locations(cadata=self._authorities)
        load_chain(context, pem)
        return context


def peer_of(connection: Any) -> Peer | None:
    """The client certificate that a finished handshake has verified."""
    if connection.getpeercert(binary_form=True) is None:
        return None
    chain = connection._sslobj.get_verified_chain()  # public only from Python 3.13
    return _peer(*(link.public_bytes() for link in chain)) if chain else None


@functools.lru_cache(maxsize=1_024)  # a peer opens many connections, and this costs half a handshake
def _peer(*chain: str) -> Peer:
    return Peer.of([x509.load_pem_x509_certificate(pem.encode()) for pem in chain])
