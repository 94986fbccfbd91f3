"""Finds out who asks: the user that the front proxy names, a client certificate's, or a token's."""

import asyncio
import hashlib
import logging
import time
from collections.abc import Callable

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from vnodeslice_certs import CertificateError
from vnodeslice_server.endpoints.call import ANONYMOUS, Call, User
from vnodeslice_server.filters.client_certificates import PEER_STATE_KEY, Peer, Trust
from vnodeslice_server.filters.cluster import Cluster, Json
from vnodeslice_server.filters.review_cache import Verdicts
from vnodeslice_server.machinery import errors

log = logging.getLogger(__name__)

_CONFIG_MAP = "extension-apiserver-authentication"
_AUTHENTICATED = "system:authenticated"
_MAX_OPEN_REVIEWS = 32
"""Anyone can send a token, and flow control comes only after this."""


class Authenticator:
    def __init__(self, cluster: Cluster, trust_changed: Callable[[Trust], None]) -> None:
        self.trust = Trust()
        self.loaded = asyncio.Event()
        self._cluster = cluster
        self._trust_changed = trust_changed
        self._tokens: Verdicts[bytes, User | None] = Verdicts(_MAX_OPEN_REVIEWS)

    async def run(self) -> None:
        selector = {"fieldSelector": f"metadata.name={_CONFIG_MAP}"}
        await self._cluster.follow("/api/v1/namespaces/kube-system/configmaps", selector, self._reload)

    async def authenticate(self, peer: Peer | None, headers: Headers) -> User:
        user = self.trust.user(peer, headers, time.time()) if peer else None
        scheme, _, token = headers.get("authorization", "").strip().partition(" ")
        if user is None and scheme.lower() == "bearer" and token:
            user = await self._tokens.get(
                hashlib.sha256(token.encode()).digest(), lambda: self._review(token)
            )
        if user is None:
            if peer or scheme:
                raise errors.unauthorized()
            return ANONYMOUS
        if user.name == ANONYMOUS.name or {_AUTHENTICATED, *ANONYMOUS.groups} & set(user.groups):
            return user
        return user._replace(groups=(*user.groups, _AUTHENTICATED))

    async def _review(self, token: str) -> User | None:
        status = await self._cluster.review("authentication.k8s.io", "TokenReview", {"token": token})
        if not status.get("authenticated"):
            return None
        user = status["user"]
        extra = tuple(sorted((key, tuple(values)) for key, values in user.get("extra", {}).items()))
        return User(user["username"], tuple(user.get("groups", ())), user.get("uid", ""), extra)

    def _reload(self, config_maps: list[Json]) -> None:
        """A ConfigMap that is missing or unreadable changes nothing: kube-apiserver writes it again."""
        try:
            if not config_maps:
                raise ValueError("it does not exist")
            trust = Trust.parse(config_maps[0].get("data", {}))
        except (CertificateError, ValueError) as error:
            log.error("cannot use the ConfigMap kube-system/%s: %s", _CONFIG_MAP, error)
            return
        if trust != self.trust:
            if not trust.proxy_authorities:
                log.error(
                    "the cluster names no front-proxy CA: "
                    "start kube-apiserver with --requestheader-client-ca-file"
                )
            elif not trust.proxy_names and trust.proxy_authorities & trust.client_authorities:
                log.error(
                    "one CA signs both clients and the front proxy, so no proxied request is believed: "
                    "start kube-apiserver with --requestheader-allowed-names"
                )
            self.trust = trust
            self._trust_changed(trust)
        self.loaded.set()


class Authentication:
    def __init__(self, app: ASGIApp, authenticator: Authenticator) -> None:
        self._app = app
        self._authenticator = authenticator

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        peer = scope["state"].get(PEER_STATE_KEY)
        Call.of(scope).user = await self._authenticator.authenticate(peer, Headers(scope=scope))
        await self._app(scope, receive, send)
