"""Gets tokens from a kubeconfig's `auth-provider`, which exec plugins have superseded."""

import base64
import json
import logging
import time
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.parse import quote_plus, urlencode
from urllib.request import Request, urlopen

from vnodeslice._kube.documents import read_field
from vnodeslice._kube.errors import ConfigurationError, printable
from vnodeslice._kube.exec_plugin import Issued
from vnodeslice._kube.kubeconfig import AuthProvider
from vnodeslice._kube.tls import TlsConfig

log = logging.getLogger("vnodeslice")

_TIMEOUT_SECONDS = 10.0
_EXPIRY_MARGIN_SECONDS = 10.0
_GCP_SECONDS = 60.0


class TokenSource:
    """It keeps refreshed tokens in memory, and never writes to the kubeconfig."""

    def __init__(self, provider: AuthProvider) -> None:
        if provider.name not in ("oidc", "gcp"):
            raise ConfigurationError(
                f"the auth-provider {provider.name!r} is not supported; use its vendor's exec plugin"
            )
        self.provider = provider
        self._config = {name: value for name, value in provider.config.items() if value}

    def issue(self) -> Issued:
        return self._gcp() if self.provider.name == "gcp" else self._oidc()

    def _gcp(self) -> Issued:
        from kubernetes.client import Configuration  # This package is slow to import.
        from kubernetes.config.kube_config import KubeConfigLoader

        config = {
            "contexts": [{"name": "gcp", "context": {"cluster": "gcp", "user": "gcp"}}],
            "clusters": [{"name": "gcp", "cluster": {}}],
            "users": [{"name": "gcp", "user": {"auth-provider": {"name": "gcp", "config": self._config}}}],
        }
        loader: Any = KubeConfigLoader
        try:
            loader(config, "gcp").load_and_set(Configuration())
        except Exception as error:
            raise ConfigurationError(printable(f"the auth-provider 'gcp' failed: {error}")) from None
        return Issued(self._config["access-token"], renew_at=time.monotonic() + _GCP_SECONDS)

    def _oidc(self) -> Issued:
        if self._seconds_left() <= 0:
            for name in ("refresh-token", "idp-issuer-url", "client-id"):
                if name not in self._config:
                    raise ConfigurationError(f"the auth-provider 'oidc' has no valid id-token, and no {name}")
            try:
                self._refresh()
            except (OSError, HTTPException, ValueError, LookupError, TypeError) as error:
                why = f"its answer has no {error}" if isinstance(error, KeyError) else str(error)
                issuer = self._config["idp-issuer-url"]
                raise ConfigurationError(
                    printable(f"cannot refresh the id-token at {issuer}: {why}")
                ) from None
        return Issued(self._config["id-token"], renew_at=time.monotonic() + max(1.0, self._seconds_left()))

    def _seconds_left(self) -> float:
        if "id-token" not in self._config:
            return 0
        try:
            _, payload, _ = self._config["id-token"].split(".")
            expiry = float(json.loads(base64.urlsafe_b64decode(payload + "==")).get("exp", "inf"))
        except (ValueError, TypeError, AttributeError):
            raise ConfigurationError("the id-token of the auth-provider 'oidc' is not a JWT") from None
        return expiry - _EXPIRY_MARGIN_SECONDS - time.time()

    def _refresh(self) -> None:
        config, name = self._config, "idp-certificate-authority"
        tls = TlsConfig(read_field(name, config.get(name, ""), config.get(f"{name}-data", ""))).context()

        def fetch(url: str, form: dict[str, str] | None = None, authorization: str = "") -> Any:
            request = Request(url, urlencode(form).encode() if form else None)
            if authorization:
                request.add_unredirected_header("Authorization", authorization)
            with urlopen(request, timeout=_TIMEOUT_SECONDS, context=tls) as response:
                return json.load(response)

        discovery = fetch(f"{config['idp-issuer-url'].removesuffix('/')}/.well-known/openid-configuration")
        form = {"grant_type": "refresh_token", "refresh_token": config["refresh-token"]}
        client = {"client_id": config["client-id"], "client_secret": config.get("client-secret", "")}
        try:
            answer = fetch(discovery["token_endpoint"], form, basic(*map(quote_plus, client.values())))
        except HTTPError:  # OAuth 2 lets a provider ask for the client's credentials in the form instead.
            answer = fetch(discovery["token_endpoint"], form | {k: v for k, v in client.items() if v})
        config["id-token"] = str(answer["id_token"])
        if (replaced := answer.get("refresh_token")) and replaced != config["refresh-token"]:
            if config["refresh-token"] == self.provider.config["refresh-token"]:
                log.warning(
                    "The OIDC provider replaced the refresh-token, and the new one is not saved. "
                    "The one in the kubeconfig may stop working; an exec plugin avoids that"
                )
            config["refresh-token"] = str(replaced)


def basic(username: str, password: str) -> str:
    """Return the Authorization header for basic authentication."""
    return f"Basic {base64.b64encode(f'{username}:{password}'.encode()).decode()}"
