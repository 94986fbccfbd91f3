"""Tests the steps that replace a CA or its leaves."""

import itertools
import ssl
from datetime import timedelta

import pytest

from tests.unit.certs.helpers import NOW, handshake
from vnodeslice_certs import (
    CertificateSet,
    Leaf,
    Step,
    parse_certificates,
)

WANTED = {"server": Leaf("server", ["a.example"]), "client": Leaf("client", client=True)}


def rotation():
    states = [CertificateSet.new("ca", NOW).completed(WANTED, NOW)]
    for _ in Step:
        states.append(states[-1].advanced(NOW))
    return states


def connect(tmp_path, server, client):
    return handshake(
        tmp_path, server.leaves["server"], server.bundle_pem, client.leaves["client"], client.bundle_pem
    )


def test_peers_one_step_apart_trust_each_other_throughout_a_rotation(tmp_path):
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


def test_an_interrupted_switch_is_repeated_before_the_old_ca_is_retired():
    _, trusting, switched, _ = rotation()
    half = CertificateSet(
        switched.authorities, {"server": switched.leaves["server"], "client": trusting.leaves["client"]}
    )
    assert half.next_step is Step.SWITCH


def test_only_leaves_that_expire_soon_are_reissued_automatically():
    cert_set = rotation()[0]
    assert cert_set.completed(WANTED, NOW + timedelta(days=200)).leaves == cert_set.leaves
    later = cert_set.completed(WANTED, NOW + timedelta(days=300))
    assert all(later.leaves[name].key_pem != cert_set.leaves[name].key_pem for name in WANTED)
    assert later.authorities == cert_set.authorities
