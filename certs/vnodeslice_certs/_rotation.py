"""Rotates a CA and its leaf certificates without interrupting TLS. This module does no I/O.

A CA is replaced in three steps, and each step must reach every peer before the next begins. Two peers are
therefore never more than one step apart, and each accepts the certificate that the other presents.
"""

import enum
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime

from cryptography import x509

from vnodeslice_certs._inspecting import describe, is_signed_by
from vnodeslice_certs._issuing import BACKDATE, issue, new_authority
from vnodeslice_certs._pem import (
    CertificateError,
    KeyPair,
    encode_certificates,
    parse_certificates,
    parse_keys,
)


class Step(enum.Enum):
    TRUST = "trust a new CA beside the old"
    SWITCH = "sign the certificates with the new CA"
    RETIRE = "stop trusting the old CA"


@dataclass(frozen=True)
class Leaf:
    """The desired contents of a leaf certificate."""

    common_name: str
    hosts: Sequence[str] = ()
    client: bool = False


@dataclass(frozen=True)
class CertificateSet:
    """A CA and the leaves that it has signed. During a rotation there are two CAs, the older one first."""

    authorities: tuple[KeyPair, ...]
    leaves: Mapping[str, KeyPair]

    @classmethod
    def new(cls, name: str, now: datetime) -> "CertificateSet":
        return cls((_authority(name, now),), {})

    @classmethod
    def parse(
        cls, bundle: bytes, keys: bytes, leaves: Mapping[str, KeyPair], source: str
    ) -> "CertificateSet":
        """Parse the output of `bundle_pem` and `keys_pem`. A key with no certificate is ignored."""
        private = parse_keys(keys, f"the key of {source}")
        authorities = []
        for certificate in parse_certificates(bundle, source):
            key = next((key for key in private if key.public_key() == certificate.public_key()), None)
            if key is None:
                raise CertificateError(
                    f"{source} holds {certificate.subject.rfc4514_string()!r}, whose key is missing"
                )
            authorities.append(KeyPair(certificate, key))
        if len(authorities) > 2:
            raise CertificateError(f"{source} holds {len(authorities)} CAs, but a rotation uses at most two")
        return cls(tuple(authorities), leaves)

    @property
    def bundle_pem(self) -> bytes:
        """The CA bundle that every peer should trust."""
        return encode_certificates(authority.certificate for authority in self.authorities)

    @property
    def keys_pem(self) -> bytes:
        return b"".join(authority.key_pem for authority in self.authorities)

    @property
    def next_step(self) -> Step:
        if len(self.authorities) == 1:
            return Step.TRUST
        newer = self.authorities[1].certificate
        switched = all(is_signed_by(leaf.certificate, newer) for leaf in self.leaves.values())
        return Step.RETIRE if switched else Step.SWITCH

    @property
    def last_step_at(self) -> datetime | None:
        """The time of the latest step, or None if no rotation is in progress."""
        if self.next_step is Step.TRUST:
            return None
        made = [self.authorities[1], *(self.leaves.values() if self.next_step is Step.RETIRE else ())]
        return max(pair.certificate.not_valid_before_utc for pair in made) + BACKDATE

    def advanced(self, now: datetime) -> "CertificateSet":
        """Return the state after `next_step`."""
        match self.next_step:
            case Step.TRUST:
                name = describe(self.authorities[0].certificate).common_name.partition("@")[0]
                return replace(self, authorities=(*self.authorities, _authority(name, now)))
            case Step.SWITCH:
                return self._reissued(self.authorities[1], now)
            case Step.RETIRE:
                return replace(self, authorities=self.authorities[1:])

    def renewed(self, now: datetime) -> "CertificateSet":
        """Return a copy with every leaf reissued with the same names and a new key."""
        return self._reissued(self._signer, now)

    def completed(self, wanted: Mapping[str, Leaf], now: datetime) -> "CertificateSet":
        """Reissue leaves that are missing, untrusted or two thirds through their life, or lack a host."""
        leaves = dict(self.leaves)
        for name, leaf in wanted.items():
            if name not in leaves or not self._is_usable(leaves[name].certificate, leaf, now):
                leaves[name] = issue(
                    self._signer, leaf.common_name, hosts=leaf.hosts, client=leaf.client, now=now
                )
        return replace(self, leaves=leaves)

    @property
    def _signer(self) -> KeyPair:
        # Without a leaf signed by the newer CA, there is no evidence that every peer trusts that CA.
        return self.authorities[-1 if self.leaves and self.next_step is Step.RETIRE else 0]

    def _is_usable(self, certificate: x509.Certificate, leaf: Leaf, now: datetime) -> bool:
        start, end = certificate.not_valid_before_utc, certificate.not_valid_after_utc
        return (
            now < end - (end - start) / 3
            and set(leaf.hosts) <= set(describe(certificate).hosts)
            and any(is_signed_by(certificate, authority.certificate) for authority in self.authorities)
        )

    def _reissued(self, signer: KeyPair, now: datetime) -> "CertificateSet":
        leaves = {}
        for name, pair in self.leaves.items():
            old = describe(pair.certificate)
            leaves[name] = issue(
                signer,
                old.common_name,
                hosts=old.hosts,
                client=old.client,
                organizations=old.organizations,
                now=now,
            )
        return replace(self, leaves=leaves)


def _authority(name: str, now: datetime) -> KeyPair:
    # Two CAs in one bundle need different names, or some verifiers try only the first.
    return new_authority(f"{name[:40]}@{secrets.token_hex(4)}", now=now)
