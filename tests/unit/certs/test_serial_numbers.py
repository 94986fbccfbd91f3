"""Certificates whose serial number is not positive, such as the CAs that older kubeadm made."""

import hashlib
import ssl

import pytest
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509 import CertificateBuilder

from tests.unit.certs.helpers import CA, LEAF
from vnodeslice_certs import KeyPair, describe, encode_certificates, is_signed_by, parse_certificates
from vnodeslice_server.filters.client_certificates import ClusterAuthenticationInfo
from vnodeslice_server.transport import tls

# `cryptography` warns about each such certificate that a later release will refuse.
pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(params=[0, 0xFF], ids=["zero", "negative"])
def der(request):
    """The test CA with another serial number. `cryptography` does not write one, so its bytes are edited."""
    old = CA.certificate
    builder = CertificateBuilder(
        old.issuer, old.subject, old.public_key(), 0x55, old.not_valid_before_utc, old.not_valid_after_utc
    )
    signed = builder.sign(CA.key, hashes.SHA256())
    body = signed.tbs_certificate_bytes.replace(b"\x02\x01\x55", bytes([2, 1, request.param]), 1)
    while len(signature := CA.key.sign(body, ec.ECDSA(hashes.SHA256()))) != len(signed.signature):
        pass
    whole = ssl.PEM_cert_to_DER_cert(encode_certificates([signed]).decode())
    return whole.replace(signed.tbs_certificate_bytes, body).replace(signed.signature, signature)


def test_such_a_ca_is_read_and_passed_on_unchanged(der):
    pem = ssl.DER_cert_to_PEM_cert(der).encode()
    (authority,) = parse_certificates(pem, "the CA")
    assert is_signed_by(LEAF.certificate, authority)
    assert describe(authority).sha256 == hashlib.sha256(der).hexdigest()
    assert encode_certificates([authority]) == KeyPair.parse(pem, CA.key_pem, "the CA").certificate_pem == pem


def test_the_server_trusts_such_a_cluster_ca(der):
    pem = ssl.DER_cert_to_PEM_cert(der)
    info = ClusterAuthenticationInfo.parse({"client-ca-file": pem})
    assert info.bundle == pem
    assert tls._peer(LEAF.certificate_pem.decode(), pem).chain[-1] in info.client_authorities
    assert tls.expiries_in(pem.encode()) == [CA.certificate.not_valid_after_utc.timestamp()]
