"""The API server's address and the client's credentials, kept current as tokens and certificates rotate."""

import logging
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path

from vnodeslice._kube import kubeconfig as kubeconfigs
from vnodeslice._kube.access import Access, AccessBuilder
from vnodeslice._kube.documents import read_text
from vnodeslice._kube.errors import ConfigurationError, printable
from vnodeslice._kube.kubeconfig import Cluster, Selection, User
from vnodeslice._kube.plugin_process import Cancelled

__all__ = ["Cancelled", "Credentials"]

log = logging.getLogger("vnodeslice")

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_REREAD_SECONDS = 60.0
_RETRY_SECONDS = 5.0


class Credentials:
    """Credentials can be shared among threads and event loops. Only `load` blocks."""

    def __init__(self, paths: list[Path], context: str | None, cancelled: Callable[[], bool]) -> None:
        """Without `paths`, use the pod's service account."""
        self._paths = paths
        self._where = os.pathsep.join(map(str, paths)) or "the pod's service account"
        self._warned: set[str] = set()
        self._builder = AccessBuilder(self._warn_once, cancelled, in_pod=not paths)
        self._selection = kubeconfigs.select(paths, context) if paths else _service_account()
        self._access = self._build(refused=False)
        self._lock = threading.Lock()
        self._rereading = _completed(self._access)
        self._rereading_for_refusal = False

    @classmethod
    def load(
        cls,
        kubeconfig: str | os.PathLike[str] | None = None,
        context: str | None = None,
        cancelled: Callable[[], bool] = lambda: False,
    ) -> "Credentials":
        """Load the given file, else `KUBECONFIG`, else the pod's service account, else `~/.kube/config`.

        An exec plugin is ended, now or in a later run, once `cancelled` returns true on the plugin's thread.
        Raises ConfigurationError or Cancelled.
        """
        return cls([path.absolute() for path in _find(kubeconfig, context)], context, cancelled)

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
            with self._lock:
                if self._rereading.done() and self._access is access:
                    self._start_rereading(None)
        return access

    def replace(self, refused: Access) -> Future[Access]:
        """Get new credentials after a 401, unless they have changed since `refused` was handed out."""
        with self._lock:
            if not self._access.has_credentials_of(refused):
                return _completed(self._access)
            if self._rereading.done() or not self._rereading_for_refusal:
                self._start_rereading(refused)
            return self._rereading

    def _start_rereading(self, refused: Access | None) -> None:
        future: Future[Access] = Future()
        # One waiter's cancellation then does not cancel the others.
        future.set_running_or_notify_cancel()
        args = (self._rereading, future, refused)
        threading.Thread(target=self._reread, args=args, name="vnodeslice-credentials", daemon=True).start()
        self._rereading, self._rereading_for_refusal = future, refused is not None

    def _reread(self, previous: Future[Access], future: Future[Access], refused: Access | None) -> None:
        old = previous.result()
        try:
            if refused is None or old.has_credentials_of(refused):
                self._select_again()
                self._access = self._build(refused=refused is not None)
        except Exception as error:
            if not isinstance(error, Cancelled):
                log.warning("Keeping the old credentials, as the new ones cannot be used: %s", error)
            self._access = replace(old, reread_at=time.monotonic() + _RETRY_SECONDS)
        future.set_result(self._access)

    def _select_again(self) -> None:
        """Keep to the first context, and let its token file or plugin outlive the kubeconfig."""
        # A pipe can be read only once.
        if self._paths and not any(path.is_fifo() for path in self._paths):
            try:
                paths = [path for path in self._paths if path.exists()] or self._paths
                self._selection = kubeconfigs.select(paths, self._selection.context)
            except ConfigurationError as error:
                self._warn_once(f"keeping what it held before: {error}")

    def _build(self, *, refused: bool) -> Access:
        for warning in self._selection.warnings:
            self._warn_once(warning)
        try:
            return self._builder.build(self._selection, _REREAD_SECONDS, refused=refused)
        except ConfigurationError as error:
            raise ConfigurationError(f"cannot use {self._where}: {error}") from None

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            log.warning("%s", printable(f"{self._where}: {message}"))


def _completed(access: Access) -> Future[Access]:
    future: Future[Access] = Future()
    future.set_result(access)
    return future


def _find(kubeconfig: str | os.PathLike[str] | None, context: str | None) -> list[Path]:
    """Return the kubeconfig files, or none for the pod's service account."""
    if kubeconfig:
        return [Path(kubeconfig).expanduser()]
    if listed := os.environ.get("KUBECONFIG"):
        named = dict.fromkeys(Path(path).expanduser() for path in listed.split(os.pathsep) if path)
        if paths := [path for path in named if path.exists()]:
            return paths
        raise ConfigurationError(f"KUBECONFIG names no file that exists: {listed!r}")
    in_pod = context is None and bool(os.environ.get("KUBERNETES_SERVICE_HOST"))
    if in_pod and (SERVICE_ACCOUNT / "token").exists():
        return []
    if (default := Path("~/.kube/config").expanduser()).exists():
        return [default]
    if in_pod:
        raise ConfigurationError(
            f"cannot use the pod's service account: there is no {SERVICE_ACCOUNT / 'token'}. "
            "Is automountServiceAccountToken false?"
        )
    missing = "KUBECONFIG is not set, and there is no ~/.kube/config"
    if context is not None:
        raise ConfigurationError(f"found no credentials for the context {context!r}: {missing}")
    raise ConfigurationError(f"found no credentials: this is not a pod, {missing}")


def _service_account() -> Selection:
    host, port = os.environ["KUBERNETES_SERVICE_HOST"], os.environ.get("KUBERNETES_SERVICE_PORT")
    if not port:
        raise ConfigurationError("cannot use the pod's service account: KUBERNETES_SERVICE_PORT is not set")
    authority, namespace = SERVICE_ACCOUNT / "ca.crt", SERVICE_ACCOUNT / "namespace"
    cluster = Cluster(
        server=f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}",
        certificate_authority=str(authority) if authority.exists() else "",
    )
    name = read_text(namespace).strip() if namespace.exists() else ""
    return Selection("", name or "default", cluster, User(token_file=str(SERVICE_ACCOUNT / "token")))
