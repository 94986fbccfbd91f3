"""Issuing, inspecting and rotating the certificates that vnodeslice runs on."""

from vnodeslice_certs._files import PairFiles, read_file, write_file
from vnodeslice_certs._inspecting import Description, describe, is_signed_by
from vnodeslice_certs._issuing import issue, new_authority
from vnodeslice_certs._pem import CertificateError, KeyPair, encode_certificates, parse_certificates
from vnodeslice_certs._rotation import CertificateSet, Leaf, Step

__all__ = [
    "CertificateError",
    "CertificateSet",
    "Description",
    "KeyPair",
    "Leaf",
    "PairFiles",
    "Step",
    "describe",
    "encode_certificates",
    "is_signed_by",
    "issue",
    "new_authority",
    "parse_certificates",
    "read_file",
    "write_file",
]
