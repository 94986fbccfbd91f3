"""Tests PEM parsing."""

import codecs
import textwrap

import pytest
from cryptography.hazmat.primitives import serialization

from tests.unit.certs.helpers import CA, LEAF
from vnodeslice_certs import (
    CertificateError,
    KeyPair,
)


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.encode("utf-16"),
        lambda text: text.encode("utf-16-le"),
        lambda text: textwrap.indent(text, "    ").encode(),
        lambda text: text.replace("\n", " ").encode(),
        lambda text: text.replace("\n", "\\n").encode(),
        lambda text: text.replace(" ", "\N{NO-BREAK SPACE}").encode(),
        lambda text: f"Bag Attributes\n  friendlyName: café\n{text}\n\n# end".encode("latin-1"),
        lambda text: (CA.certificate_pem + LEAF.key_pem).strip() + text.encode(),
    ],
)
def test_pem_parses_the_same_however_it_was_saved(save):
    pair = KeyPair.parse(save(LEAF.certificate_pem.decode()), save(LEAF.key_pem.decode()), "f")
    assert (pair.certificate, pair.key_pem) == (LEAF.certificate, LEAF.key_pem)


def key_as(form, encryption):
    return LEAF.key.private_bytes(serialization.Encoding.PEM, form, encryption)


def test_a_key_in_the_traditional_openssl_format_parses():
    key = key_as(serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption())
    assert KeyPair.parse(LEAF.certificate_pem, key, "f").key_pem == LEAF.key_pem


PASSWORD = serialization.BestAvailableEncryption(b"secret")


@pytest.mark.parametrize(
    ("certificate", "key", "message"),
    [
        (b"", LEAF.key_pem, "f holds no PEM certificate"),
        (LEAF.key_pem, LEAF.certificate_pem, "holds no PEM private key"),
        (LEAF.certificate_pem + CA.certificate_pem[:200], LEAF.key_pem, "truncated"),
        (LEAF.certificate_pem[:100] + LEAF.certificate_pem[108:], LEAF.key_pem, "corrupt"),
        (LEAF.certificate_pem, CA.key_pem, "does not match its private key"),
        (LEAF.certificate_pem, key_as(serialization.PrivateFormat.PKCS8, PASSWORD), "encrypted"),
        (LEAF.certificate_pem, key_as(serialization.PrivateFormat.TraditionalOpenSSL, PASSWORD), "encrypted"),
    ],
)
def test_the_error_for_unusable_pem_gives_the_reason(certificate, key, message):
    with pytest.raises(CertificateError, match=message):
        KeyPair.parse(certificate, key, "f")
