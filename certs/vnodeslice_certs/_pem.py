"""Certificates and keys, to and from PEM as people really save it."""

import base64
import re
from collections.abc import Iterable
from dataclasses import dataclass

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa

PrivateKey = ec.EllipticCurvePrivateKey | rsa.RSAPrivateKey

_BEGIN = re.compile(r"-----BEGIN\s+([A-Z0-9\s]+)-----")


class CertificateError(Exception):
    """A certificate or key cannot be used. The message says which, and why."""


@dataclass(frozen=True)
class KeyPair:
    """A certificate and its private key."""

    certificate: x509.Certificate
    key: PrivateKey

    @classmethod
    def parse(cls, certificate: bytes, key: bytes, source: str) -> "KeyPair":
        """Read a key and find its certificate, which may be anywhere in a bundle."""
        private = parse_keys(key, f"the key of {source}")[0]
        for candidate in parse_certificates(certificate, source):
            if candidate.public_key() == private.public_key():
                return cls(candidate, private)
        raise CertificateError(f"{source} does not belong to its key")

    @property
    def certificate_pem(self) -> bytes:
        return encode_certificates([self.certificate])

    @property
    def key_pem(self) -> bytes:
        return self.key.private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )


def encode_certificates(certificates: Iterable[x509.Certificate]) -> bytes:
    """A PEM bundle."""
    return b"".join(certificate.public_bytes(serialization.Encoding.PEM) for certificate in certificates)


def parse_certificates(data: bytes, source: str) -> list[x509.Certificate]:
    """Every certificate in a PEM file, of which there must be one at least. Errors name the `source`."""
    try:
        found = [
            x509.load_der_x509_certificate(base64.b64decode(body))
            for label, body in _blocks(data, source)
            if label == "CERTIFICATE"
        ]
    except ValueError as error:
        raise CertificateError(f"{source} holds a damaged certificate") from error
    if not found:
        raise CertificateError(f"{source} holds no PEM certificate")
    return found


def parse_keys(data: bytes, source: str) -> list[PrivateKey]:
    """Every private key in a PEM file, of which there must be one at least."""
    keys = []
    for label, body in _blocks(data, source):
        if not label.endswith("PRIVATE KEY"):
            continue
        if "ENCRYPTED" in label or body.startswith("Proc-Type"):
            raise CertificateError(f"{source} is encrypted; decrypt it with `openssl pkey`")
        try:
            key = serialization.load_der_private_key(base64.b64decode(body), password=None)
        except (ValueError, UnsupportedAlgorithm) as error:
            raise CertificateError(f"{source} is damaged") from error
        if not isinstance(key, PrivateKey):
            raise CertificateError(f"{source} is neither an ECDSA nor an RSA key")
        keys.append(key)
    if not keys:
        raise CertificateError(f"{source} holds no PEM private key")
    return keys


def _blocks(data: bytes, source: str) -> Iterable[tuple[str, str]]:
    """Each block's label and body, whatever the encoding, line ends, indentation and text around them."""
    # PEM itself is ASCII, so every encoding of it is the same bytes with marks and padding between them.
    text = data.replace(b"\0", b"").decode("ascii", errors="replace").replace("\ufffd", " ")
    text = re.sub(r"\\[rn]", " ", text)  # as pasted from JSON
    _, *parts = _BEGIN.split(text)
    for label, rest in zip(parts[::2], parts[1::2], strict=True):
        body, end, _ = rest.partition("-----END")
        if not end:
            raise CertificateError(f"{source} is cut short: a BEGIN line has no END line")
        yield " ".join(label.split()), "".join(body.split())
