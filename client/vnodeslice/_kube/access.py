"""Turns a cluster and a user into what a request needs, with the precedence that client-go gives them."""

import os
import posixpath
import re
import ssl
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from urllib.parse import quote

from yarl import URL

from vnodeslice._kube import exec_plugin, proxy
from vnodeslice._kube.auth_provider import TokenSource, basic
from vnodeslice._kube.documents import read_field, read_text
from vnodeslice._kube.errors import ConfigurationError
from vnodeslice._kube.exec_plugin import Issued
from vnodeslice._kube.kubeconfig import Cluster, Selection, User
from vnodeslice._kube.tls import TlsConfig

_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")
_LEGAL_IN_HEADER_NAMES = "!#$&'*+^`|"


@dataclass(frozen=True)
class Access:
    """Everything that a request needs, as of the last time that the credentials were read."""

    server: str
    namespace: str
    headers: tuple[tuple[str, str], ...] = field(repr=False)
    tls: ssl.SSLContext
    tls_config: TlsConfig = field(repr=False)
    proxy: str | None = field(repr=False)
    reread_at: float

    @property
    def server_name(self) -> str | None:
        return self.tls_config.server_name

    def has_credentials_of(self, other: "Access") -> bool:
        return (self.headers, self.tls_config) == (other.headers, other.tls_config)


class AccessBuilder:
    """It remembers what plugins have issued, so that reading the files again does not run them again.

    Only one thread may use it at a time.
    """

    def __init__(self, warn: Callable[[str], None], cancelled: Callable[[], bool], *, in_pod: bool) -> None:
        self._warn = warn
        self._cancelled = cancelled
        self._direct = in_pod  # Whether the server is known to be reachable without a proxy.
        self._last: Access | None = None
        self._issued: tuple[object, Issued] | None = None
        self._token_source: TokenSource | None = None
        self._token_file_read = ""

    def build(self, selection: Selection, lifetime: float, *, refused: bool) -> Access:
        """With `refused`, the server has answered 401, so a plugin's credentials are not used again."""
        cluster, user, last = selection.cluster, selection.user, self._last
        url = _parse_server(cluster.server)
        server = str(url.with_user(None)).rstrip("/")
        if last is not None and server != last.server:
            raise ConfigurationError(f"they now name another cluster, {server}")
        if refused:
            self._issued = None
        impersonation = _impersonation(user)
        through = self._proxy(cluster, url, refused)
        if "://" not in cluster.server and (unused := _credential_fields(user)):
            self._warn(f"the server has no https://, so it is plain HTTP and the user's {unused} is not used")
            user = User()
        authorization = self._authorization(user)
        tls = self._tls(cluster, user) if url.scheme == "https" else TlsConfig()
        issued = self._issue(cluster, user, authorization, tls)
        if issued.token:
            authorization = f"Bearer {_header_value('token', issued.token)}"
        if issued.certificate:
            tls = replace(tls, certificate=issued.certificate, key=issued.key)
        if url.scheme == "http":
            if issued.certificate or user.client_certificate or user.client_certificate_data:
                self._warn("the server is plain HTTP, so the client-certificate is not used")
            if authorization and not proxy.is_loopback(url):
                self._warn(
                    "the server is plain HTTP, so credentials are sent unencrypted; kubectl sends none"
                )
        renew_at = min(time.monotonic() + lifetime, issued.renew_at)
        if url.user or url.password:
            authorization = basic(url.user or "", url.password or "")
        headers = [("Authorization", authorization)] if authorization else []
        # Pooled connections are tied to their TLS context.
        context = last.tls if last is not None and last.tls_config == tls else tls.context()
        self._last = Access(
            server, selection.namespace, (*headers, *impersonation), context, tls, through, renew_at
        )
        return self._last

    def _proxy(self, cluster: Cluster, server: URL, refused: bool) -> str | None:
        if cluster.proxy_url:
            return proxy.parse_proxy(cluster.proxy_url, "the cluster's proxy-url")
        if self._direct:
            return None
        if refused and self._last is not None:  # The server has answered, so the route works.
            return self._last.proxy
        try:
            through = proxy.from_environment(server, os.environ)
        except ConfigurationError as error:
            self._warn(f"connecting directly, because {error}")
            return None
        # A program may set the variables for its other traffic, with a proxy that cannot reach the cluster.
        self._direct = through is None or proxy.accepts_connections(server)
        if through is not None and self._direct:
            self._warn(f"{server.scheme.upper()}_PROXY is not used, as the server accepts direct connections")
        return None if self._direct else through

    def _authorization(self, user: User) -> str:
        token = user.token
        if user.token_file:
            try:
                if not (token := read_text(user.token_file).strip()):
                    raise ConfigurationError(f"the token file {user.token_file!r} is empty")
                self._token_file_read = user.token_file
            except ConfigurationError as error:
                if not user.token or user.token_file == self._token_file_read:
                    raise
                self._warn(f"the user's token is used instead of its tokenFile: {error}")
                token = user.token
        if token and user.username:
            self._warn("the user has a token, so its username and password are not used")
        if token:
            return f"Bearer {_header_value('token', token)}"
        return basic(user.username, user.password) if user.username else ""

    def _tls(self, cluster: Cluster, user: User) -> TlsConfig:
        def read(name: str, path: str, data: str) -> bytes | None:
            if path and data:
                self._warn(f"{name}-data is set, so {name} is not used")
            return read_field(name, path, data)

        authority = read(
            "certificate-authority", cluster.certificate_authority, cluster.certificate_authority_data
        )
        if authority is not None and cluster.insecure_skip_tls_verify:
            self._warn("insecure-skip-tls-verify is set, so certificate-authority is not used")
        certificate = read("client-certificate", user.client_certificate, user.client_certificate_data)
        key = None
        if certificate is not None:
            key = read("client-key", user.client_key, user.client_key_data)
        elif user.client_key or user.client_key_data:
            self._warn("the user has no client-certificate, so its client-key is not used")
        verify = not cluster.insecure_skip_tls_verify
        return TlsConfig(authority, certificate, key, verify, cluster.tls_server_name or None)

    def _issue(self, cluster: Cluster, user: User, authorization: str, tls: TlsConfig) -> Issued:
        plugin, provider = user.exec, user.auth_provider
        if plugin is not None and provider is not None:
            raise ConfigurationError("the user has both exec and auth-provider; remove one")
        if (plugin and (authorization or tls.certificate is not None)) or (provider and authorization):
            self._warn(
                f"the user has other credentials, so {'exec' if plugin else 'auth-provider'} is not used"
            )
            return Issued()
        info = exec_plugin.cluster_info(cluster, tls.authority)
        inputs = (plugin, provider, info)
        if self._issued and self._issued[0] == inputs and time.monotonic() < self._issued[1].renew_at:
            return self._issued[1]
        if plugin is not None:
            issued = exec_plugin.run(plugin, info, first=self._last is None, cancelled=self._cancelled)
            # An answer that cannot be used must not be remembered.
            _header_value("token", issued.token)
            if issued.certificate:
                TlsConfig(None, issued.certificate, issued.key, verify=False).context()
        elif provider is not None:
            if self._token_source is None or self._token_source.provider != provider:
                self._token_source = TokenSource(provider)
            issued = self._token_source.issue()
        else:
            issued = Issued()
        self._issued = inputs, issued
        return issued


def _parse_server(server: str) -> URL:
    """Like kubectl, take a server without a scheme for plain HTTP, keep a path prefix and drop a query."""
    server = server.strip()
    try:
        url = URL(server if "://" in server else f"http://{server}")
        if url.scheme in ("https", "http") and url.host and url.port and ("://" in server or url.path == "/"):
            return url.with_path(posixpath.normpath(f"/{url.raw_path.lstrip('/')}"), encoded=True)
    except ValueError:
        pass
    raise ConfigurationError("the cluster's server must be like https://host:6443")


def _credential_fields(user: User) -> str:
    fields = {
        "token": user.token,
        "tokenFile": user.token_file,
        "username": user.username,
        "client-certificate": user.client_certificate or user.client_certificate_data,
        "exec": user.exec,
        "auth-provider": user.auth_provider,
    }
    return " or ".join(name for name, value in fields.items() if value)


def _impersonation(user: User) -> list[tuple[str, str]]:
    if not user.as_user:
        if user.as_uid or user.as_groups or user.as_user_extra:
            raise ConfigurationError("the user has as-uid, as-groups or as-user-extra, which need `as` too")
        return []
    headers = [("Impersonate-User", _header_value("as", user.as_user))]
    if user.as_uid:
        headers.append(("Impersonate-Uid", _header_value("as-uid", user.as_uid)))
    headers += [("Impersonate-Group", _header_value("as-groups", group)) for group in user.as_groups]
    for key, values in user.as_user_extra.items():
        # The server ignores case, and aiohttp keeps only one of two names that differ in case alone.
        name = f"Impersonate-Extra-{quote(key, safe=_LEGAL_IN_HEADER_NAMES).lower()}"
        headers += [(name, _header_value("as-user-extra", value)) for value in values or ()]
    return headers


def _header_value(name: str, value: str) -> str:
    value = value.strip(" \t\r\n")
    if _CONTROL_CHARACTER.search(value):
        raise ConfigurationError(f"the user's `{name}` holds a line break or another control character")
    return value
