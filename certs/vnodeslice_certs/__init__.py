"""Issuing, inspecting and rotating the certificates that vnodeslice runs on."""

from vnodeslice_certs._files import PairFiles, read_file, write_file
from vnodeslice_certs._inspecting import Description, describe
from vnodeslice_certs._issuing import issue, new_authority
from vnodeslice_certs._pem import CertificateError, KeyPair, encode_certificates, parse_certificates
from vnodeslice_certs._rotation import Leaf, Step, Trust

__all__ = [
    "CertificateError",
    "Description",
    "KeyPair",
    "Leaf",
    "PairFiles",
    "Step",
    "Trust",
    "describe",
    "encode_certificates",
    "issue",
    "new_authority",
    "parse_certificates",
    "read_file",
    "write_file",
]
