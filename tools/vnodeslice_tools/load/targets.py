"""The target of a load run: a temporary sandbox, or a namespace in an existing cluster."""

import contextlib
import os
import secrets
import signal
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from vnodeslice._api.kinds import API_VERSION, resource_path
from vnodeslice_certs import PairFiles, issue
from vnodeslice_tools import shipped
from vnodeslice_tools.cluster import Cluster, ClusterError, wait_until
from vnodeslice_tools.errors import ToolError
from vnodeslice_tools.load.generator_setup import OBJECT_LABEL, Login
from vnodeslice_tools.load.scenario import Freeze, Scenario
from vnodeslice_tools.sandbox import Process, Sandbox, _folder, _https

_NAMESPACE = "default"
_CLEAN_UP_SECONDS = 600
_UNLIMITED = ("--no-budgets", "--max-connections=30000")
"""A scenario looks for the limits of the machine, and not for those that flags set."""


@dataclass
class Target:
    cluster: Cluster
    namespace: str
    label: str
    admin: Login
    members: Login
    traffic: Login
    sandbox: Sandbox | None = None

    def pids(self) -> dict[str, int]:
        return {process.name: process.pid for process in self.sandbox.processes()} if self.sandbox else {}

    @contextlib.contextmanager
    def frozen(self, what: Freeze) -> Iterator[None]:
        """Stop these processes of the sandbox until the end of the block."""
        prefix = {"replicas": "server-", "etcd": "etcd-"}.get(what, what)
        with contextlib.ExitStack() as thaw:
            for name, pid in self.pids().items():
                if name.startswith(prefix):
                    thaw.callback(os.kill, pid, signal.SIGCONT)
                    os.kill(pid, signal.SIGSTOP)
            yield

    def scrape(self) -> dict[str, str]:
        """Return the metrics of each replica that responds. In a cluster, one arbitrary replica does."""
        if self.sandbox is None:
            with contextlib.suppress(ClusterError):
                return {"server": self.cluster.run(self.cluster.send_for_text("GET", shipped.METRICS_PATH))}
            return {}
        pki = self.sandbox.pki
        answers = {
            process.name: _https.request(
                process.port, "/metrics", ca=pki.serving_ca.certificate, client=pki.admin
            )
            for process in _servers(self.sandbox)
        }
        return {name: text for name, (status, text) in answers.items() if status == 200}


@contextlib.contextmanager
def temporary_sandbox(scenario: Scenario, binaries: Path | None, logs: Path) -> Iterator[Target]:
    """Clients use service accounts, so that RBAC and flow control treat them as in a real cluster."""
    with (
        tempfile.TemporaryDirectory(prefix="vnodeslice-load-") as folder,
        Sandbox.up(
            folder,
            replicas=scenario.replicas,
            etcd_members=scenario.etcd_members,
            binaries=binaries,
            server_args=_UNLIMITED,
            end_with_caller=True,
        ) as sandbox,
        Cluster(sandbox.kubeconfig) as cluster,
    ):
        cluster.apply(shipped.role_binding("vnodeslice-edit", _NAMESPACE, "traffic"))
        # This waits for its own binding to take effect, and therefore for the earlier one too.
        sandbox.grant_member(_NAMESPACE, "member")
        members, traffic = (
            direct_login(sandbox, name)
            if scenario.route == "direct"
            else Login(str(sandbox.service_account_kubeconfig(_NAMESPACE, name)), account=name)
            for name in ("member", "traffic")
        )
        try:
            yield Target(
                cluster, _NAMESPACE, "load", Login(str(sandbox.kubeconfig)), members, traffic, sandbox
            )
        finally:
            with logs.open("a") as file:
                for server in _servers(sandbox):
                    lines = sandbox.log(server.name).read_text(errors="replace").splitlines()
                    file.writelines(
                        f"{server.name}: {line}\n" for line in lines if not line.startswith('{"kind":"Event"')
                    )


def direct_login(sandbox: Sandbox, account: str) -> Login:
    """Issue a client certificate in a service account's name, for calling the replicas directly."""
    user = f"system:serviceaccount:{_NAMESPACE}:{account}"
    groups = ["system:serviceaccounts", f"system:serviceaccounts:{_NAMESPACE}"]
    files = PairFiles.named(sandbox.pki.directory, account)
    files.write(issue(sandbox.pki.cluster_ca.read(), user, client=True, organizations=groups))
    path = sandbox.directory / "accounts" / f"direct-{account}.kubeconfig"
    _folder.write_kubeconfig(
        path,
        server=sandbox.url("server-0"),
        ca=sandbox.pki.serving_ca.certificate,
        user={"client-certificate": str(files.certificate), "client-key": str(files.key)},
        namespace=_NAMESPACE,
    )
    return Login(str(path), ports=tuple(server.port for server in _servers(sandbox)))


def _servers(sandbox: Sandbox) -> list[Process]:
    return [process for process in sandbox.processes() if process.name.startswith("server-")]


@contextlib.contextmanager
def existing_cluster(kubeconfig: Path | None, context: str | None, namespace: str | None) -> Iterator[Target]:
    """Everything that the run creates has a unique label, and only those objects are deleted afterwards."""
    with Cluster(kubeconfig, context) as cluster:
        if cluster.credentials.access().proxy:
            raise ToolError("the load generator cannot go through the kubeconfig's proxy-url")
        if cluster.find(f"/apis/{API_VERSION}") is None:
            raise ToolError("vnodeslice is not installed in this cluster; run `vnodeslice install`")
        namespace, label = namespace or cluster.credentials.namespace, f"load-{secrets.token_hex(3)}"
        login = Login(str(kubeconfig) if kubeconfig else None, context)
        rings, selector = resource_path("rings", namespace), {"labelSelector": f"{OBJECT_LABEL}={label}"}
        config_maps = f"/api/v1/namespaces/{namespace}/configmaps"

        def remaining() -> str | None:
            found = cluster.get(rings, **selector, limit=1)["items"]
            return f"{found[0]['metadata']['name']} still exists" if found else None

        remaining()  # cleanup needs this permission, so check it before creating anything
        try:
            yield Target(cluster, namespace, label, login, login, login)
        finally:
            if remaining():
                cluster.delete(rings, **selector)
            with contextlib.suppress(ClusterError):  # a run without objects may lack this permission
                cluster.delete(config_maps, **selector)
            wait_until(
                remaining,
                f"the Rings with the label {selector['labelSelector']} to be deleted",
                _CLEAN_UP_SECONDS,
            )
