"""Gets credentials from an exec plugin, by the ExecCredential protocol of client.authentication.k8s.io."""

import base64
import json
import math
import os
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

import msgspec

from vnodeslice._kube import documents, plugin_process
from vnodeslice._kube.errors import ConfigurationError, printable
from vnodeslice._kube.kubeconfig import Cluster, Exec

_KIND = "ExecCredential"
_FIRST_RUN_SECONDS = 900.0  # Someone may have to sign in with a browser.
_LATER_RUN_SECONDS = 120.0
_GO_ZERO_TIME = datetime(1, 1, 1, tzinfo=UTC)


@dataclass(frozen=True)
class Issued:
    """Credentials from a plugin or an auth provider. `renew_at` is a monotonic time."""

    token: str = field(default="", repr=False)
    certificate: bytes | None = None
    key: bytes | None = field(default=None, repr=False)
    renew_at: float = math.inf


class _Status(msgspec.Struct, rename="camel"):
    token: str | None = None
    client_certificate_data: str | None = None
    client_key_data: str | None = None
    expiration_timestamp: str | None = None


class _ExecCredential(msgspec.Struct, rename="camel"):
    api_version: str = ""
    kind: str = _KIND
    status: _Status | None = None


def cluster_info(cluster: Cluster, authority: bytes | None) -> dict[str, Any]:
    """Return the `spec.cluster` of KUBERNETES_EXEC_INFO."""
    fields = {
        "server": cluster.server,
        "tls-server-name": cluster.tls_server_name,
        "insecure-skip-tls-verify": cluster.insecure_skip_tls_verify,
        "certificate-authority-data": base64.b64encode(authority or b"").decode(),
        "proxy-url": cluster.proxy_url,
        "disable-compression": cluster.disable_compression,
    }
    return {name: value for name, value in fields.items() if value} | {"config": cluster.exec_config}


def run(plugin: Exec, cluster: dict[str, Any], *, first: bool, cancelled: Callable[[], bool]) -> Issued:
    name = f"the credential plugin {plugin.command!r}"
    interactive = plugin.interactive_mode != "Never" and os.isatty(0)
    if plugin.interactive_mode == "Always" and not interactive:
        raise ConfigurationError(f"{name} has interactiveMode: Always, but standard input is not a terminal")
    spec = ({"cluster": cluster} if plugin.provide_cluster_info else {}) | {"interactive": interactive}
    info = {"kind": _KIND, "apiVersion": plugin.api_version, "spec": spec}
    env = os.environ | {each.name: each.value or "" for each in plugin.env}
    # Shell scripts match this text with patterns, so it has no spaces, like Go's.
    env["KUBERNETES_EXEC_INFO"] = json.dumps(info, separators=(",", ":"), ensure_ascii=False) + "\n"
    executable = shutil.which(plugin.command) or shutil.which(plugin.command, path=env.get("PATH"))
    if executable is None:
        hint = f". {' '.join(plugin.install_hint.split())}" if plugin.install_hint else ""
        raise ConfigurationError(printable(f"{name} was not found, or is not executable{hint}"))
    output = plugin_process.run(
        executable,
        [plugin.command, *(each or "" for each in plugin.args)],
        env,
        interactive=interactive,
        timeout=_FIRST_RUN_SECONDS if first or interactive else _LATER_RUN_SECONDS,
        cancelled=cancelled,
    )
    return _parse(output, plugin.api_version, name)


def _parse(output: bytes, api_version: str, name: str) -> Issued:
    source = f"the output of {name}"
    try:
        answer = msgspec.convert(documents.parse(documents.to_text(output, source), source), _ExecCredential)
    except msgspec.ValidationError as error:
        raise ConfigurationError(f"{source} is not an {_KIND}: {error}") from None
    if (answer.kind, answer.api_version) != (_KIND, api_version):
        raise ConfigurationError(
            f"{source} has kind {answer.kind!r} and apiVersion {answer.api_version!r}, "
            f"but the kubeconfig asks for an {_KIND} of {api_version!r}"
        )
    status = answer.status or _Status()
    certificate, key = status.client_certificate_data, status.client_key_data
    if bool(certificate) != bool(key):
        raise ConfigurationError(f"{source} has only one of clientCertificateData and clientKeyData")
    if not (status.token or certificate):
        raise ConfigurationError(f"{source} has neither a status.token nor a status.clientCertificateData")
    try:
        expiry = datetime.fromisoformat(status.expiration_timestamp or _GO_ZERO_TIME.isoformat())
        left = math.inf if expiry == _GO_ZERO_TIME else expiry.timestamp() - time.time()
    except ValueError:
        raise ConfigurationError(f"{source} has an expirationTimestamp that is not in RFC 3339") from None
    return Issued(
        status.token or "",
        certificate.encode() if certificate else None,
        key.encode() if key else None,
        renew_at=time.monotonic() + max(1.0, left * 0.8),
    )
