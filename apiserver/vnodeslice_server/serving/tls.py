"""The listener's TLS settings, which follow the certificate files and the cluster's authorities."""

import asyncio
import logging
import ssl
import tempfile
from typing import Any

from cryptography import x509

from vnodeslice_certs import (
    CertificateError,
    KeyPair,
    PairFiles,
    encode_certificates,
    parse_certificates,
    read_file,
)
from vnodeslice_server.filters.trust import Peer, Trust

log = logging.getLogger(__name__)

_POLL_SECONDS = 1.0


def read_chain(files: PairFiles) -> tuple[bytes, bytes]:
    """Clean PEM of a certificate, followed by the others in its file, and of its key."""
    source, data = str(files.certificate), read_file(files.certificate)
    pair = KeyPair.parse(data, read_file(files.key), source)
    others = [
        certificate for certificate in parse_certificates(data, source) if certificate != pair.certificate
    ]
    return encode_certificates([pair.certificate, *others]), pair.key_pem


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
        complaint = ""
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            try:
                if (pem := read_chain(self._files)) != self._pem:
                    self._current, self._pem = self._make(pem), pem
                    log.info("now serving the new certificate in %s", self._files.certificate)
                complaint = ""
            except (CertificateError, OSError) as error:
                if complaint != (complaint := str(error)):
                    log.warning("keeping the old serving certificate: %s", complaint)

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
        context.set_alpn_protocols(["http/1.1"])
        if self._authorities:
            context.load_verify_locations(cadata=self._authorities)
        with tempfile.NamedTemporaryFile() as file:  # the ssl module reads keys from files alone
            file.write(b"".join(pem))
            file.flush()
            context.load_cert_chain(file.name)
        return context


def peer_of(connection: Any) -> Peer | None:
    """The client certificate that a finished handshake has verified."""
    if connection.getpeercert(binary_form=True) is None:
        return None
    chain = connection._sslobj.get_verified_chain()  # public only from Python 3.13
    certificates = [x509.load_pem_x509_certificate(link.public_bytes().encode()) for link in chain or ()]
    return Peer.of(certificates) if certificates else None
