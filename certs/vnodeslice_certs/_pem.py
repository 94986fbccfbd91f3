"""Parses and encodes PEM certificates and keys."""

import base64
import re
import ssl
from collections.abc import Iterable
from dataclasses import dataclass

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa

PrivateKey = ec.EllipticCurvePrivateKey | rsa.RSAPrivateKey

_BEGIN = re.compile(r"-----BEGIN([A-Z0-9]+)-----")
# Whitespace, the NUL bytes of UTF-16, and escaped line ends in text that was pasted from JSON.
_PADDING = re.compile(r"[\s\0]|\\\0*[rn]")
# The DER of a certificate up to a serial number that is zero or negative.
_BEFORE_BAD_SERIAL = re.compile(
    rb"(?:\x30(?:[\0-\x7f]|\x81.|\x82..)){2}(?:\xa0\x03\x02\x01.)?\x02(?:\x01(?=\0)|.(?=[\x80-\xff]))", re.S
)
# The original DER of each certificate that `_load` had to change.
_ORIGINALS: dict[x509.Certificate, bytes] = {}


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
        raise CertificateError(f"{source} does not match its private key")

    @property
    def certificate_pem(self) -> bytes:
        return encode_certificates([self.certificate])

    @property
    def key_pem(self) -> bytes:
        return self.key.private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )


def encode_certificates(certificates: Iterable[x509.Certificate]) -> bytes:
    """Return the certificates as a PEM bundle."""
    return "".join(ssl.DER_cert_to_PEM_cert(der_of(certificate)) for certificate in certificates).encode()


def der_of(certificate: x509.Certificate) -> bytes:
    """Return a certificate as its CA signed it."""
    return _ORIGINALS.get(certificate) or certificate.public_bytes(serialization.Encoding.DER)


def parse_certificates(data: bytes, source: str) -> list[x509.Certificate]:
    """Return all certificates in a PEM file, which must have at least one. Errors name the `source`."""
    try:
        found = [
            _load(base64.b64decode(body)) for label, body in _blocks(data, source) if label == "CERTIFICATE"
        ]
    except ValueError as error:
        raise CertificateError(f"{source} holds a corrupt certificate") from error
    if not found:
        raise CertificateError(f"{source} holds no PEM certificate")
    return found


def parse_keys(data: bytes, source: str) -> list[PrivateKey]:
    """Return all private keys in a PEM file, which must have at least one."""
    keys = []
    for label, body in _blocks(data, source):
        if not label.endswith("PRIVATEKEY"):
            continue
        if "ENCRYPTED" in label or body.startswith("Proc-Type"):
            raise CertificateError(f"{source} is encrypted; decrypt it with `openssl pkey`")
        try:
            key = serialization.load_der_private_key(base64.b64decode(body), password=None)
        except (ValueError, UnsupportedAlgorithm) as error:
            raise CertificateError(f"{source} is corrupt") from error
        if not isinstance(key, PrivateKey):
            raise CertificateError(f"{source} is neither an ECDSA nor an RSA key")
        keys.append(key)
    if not keys:
        raise CertificateError(f"{source} holds no PEM private key")
    return keys


def _load(der: bytes) -> x509.Certificate:
    """Older kubeadm gave its CAs the serial number 0, which TLS accepts and `cryptography` will refuse.

    Such a certificate's fields are therefore read from a copy with a positive serial number.
    """
    if not (before := _BEFORE_BAD_SERIAL.match(der)):
        return x509.load_der_x509_certificate(der)
    certificate = x509.load_der_x509_certificate(before[0] + b"\x01" + der[before.end() + 1 :])
    _ORIGINALS[certificate] = der
    return certificate


def _blocks(data: bytes, source: str) -> Iterable[tuple[str, str]]:
    """Yield the label and body of each PEM block, without whitespace. Text around the blocks is ignored."""
    _, *parts = _BEGIN.split(_PADDING.sub("", data.decode("ascii", errors="ignore")))
    for label, rest in zip(parts[::2], parts[1::2], strict=True):
        body, end, _ = rest.partition("-----END")
        if not end:
            raise CertificateError(f"{source} is truncated: a BEGIN line has no END line")
        yield label, body
