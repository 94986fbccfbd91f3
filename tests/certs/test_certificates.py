import codecs
import contextlib
import itertools
import ssl
import stat
import textwrap
from datetime import UTC, datetime, timedelta

import pytest
from cryptography.hazmat.primitives import serialization

from vnodeslice_certs import (
    CertificateError,
    KeyPair,
    Leaf,
    PairFiles,
    Step,
    Trust,
    describe,
    issue,
    new_authority,
    parse_certificates,
)

NOW = datetime.now(UTC)
CA = new_authority("ca")
LEAF = issue(CA, "leaf", hosts=["a.example", "127.0.0.1"], client=True, organizations=["team"])
WANTED = {"server": Leaf("server", ["a.example"]), "client": Leaf("client", client=True)}


def handshake(tmp_path, server, server_trusts, client, client_trusts, host="a.example"):
    """Mutual TLS in memory, verified as strictly as Python 3.13 does by default."""

    def context(protocol, pair, bundle):
        files = PairFiles.named(tmp_path, "pair")
        files.write(pair)
        made = ssl.SSLContext(protocol)
        made.verify_mode = ssl.CERT_REQUIRED
        made.verify_flags |= ssl.VERIFY_X509_STRICT
        made.load_cert_chain(files.certificate, files.key)
        made.load_verify_locations(cadata=bundle.decode())
        return made

    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    ends = [
        context(ssl.PROTOCOL_TLS_CLIENT, client, client_trusts).wrap_bio(down, up, server_hostname=host),
        context(ssl.PROTOCOL_TLS_SERVER, server, server_trusts).wrap_bio(up, down, server_side=True),
    ]
    for end in ends * 3:
        with contextlib.suppress(ssl.SSLWantReadError):
            end.do_handshake()
    return dict(part[0] for part in ends[1].getpeercert()["subject"])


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
def test_a_certificate_is_good_for_nothing_else(tmp_path, server, client, reason):
    with pytest.raises(ssl.SSLError, match=reason):
        handshake(tmp_path, server, CA.certificate_pem, client, CA.certificate_pem)


def test_a_key_is_private_even_where_the_old_file_was_not(tmp_path):
    files = PairFiles.named(tmp_path, "leaf")
    files.key.touch(mode=0o666)
    files.write(LEAF)
    assert stat.S_IMODE(files.key.stat().st_mode) == 0o600
    assert files.read().certificate == LEAF.certificate
    assert sorted(path.name for path in tmp_path.iterdir()) == ["leaf.crt", "leaf.key"]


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
def test_what_cannot_be_issued(authority, name, options, message):
    with pytest.raises(CertificateError, match=message):
        issue(authority, name, **options)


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
def test_pem_as_people_save_it(save):
    pair = KeyPair.parse(save(LEAF.certificate_pem.decode()), save(LEAF.key_pem.decode()), "f")
    assert (pair.certificate, pair.key_pem) == (LEAF.certificate, LEAF.key_pem)


def key_as(form, encryption):
    return LEAF.key.private_bytes(serialization.Encoding.PEM, form, encryption)


def test_a_key_in_openssls_older_form():
    key = key_as(serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption())
    assert KeyPair.parse(LEAF.certificate_pem, key, "f").key_pem == LEAF.key_pem


PASSWORD = serialization.BestAvailableEncryption(b"secret")


@pytest.mark.parametrize(
    ("certificate", "key", "message"),
    [
        (b"", LEAF.key_pem, "f holds no PEM certificate"),
        (LEAF.key_pem, LEAF.certificate_pem, "holds no PEM private key"),
        (LEAF.certificate_pem + CA.certificate_pem[:200], LEAF.key_pem, "cut short"),
        (LEAF.certificate_pem[:100] + LEAF.certificate_pem[108:], LEAF.key_pem, "damaged"),
        (LEAF.certificate_pem, CA.key_pem, "does not belong to its key"),
        (LEAF.certificate_pem, key_as(serialization.PrivateFormat.PKCS8, PASSWORD), "encrypted"),
        (LEAF.certificate_pem, key_as(serialization.PrivateFormat.TraditionalOpenSSL, PASSWORD), "encrypted"),
    ],
)
def test_unusable_pem_says_why(certificate, key, message):
    with pytest.raises(CertificateError, match=message):
        KeyPair.parse(certificate, key, "f")


def rotation():
    states = [Trust.new("ca", NOW).completed(WANTED, NOW)]
    for _ in Step:
        states.append(states[-1].advanced(NOW))
    return states


def connect(tmp_path, server, client):
    return handshake(
        tmp_path, server.leaves["server"], server.bundle_pem, client.leaves["client"], client.bundle_pem
    )


def test_parties_one_step_apart_trust_each_other_throughout_a_rotation(tmp_path):
    states = rotation()
    assert [state.next_step for state in states] == [Step.TRUST, Step.SWITCH, Step.RETIRE, Step.TRUST]
    for earlier, later in itertools.pairwise(states):
        for variant in (later, later.renewed(NOW)):
            assert (
                connect(tmp_path, earlier, variant)
                == connect(tmp_path, variant, earlier)
                == {"commonName": "client"}
            )


def test_a_rotation_ends_trust_in_the_old_ca(tmp_path):
    first, *_, last = rotation()
    assert len(parse_certificates(last.bundle_pem, "bundle")) == 1
    with pytest.raises(ssl.SSLCertVerificationError):
        handshake(tmp_path, last.leaves["server"], last.bundle_pem, first.leaves["client"], last.bundle_pem)


def test_a_switch_that_was_cut_short_is_repeated_before_the_old_ca_goes():
    _, trusting, switched, _ = rotation()
    half = Trust(
        switched.authorities, {"server": switched.leaves["server"], "client": trusting.leaves["client"]}
    )
    assert half.next_step is Step.SWITCH


def test_only_leaves_near_their_end_are_replaced_unasked():
    trust = rotation()[0]
    assert trust.completed(WANTED, NOW + timedelta(days=200)).leaves == trust.leaves
    later = trust.completed(WANTED, NOW + timedelta(days=300))
    assert all(later.leaves[name].key_pem != trust.leaves[name].key_pem for name in WANTED)
    assert later.authorities == trust.authorities
