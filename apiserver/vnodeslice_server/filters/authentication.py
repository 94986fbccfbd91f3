"""Authenticates a request by the front proxy's headers, a client certificate, or a bearer token."""

import asyncio
import hashlib
import logging
import time
from collections.abc import Callable

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from vnodeslice_certs import CertificateError
from vnodeslice_server.endpoints.request_context import ANONYMOUS, Call, User
from vnodeslice_server.filters.client_certificates import PEER_STATE_KEY, ClusterAuthenticationInfo, Peer
from vnodeslice_server.filters.kube_api import Json, KubeApiClient
from vnodeslice_server.filters.review_cache import ReviewCache
from vnodeslice_server.machinery import errors

log = logging.getLogger(__name__)

_CONFIG_MAP = "extension-apiserver-authentication"
_AUTHENTICATED = "system:authenticated"
_BUILT_IN_GROUPS = frozenset({_AUTHENTICATED, *ANONYMOUS.groups})
_MAX_REVIEWS_IN_FLIGHT = 32
"""TokenReviews need their own limit: anyone can send a token, and flow control runs after authentication."""


class Authenticator:
    def __init__(
        self, kube_api: KubeApiClient, on_change: Callable[[ClusterAuthenticationInfo], None]
    ) -> None:
        self.info = ClusterAuthenticationInfo()
        self.loaded = asyncio.Event()
        self._kube_api = kube_api
        self._on_change = on_change
        self._tokens: ReviewCache[bytes, User | None] = ReviewCache(_MAX_REVIEWS_IN_FLIGHT)

    async def run(self) -> None:
        selector = {"fieldSelector": f"metadata.name={_CONFIG_MAP}"}
        await self._kube_api.follow("/api/v1/namespaces/kube-system/configmaps", selector, self._reload)

    async def authenticate(self, peer: Peer | None, headers: Headers) -> User:
        user = self.info.authenticate(peer, headers, time.time()) if peer else None
        if user is None:
            scheme, _, token = headers.get("authorization", "").strip().partition(" ")
            if not peer and not scheme:
                return ANONYMOUS
            if scheme.lower() == "bearer" and token:
                key = hashlib.sha256(token.encode()).digest()
                user = await self._tokens.get(key, lambda: self._review(token))
        if user is None:
            raise errors.unauthorized()
        if user.name == ANONYMOUS.name or not _BUILT_IN_GROUPS.isdisjoint(user.groups):
            return user
        return user._replace(groups=(*user.groups, _AUTHENTICATED))

    async def _review(self, token: str) -> User | None:
        status = await self._kube_api.review("authentication.k8s.io", "TokenReview", {"token": token})
        if not status.get("authenticated"):
            return None
        user = status["user"]
        extra = tuple(sorted((key, tuple(values)) for key, values in user.get("extra", {}).items()))
        return User(user["username"], tuple(user.get("groups", ())), user.get("uid", ""), extra)

    def _reload(self, config_maps: list[Json]) -> None:
        """Keep the old settings if the ConfigMap is missing or invalid. kube-apiserver will rewrite it."""
        try:
            if not config_maps:
                raise ValueError("it does not exist")
            info = ClusterAuthenticationInfo.parse(config_maps[0].get("data", {}))
        except (CertificateError, ValueError) as error:
            log.error("cannot use the ConfigMap kube-system/%s: %s", _CONFIG_MAP, error)
            return
        if info != self.info:
            if not info.proxy_authorities:
                log.error(
                    "the cluster names no front-proxy CA: "
                    "start kube-apiserver with --requestheader-client-ca-file"
                )
            elif not info.proxy_names and info.proxy_authorities & info.client_authorities:
                log.error(
                    "one CA signs both clients and the front proxy, so no proxied request is trusted: "
                    "start kube-apiserver with --requestheader-allowed-names"
                )
            self.info = info
            self._on_change(info)
        self.loaded.set()


class Authentication:
    def __init__(self, app: ASGIApp, authenticator: Authenticator) -> None:
        self._app = app
        self._authenticator = authenticator

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        peer = scope["state"].get(PEER_STATE_KEY)
        Call.of(scope).user = await self._authenticator.authenticate(peer, Headers(scope=scope))
        await self._app(scope, receive, send)
