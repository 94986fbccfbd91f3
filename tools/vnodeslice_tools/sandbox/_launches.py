"""Builds the command line of each of a sandbox's processes."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from vnodeslice_certs import PairFiles
from vnodeslice_tools import shipped
from vnodeslice_tools.sandbox._pki import FRONT_PROXY_USER, Pki
from vnodeslice_tools.sandbox._ports import HOST
from vnodeslice_tools.sandbox._processes import Launch

MAX_REPLICAS = 16
MAX_ETCD_MEMBERS = 9


def url(port: int) -> str:
    return f"https://{HOST}:{port}"


def account_kubeconfig(directory: Path, namespace: str, name: str) -> Path:
    return directory / "accounts" / f"{namespace}_{name}.kubeconfig"


def _shipped_flags(file: str, kind: str, name: str) -> list[str]:
    return list(shipped.container(shipped.pick(shipped.load(file), kind, name))["args"])


def etcd_flags(stateful_set: shipped.Manifest, version: tuple[int, ...]) -> list[str]:
    """Return the StatefulSet's flags, as this version of etcd knows them."""
    source = shipped.load("overlays/etcd-3.6/patch.yaml")[0] if version >= (3, 6) else stateful_set
    flags = [*shipped.container(source)["command"][1:], *shipped.container(stateful_set)["args"]]
    return [flag for flag in flags if version >= (3, 5, 2) or "lease-checkpoint-persist" not in flag]


def _overridden(flags: Sequence[str], overrides: list[str]) -> list[str]:
    """Return a workload's flags, with the sandbox's addresses and paths in place of the pod's."""
    return list({flag.partition("=")[0]: flag for flag in [*flags, *overrides]}.values())


def _serving_flags(port: int, files: PairFiles) -> list[str]:
    return [
        f"--bind-address={HOST}",
        f"--secure-port={port}",
        f"--tls-cert-file={files.certificate}",
        f"--tls-private-key-file={files.key}",
    ]


@dataclass(frozen=True, kw_only=True)
class Launches:
    """Assigns each process its arguments and its ports. The options are those of `Sandbox.up`."""

    directory: Path
    pki: Pki
    ports: Iterator[int]
    etcd_version: tuple[int, ...]
    replicas: int
    etcd_members: int
    controller_manager: bool
    events_etcd: bool
    server_args: Sequence[str]
    apiserver_args: Sequence[str]
    etcd_args: Sequence[str]

    def all(self) -> list[Launch]:
        balancer_port = next(self.ports)
        core = self._etcd_cluster(["core-etcd"])
        events = self._etcd_cluster(["events-etcd"]) if self.events_etcd else []
        members = [f"etcd-{i}" for i in range(self.etcd_members)]
        ours = self._etcd_cluster(members, self._shipped_etcd_flags(), self.etcd_args)
        apiserver = self._kube_apiserver(core[0], events[0] if events else None)
        servers = [self._server(f"server-{i}", ours) for i in range(self.replicas)]
        manager = [self._controller_manager()] if self.controller_manager else []
        command = [sys.executable, "-m", "vnodeslice_tools._tcp_balancer", *(str(s.port) for s in servers)]
        balancer = Launch("balancer", balancer_port, command)
        return [*core, *events, *ours, apiserver, *servers, *manager, balancer]

    def _program(self, name: str) -> str:
        return str(self.directory / "bin" / name)

    def _shipped_etcd_flags(self) -> list[str]:
        """Return the StatefulSet's flags, without the plain HTTP port."""
        flags = etcd_flags(shipped.pick(shipped.base(), "StatefulSet", shipped.ETCD), self.etcd_version)
        return [flag for flag in flags if not flag.startswith("--listen-metrics-urls")]

    def _etcd_cluster(
        self, names: list[str], base: Sequence[str] = (), last: Sequence[str] = ()
    ) -> list[Launch]:
        pki = self.pki
        ports = {name: (next(self.ports), next(self.ports)) for name in names}
        cluster = ",".join(f"{name}={url(peer)}" for name, (_, peer) in ports.items())
        tls = [
            f"--{side}{flag}"
            for side in ("", "peer-")
            for flag in (
                f"cert-file={pki.etcd.certificate}",
                f"key-file={pki.etcd.key}",
                f"trusted-ca-file={pki.etcd_ca.certificate}",
                "client-cert-auth=true",
            )
        ]
        launches = []
        for name, (client, peer) in ports.items():
            own = [
                f"--name={name}",
                f"--data-dir={self.directory / 'data' / name}",
                f"--wal-dir={self.directory / 'data' / f'{name}-wal'}",
                f"--listen-client-urls={url(client)}",
                f"--advertise-client-urls={url(client)}",
                f"--listen-peer-urls={url(peer)}",
                f"--initial-advertise-peer-urls={url(peer)}",
                f"--initial-cluster={cluster}",
                "--logger=zap",
                *tls,
            ]
            launches.append(Launch(name, client, [self._program("etcd"), *_overridden(base, own), *last]))
        return launches

    def _etcd_client_flags(self, members: list[Launch]) -> list[str]:
        return [
            f"--etcd-servers={','.join(url(member.port) for member in members)}",
            f"--etcd-cafile={self.pki.etcd_ca.certificate}",
            f"--etcd-certfile={self.pki.etcd_client.certificate}",
            f"--etcd-keyfile={self.pki.etcd_client.key}",
        ]

    def _kube_apiserver(self, core: Launch, events: Launch | None) -> Launch:
        pki, port = self.pki, next(self.ports)
        command = [
            self._program("kube-apiserver"),
            *_serving_flags(port, pki.kube_apiserver),
            *self._etcd_client_flags([core]),
            f"--advertise-address={HOST}",
            "--endpoint-reconciler-type=none",
            "--service-cluster-ip-range=127.128.0.0/16",
            "--authorization-mode=RBAC",
            f"--client-ca-file={pki.cluster_ca.certificate}",
            f"--token-auth-file={pki.directory / 'tokens.csv'}",
            "--service-account-issuer=https://kubernetes.default.svc",
            f"--service-account-key-file={pki.service_account_public_key}",
            f"--service-account-signing-key-file={pki.service_account_key}",
            f"--requestheader-client-ca-file={pki.front_proxy_ca.certificate}",
            f"--requestheader-allowed-names={FRONT_PROXY_USER}",
            "--requestheader-username-headers=X-Remote-User",
            "--requestheader-group-headers=X-Remote-Group",
            "--requestheader-extra-headers-prefix=X-Remote-Extra-",
            f"--proxy-client-cert-file={pki.front_proxy_client.certificate}",
            f"--proxy-client-key-file={pki.front_proxy_client.key}",
            # Without this flag, one open watch delays a restart by a minute.
            "--shutdown-send-retry-after=true",
        ]
        if events:
            command.append(f"--etcd-servers-overrides=/events#{url(events.port)}")
        if not self.controller_manager:
            # Nothing would create the default service accounts, so this plugin would reject every Pod.
            command.append("--disable-admission-plugins=ServiceAccount")
        if self.etcd_version < (3, 4, 31) or (3, 5) <= self.etcd_version < (3, 5, 13):
            # These etcd versions report watch progress wrongly. WatchList fails, and plain watches can too.
            command.append("--feature-gates=WatchList=false")
        return Launch("kube-apiserver", port, [*command, *self.apiserver_args])

    def _controller_manager(self) -> Launch:
        port = next(self.ports)
        command = [
            self._program("kube-controller-manager"),
            *_serving_flags(port, self.pki.kube_apiserver),
            f"--kubeconfig={self.directory / 'kubeconfig'}",
            f"--root-ca-file={self.pki.cluster_ca.certificate}",
            f"--service-account-private-key-file={self.pki.service_account_key}",
            f"--flex-volume-plugin-dir={self.directory / 'data' / 'volume-plugins'}",
            "--leader-elect=false",
        ]
        return Launch("kube-controller-manager", port, command)

    def _server(self, name: str, etcd: list[Launch]) -> Launch:
        port = next(self.ports)
        own = [
            *_serving_flags(port, self.pki.serving),
            *self._etcd_client_flags(etcd),
            f"--kubeconfig={account_kubeconfig(self.directory, shipped.NAMESPACE, shipped.NAME)}",
            "--shutdown-delay-seconds=0",
        ]
        flags = _overridden(_shipped_flags("base/server.yaml", "Deployment", shipped.NAME), own)
        return Launch(name, port, [sys.executable, "-m", "vnodeslice_server", *flags, *self.server_args])
