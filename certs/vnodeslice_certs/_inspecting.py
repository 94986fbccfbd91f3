"""Reads the fields of a certificate, and checks who signed it."""

import hashlib
from dataclasses import dataclass
from datetime import datetime
from typing import TypeVar

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from vnodeslice_certs._pem import der_of

_Extension = TypeVar("_Extension", bound=x509.ExtensionType)


@dataclass(frozen=True)
class Description:
    common_name: str
    organizations: tuple[str, ...]
    issuer: str
    hosts: tuple[str, ...]
    authority: bool
    client: bool
    not_before: datetime
    not_after: datetime
    sha256: str


def describe(certificate: x509.Certificate) -> Description:
    names = find_extension(certificate, x509.SubjectAlternativeName) or ()
    constraints = find_extension(certificate, x509.BasicConstraints)
    return Description(
        common_name=", ".join(_values(certificate.subject, NameOID.COMMON_NAME)),
        organizations=_values(certificate.subject, NameOID.ORGANIZATION_NAME),
        issuer=", ".join(_values(certificate.issuer, NameOID.COMMON_NAME)),
        hosts=tuple(str(name.value) for name in names if isinstance(name, x509.DNSName | x509.IPAddress)),
        authority=constraints is not None and constraints.ca,
        client=ExtendedKeyUsageOID.CLIENT_AUTH in (find_extension(certificate, x509.ExtendedKeyUsage) or ()),
        not_before=certificate.not_valid_before_utc,
        not_after=certificate.not_valid_after_utc,
        sha256=hashlib.sha256(der_of(certificate)).hexdigest(),
    )


def is_signed_by(certificate: x509.Certificate, authority: x509.Certificate) -> bool:
    try:
        certificate.verify_directly_issued_by(authority)
    except (ValueError, TypeError, InvalidSignature):
        return False
    return True


def find_extension(certificate: x509.Certificate, kind: type[_Extension]) -> _Extension | None:
    try:
        return certificate.extensions.get_extension_for_class(kind).value
    except x509.ExtensionNotFound:
        return None


def _values(name: x509.Name, oid: x509.ObjectIdentifier) -> tuple[str, ...]:
    return tuple(str(attribute.value) for attribute in name.get_attributes_for_oid(oid))
