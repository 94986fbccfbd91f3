"""The API server's address and the client's credentials, kept current as tokens and certificates rotate."""

import base64
import logging
import math
import os
import ssl
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import Any

from vnodeslice._kube import kubeconfig as kubeconfigs
from vnodeslice._kube.errors import ConfigurationError, printable
from vnodeslice._kube.kubeconfig import read_text

log = logging.getLogger("vnodeslice")

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_REREAD_SECONDS = 60.0
_RETRY_SECONDS = 5.0


@dataclass(frozen=True)
class Access:
    """Everything that a request needs, as of the last time that the credentials were read."""

    server: str
    namespace: str
    headers: tuple[tuple[str, str], ...] = field(repr=False)
    tls: ssl.SSLContext
    tls_inputs: tuple[object, ...] = field(repr=False)
    server_name: str | None
    proxy: str | None
    reread_at: float


class Credentials:
    """Credentials can be shared among threads and event loops. Only `load` blocks."""

    def __init__(self, read: Callable[[], Access]) -> None:
        self._read = read
        self._access = read()
        self._lock = threading.Lock()
        self._rereading: Future[Access] | None = None

    @classmethod
    def load(
        cls, kubeconfig: str | os.PathLike[str] | None = None, context: str | None = None
    ) -> "Credentials":
        """Load the given file, else `KUBECONFIG`, else the pod's service account, else `~/.kube/config`.

        Raises ConfigurationError.
        """
        if kubeconfig:
            paths = [Path(kubeconfig).expanduser()]
        elif listed := os.environ.get("KUBECONFIG"):
            named = [Path(path).expanduser() for path in listed.split(os.pathsep) if path]
            paths = [path for path in named if path.exists()]
            if not paths:
                raise ConfigurationError(f"KUBECONFIG names no file that exists: {listed!r}")
        elif context is None and os.environ.get("KUBERNETES_SERVICE_HOST"):
            return cls(_from_pod)
        else:
            paths = [Path("~/.kube/config").expanduser()]
            if not paths[0].exists():
                raise ConfigurationError(
                    "found no credentials: this is not a pod, KUBECONFIG is not set, "
                    "and there is no ~/.kube/config"
                )
        absolute = [path.absolute() for path in paths]
        return cls(lambda: _from_files(absolute, context))

    @property
    def namespace(self) -> str:
        """The context's or the pod's namespace, else `default`."""
        return self._access.namespace

    @property
    def server(self) -> str:
        return self._access.server

    def access(self) -> Access:
        """Return the current credentials. Old ones are refreshed in the background, so no heartbeat waits."""
        access = self._access
        if time.monotonic() >= access.reread_at:
            self.replace(access)
        return access

    def replace(self, old: Access) -> Future[Access]:
        """Read the credentials again, unless that has been done since `old` was handed out."""
        with self._lock:
            if self._rereading is not None and (not self._rereading.done() or self._access is not old):
                return self._rereading
            future: Future[Access] = Future()
            self._rereading = future
            # One waiter's cancellation then does not cancel the others.
            future.set_running_or_notify_cancel()
        threading.Thread(
            target=self._reread, args=(future,), name="vnodeslice-credentials", daemon=True
        ).start()
        return future

    def _reread(self, future: Future[Access]) -> None:
        old = self._access
        try:
            new = self._read()
            if new.server != old.server:
                raise ConfigurationError(f"they now name another cluster, {new.server}")
            # Pooled connections are tied to their TLS context.
            self._access = replace(new, tls=old.tls) if new.tls_inputs == old.tls_inputs else new
        except Exception as error:
            log.warning("Keeping the old credentials, as the new ones cannot be used: %s", error)
            self._access = replace(old, reread_at=time.monotonic() + _RETRY_SECONDS)
        future.set_result(self._access)


def _from_pod() -> Access:
    from kubernetes.client import Configuration
    from kubernetes.config import ConfigException
    from kubernetes.config.incluster_config import InClusterConfigLoader

    configuration = Configuration()
    loader: Any = InClusterConfigLoader
    try:
        loader(str(SERVICE_ACCOUNT / "token"), str(SERVICE_ACCOUNT / "ca.crt")).load_and_set(configuration)
    except (ConfigException, OSError) as error:
        raise ConfigurationError(
            f"cannot use the pod's service account: {error} Is automountServiceAccountToken false?"
        ) from None
    namespace = SERVICE_ACCOUNT / "namespace"
    name = read_text(namespace).strip() if namespace.exists() else "default"
    return _access(configuration, name, [], None, _REREAD_SECONDS)


def _from_files(paths: list[Path], context: str | None) -> Access:
    from kubernetes.client import Configuration
    from kubernetes.config.kube_config import KubeConfigLoader

    where = os.pathsep.join(map(str, paths))
    chosen = kubeconfigs.select(kubeconfigs.merge(paths), context, where)
    cluster, user = dict(chosen["cluster"]), dict(chosen["user"])
    if "tokenFile" in user:
        user["token"] = read_text(Path(user.pop("tokenFile"))).strip()
    lifetime = _REREAD_SECONDS
    if "exec" in user and "token" not in user:
        lifetime = _run_plugin(user, cluster, where)
    config = {
        "current-context": "chosen",
        "contexts": [{"name": "chosen", "context": {"cluster": "chosen", "user": "chosen"}}],
        "clusters": [{"name": "chosen", "cluster": cluster}],
        "users": [{"name": "chosen", "user": user}],
    }
    impersonation = [("Impersonate-User", str(user["as"]))] if "as" in user else []
    impersonation += [("Impersonate-Group", str(group)) for group in user.get("as-groups", [])]
    configuration = Configuration()
    loader: Any = KubeConfigLoader
    with tempfile.TemporaryDirectory() as folder:  # No private key stays on disk after this call.
        try:
            _write_out(cluster, "certificate-authority", Path(folder))
            _write_out(user, "client-certificate", Path(folder))
            _write_out(user, "client-key", Path(folder))
            loader(config).load_and_set(configuration)
        except Exception as error:
            raise ConfigurationError(f"cannot use {where}: {printable(str(error))}") from None
        namespace = str(chosen["context"].get("namespace", "default"))
        return _access(configuration, namespace, impersonation, cluster.get("proxy-url"), lifetime)


def _write_out(fields: dict[str, Any], name: str, folder: Path) -> None:
    """Write inline data to our own file, as the loader keeps its temporary files until the process exits."""
    if f"{name}-data" in fields:
        try:
            (folder / name).write_bytes(base64.b64decode(fields.pop(f"{name}-data")))
        except (ValueError, TypeError):
            raise ValueError(f"{name}-data is not base64") from None
        fields[name] = str(folder / name)


def _run_plugin(user: dict[str, Any], cluster: dict[str, Any], where: str) -> float:
    """Put an exec plugin's credentials into `user`, and return for how many seconds to use them.

    The `kubernetes` loader would only log a plugin's failure, and go on as the anonymous user.
    """
    from kubernetes.config.exec_provider import ExecProvider
    from kubernetes.config.kube_config import ConfigNode

    provider: Any = ExecProvider
    node: Any = ConfigNode
    try:
        status = provider(node("exec", user.pop("exec")), None, node("cluster", cluster)).run()
        if status.get("token"):
            user["token"] = status["token"]
        else:
            user["client-certificate-data"] = base64.b64encode(status["clientCertificateData"].encode())
            user["client-key-data"] = base64.b64encode(status["clientKeyData"].encode())
        if not status.get("expirationTimestamp"):
            return math.inf
        left = datetime.fromisoformat(status["expirationTimestamp"]).timestamp() - time.time()
    except Exception as error:
        raise ConfigurationError(
            f"the credential plugin of {where} failed: {printable(str(error))}"
        ) from None
    return max(1.0, left * 0.8)


def _access(
    configuration: Any, namespace: str, headers: list[tuple[str, str]], proxy: str | None, lifetime: float
) -> Access:
    if token := configuration.get_api_key_with_prefix("BearerToken"):
        headers = [("Authorization", token.strip()), *headers]
    if not all(value.isprintable() for _, value in headers):
        raise ConfigurationError("the token holds a line break or another control character")
    files = (configuration.ssl_ca_cert, configuration.cert_file, configuration.key_file)
    authority, certificate, key = (_read_pem(Path(file)) if file else None for file in files)
    verify = bool(configuration.verify_ssl)
    return Access(
        server=configuration.host.strip(),
        namespace=namespace,
        headers=tuple(headers),
        tls=_tls(authority, certificate, key, verify),
        tls_inputs=(authority, certificate, key, verify),
        server_name=configuration.tls_server_name,
        proxy=proxy,
        reread_at=time.monotonic() + lifetime,
    )


def _read_pem(path: Path) -> str:
    """Read a PEM file as OpenSSL needs it: ASCII, without indents or byte order marks."""
    lines = read_text(path).encode("ascii", errors="ignore").decode().splitlines()
    return "".join(f"{line.strip()}\n" for line in lines if line.strip())


def _tls(authority: str | None, certificate: str | None, key: str | None, verify: bool) -> ssl.SSLContext:
    # From Python 3.13, the strict mode of create_default_context refuses the CAs of many clusters.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if not verify:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    elif authority is None:
        context.load_default_certs()
    else:
        try:
            context.load_verify_locations(cadata=authority)
        except (ssl.SSLError, ValueError):
            raise ConfigurationError("the cluster's certificate-authority holds no PEM certificate") from None
    if certificate is not None:
        with tempfile.NamedTemporaryFile("w") as file:
            file.write(certificate + (key or ""))
            file.flush()
            try:
                context.load_cert_chain(file.name, password="")
            except ssl.SSLError:
                raise ConfigurationError(
                    "the user's client-certificate and client-key are not a matching, unencrypted PEM pair"
                ) from None
    return context
