"""Tests that issued certificates pass strict verification, and only for their purpose."""

import ssl
from datetime import timedelta

import pytest

from tests.unit.certs.helpers import CA, LEAF, NOW, handshake
from vnodeslice_certs import (
    CertificateError,
    describe,
    issue,
    new_authority,
)


@pytest.mark.parametrize("host", ["a.example", "127.0.0.1"])
def test_certificates_pass_strict_verification(tmp_path, host):
    peer = handshake(tmp_path, LEAF, CA.certificate_pem, LEAF, CA.certificate_pem, host)
    assert peer == {"commonName": "leaf", "organizationName": "team"}


@pytest.mark.parametrize(
    ("server", "client", "reason"),
    [
        (issue(CA, "s", hosts=["b.example"]), LEAF, "Hostname mismatch"),
        (LEAF, issue(CA, "only-a-server", hosts=["a.example"]), "certificate purpose"),
        (LEAF, issue(new_authority("other"), "c", client=True), "unable to get local issuer"),
    ],
)
def test_a_certificate_fails_for_another_host_purpose_or_ca(tmp_path, server, client, reason):
    with pytest.raises(ssl.SSLError, match=reason):
        handshake(tmp_path, server, CA.certificate_pem, client, CA.certificate_pem)


def test_a_leaf_never_outlives_its_ca():
    short = new_authority("short", lifetime=timedelta(days=2))
    assert (
        describe(issue(short, "c", client=True).certificate).not_after
        == describe(short.certificate).not_after
    )


@pytest.mark.parametrize(
    ("authority", "name", "options", "message"),
    [
        (LEAF, "c", {"client": True}, "not a CA"),
        (new_authority("old", now=NOW - timedelta(days=4000)), "c", {"client": True}, "expired on"),
        (CA, "c", {}, "needs hosts"),
        (CA, "c" * 65, {"client": True}, "1 to 64 bytes"),
        (CA, "c", {"hosts": ["https://a.example"]}, "neither a DNS name"),
        (CA, "c", {"hosts": [""]}, "neither a DNS name"),
    ],
)
def test_invalid_requests_are_rejected(authority, name, options, message):
    with pytest.raises(CertificateError, match=message):
        issue(authority, name, **options)
