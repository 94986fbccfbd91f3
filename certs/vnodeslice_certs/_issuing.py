"""Issues certificates, with every extension that strict X.509 verification requires."""

import ipaddress
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from vnodeslice_certs._inspecting import describe, find_extension
from vnodeslice_certs._pem import CertificateError, KeyPair

AUTHORITY_LIFETIME = timedelta(days=3650)
LEAF_LIFETIME = timedelta(days=365)
# Backdating keeps a peer whose clock is behind from rejecting a newly issued certificate.
BACKDATE = timedelta(hours=1)


def new_authority(
    common_name: str, *, lifetime: timedelta = AUTHORITY_LIFETIME, now: datetime | None = None
) -> KeyPair:
    """Create a self-signed CA that can sign only leaf certificates."""
    now = now or datetime.now(UTC)
    key = ec.generate_private_key(ec.SECP256R1())
    name = _name(common_name, ())
    identifier = x509.AuthorityKeyIdentifier.from_issuer_public_key(key.public_key())
    certificate = (
        _builder(name, key, now, now + lifetime, authority=True)
        .issuer_name(name)
        .add_extension(identifier, critical=False)
        .sign(key, hashes.SHA256())
    )
    return KeyPair(certificate, key)


def issue(
    authority: KeyPair,
    common_name: str,
    *,
    hosts: Sequence[str] = (),
    client: bool = False,
    organizations: Sequence[str] = (),
    lifetime: timedelta = LEAF_LIFETIME,
    now: datetime | None = None,
) -> KeyPair:
    """Issue a leaf for serving as `hosts` (names or IPs), for a `client`, or both. It never outlives its CA.

    Kubernetes takes a client's common name as its user, and its organizations as its groups.
    """
    now = now or datetime.now(UTC)
    usages = [ExtendedKeyUsageOID.SERVER_AUTH] * bool(hosts) + [ExtendedKeyUsageOID.CLIENT_AUTH] * client
    if not usages:
        raise CertificateError(f"{common_name!r} needs hosts to serve as, or must be a client")
    signer = authority.certificate
    _check_can_sign(signer, now)
    key = ec.generate_private_key(ec.SECP256R1())
    end = min(now + lifetime, signer.not_valid_after_utc)
    builder = (
        _builder(_name(common_name, organizations), key, now, end, authority=False)
        .issuer_name(signer.subject)
        .add_extension(_authority_identifier(authority), critical=False)
        .add_extension(x509.ExtendedKeyUsage(usages), critical=False)
    )
    if hosts:
        builder = builder.add_extension(x509.SubjectAlternativeName(map(_host, hosts)), critical=False)
    return KeyPair(builder.sign(authority.key, hashes.SHA256()), key)


def _check_can_sign(signer: x509.Certificate, now: datetime) -> None:
    name = signer.subject.rfc4514_string()
    if not describe(signer).authority:
        raise CertificateError(f"{name!r} is not a CA, so it cannot sign")
    if signer.not_valid_after_utc <= now:
        raise CertificateError(f"the CA {name!r} expired on {signer.not_valid_after_utc:%Y-%m-%d}")


def _authority_identifier(authority: KeyPair) -> x509.AuthorityKeyIdentifier:
    # Copy the CA's own key identifier: a CA created by another tool may have derived it differently.
    if own := find_extension(authority.certificate, x509.SubjectKeyIdentifier):
        return x509.AuthorityKeyIdentifier.from_issuer_subject_key_identifier(own)
    return x509.AuthorityKeyIdentifier.from_issuer_public_key(authority.key.public_key())


def _builder(
    subject: x509.Name, key: ec.EllipticCurvePrivateKey, now: datetime, end: datetime, *, authority: bool
) -> x509.CertificateBuilder:
    usage = x509.KeyUsage(
        digital_signature=True,
        key_cert_sign=authority,
        crl_sign=authority,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    return (
        x509.CertificateBuilder()
        .subject_name(subject)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - BACKDATE)
        .not_valid_after(end)
        .add_extension(x509.BasicConstraints(authority, 0 if authority else None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
    )


def _name(common_name: str, organizations: Sequence[str]) -> x509.Name:
    if not 1 <= len(common_name.encode()) <= 64:
        raise CertificateError(f"the common name {common_name!r} must be 1 to 64 bytes long")
    groups = [x509.NameAttribute(NameOID.ORGANIZATION_NAME, group) for group in organizations]
    return x509.Name([*groups, x509.NameAttribute(NameOID.COMMON_NAME, common_name)])


def _host(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        labels = host.removeprefix("*.").split(".")
    if not all(label.isascii() and label.replace("-", "").isalnum() for label in labels):
        raise CertificateError(f"{host!r} is neither a DNS name nor an IP address")
    return x509.DNSName(host)
