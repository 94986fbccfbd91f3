"""Authenticates client certificates against the cluster's client CA and front-proxy CA. It does no I/O.

TLS has already verified that a peer's chain ends in one of the two CA bundles. For each request, this module
decides which bundle that is, and therefore whether the peer is the front proxy and may name another user.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple
from urllib.parse import unquote

from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from cryptography.x509.oid import NameOID
from starlette.datastructures import Headers

from vnodeslice_certs import encode_certificates, parse_certificates
from vnodeslice_server.endpoints.request_context import User

PEER_STATE_KEY = "vnodeslice.peer"

_Identity = tuple[bytes, bytes]


def _identity(certificate: x509.Certificate) -> _Identity:
    """Return the subject and the public key, which stay the same when a CA's certificate is renewed."""
    key = certificate.public_key().public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)
    return certificate.subject.public_bytes(), key


class Peer(NamedTuple):
    """The verified client certificate of a connection."""

    name: str
    organizations: tuple[str, ...]
    chain: tuple[_Identity, ...]
    expires: float

    @classmethod
    def of(cls, verified_chain: Sequence[x509.Certificate]) -> "Peer":
        subject = verified_chain[0].subject
        names = [str(attribute.value) for attribute in subject.get_attributes_for_oid(NameOID.COMMON_NAME)]
        return cls(
            names[-1] if names else "",
            tuple(
                str(attribute.value)
                for attribute in subject.get_attributes_for_oid(NameOID.ORGANIZATION_NAME)
            ),
            tuple(map(_identity, verified_chain)),
            min(certificate.not_valid_after_utc for certificate in verified_chain).timestamp(),
        )


@dataclass(frozen=True)
class ClusterAuthenticationInfo:
    """The contents of the ConfigMap kube-system/extension-apiserver-authentication."""

    bundle: str = ""
    """The client CAs and the front-proxy CAs together, for the TLS context."""
    client_authorities: frozenset[_Identity] = frozenset()
    proxy_authorities: frozenset[_Identity] = frozenset()
    proxy_names: tuple[str, ...] = ()
    username_headers: tuple[str, ...] = ()
    uid_headers: tuple[str, ...] = ()
    group_headers: tuple[str, ...] = ()
    extra_prefixes: tuple[str, ...] = ()
    expiries: Mapping[str, float] = field(default_factory=dict)
    """When the last CA of each bundle expires."""

    @classmethod
    def parse(cls, data: Mapping[str, str]) -> "ClusterAuthenticationInfo":
        """Parse the ConfigMap's data. Raises CertificateError or ValueError if it is invalid."""

        def authorities(key: str) -> list[x509.Certificate]:
            return parse_certificates(data[key].encode(), key) if data.get(key) else []

        def strings(key: str) -> tuple[str, ...]:
            value = json.loads(data.get(f"requestheader-{key}") or "[]") or []
            if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
                raise ValueError(f"requestheader-{key} is not a JSON list of strings")
            return tuple(value)

        clients, proxies = authorities("client-ca-file"), authorities("requestheader-client-ca-file")
        return cls(
            encode_certificates(clients + proxies).decode(),
            frozenset(map(_identity, clients)),
            frozenset(map(_identity, proxies)),
            strings("allowed-names"),
            strings("username-headers"),
            strings("uid-headers"),
            strings("group-headers"),
            tuple(prefix.lower() for prefix in strings("extra-headers-prefix")),
            {
                name: max(certificate.not_valid_after_utc for certificate in bundle).timestamp()
                for name, bundle in (("client-ca", clients), ("front-proxy-ca", proxies))
                if bundle
            },
        )

    def authenticate(self, peer: Peer, headers: Headers, now: float) -> User | None:
        """Return the peer's user, or the one that the front proxy names. None if the peer is not trusted."""
        known = self.client_authorities | self.proxy_authorities
        authority = next((identity for identity in peer.chain if identity in known), None)
        if authority is None or now > peer.expires:
            return None
        if self._is_front_proxy(peer, authority) and (user := self._user_from_headers(headers)):
            return user
        if authority in self.client_authorities and peer.name:
            return User(peer.name, peer.organizations)
        return None

    def _is_front_proxy(self, peer: Peer, authority: _Identity) -> bool:
        if authority not in self.proxy_authorities:
            return False
        # If one CA signs both clients and the front proxy, only the allowed names can tell them apart.
        return peer.name in self.proxy_names if self.proxy_names else authority not in self.client_authorities

    def _user_from_headers(self, headers: Headers) -> User | None:
        def values(names: Sequence[str]) -> list[str]:
            return [_text(value) for name in names for value in headers.getlist(name) if value]

        if not (names := values(self.username_headers)):
            return None
        extra: dict[str, tuple[str, ...]] = {}
        for header, value in headers.items():
            for prefix in self.extra_prefixes:
                if header.startswith(prefix):
                    key = unquote(header.removeprefix(prefix))
                    extra[key] = (*extra.get(key, ()), _text(value))
        uid = next(iter(values(self.uid_headers)), "")
        return User(
            names[0], tuple(values(self.group_headers)), uid, tuple(sorted(extra.items())), proxied=True
        )


def _text(header_value: str) -> str:
    """Go sends user names as UTF-8, but Starlette decodes headers as Latin-1."""
    return header_value.encode("latin-1").decode(errors="replace")
