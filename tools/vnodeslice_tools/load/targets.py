"""What is put under load: a sandbox of the run's own, or a namespace of a given cluster."""

import contextlib
import secrets
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import yaml

from vnodeslice._api.kinds import API_VERSION, resource_path
from vnodeslice_certs import PairFiles, issue, write_file
from vnodeslice_tools.cluster import Cluster, ClusterError, wait_until
from vnodeslice_tools.errors import ToolError
from vnodeslice_tools.load.member import OBJECT_LABEL
from vnodeslice_tools.load.messages import Login
from vnodeslice_tools.load.scenario import Scenario
from vnodeslice_tools.sandbox import Sandbox, _https

_NAMESPACE = "default"
_CLEAN_UP_SECONDS = 600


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

    def scrape(self) -> dict[str, str]:
        """The metrics of each replica that answers. Through a cluster, that is any one of them."""
        if self.sandbox is None:
            with contextlib.suppress(ClusterError):
                return {"server": self.cluster.text(f"/apis/{API_VERSION}/metrics")}
            return {}
        pki = self.sandbox.pki
        answers = {
            process.name: _https.request(
                process.port, "/metrics", ca=pki.serving_ca.certificate, client=pki.admin
            )
            for process in self.sandbox.processes()
            if process.name.startswith("server-")
        }
        return {name: text for name, (status, text) in answers.items() if status == 200}


@contextlib.contextmanager
def own_sandbox(scenario: Scenario, binaries: Path | None, logs: Path) -> Iterator[Target]:
    """Members and other traffic are service accounts, so RBAC and flow control treat them as in a cluster."""
    with (
        tempfile.TemporaryDirectory(prefix="vnodeslice-load-") as folder,
        Sandbox.up(
            folder,
            replicas=scenario.replicas,
            etcd_members=scenario.etcd_members,
            binaries=binaries,
            end_with_caller=True,
        ) as sandbox,
        Cluster(sandbox.kubeconfig) as cluster,
    ):
        binding = {
            "apiVersion": "rbac.authorization.k8s.io/v1",
            "kind": "RoleBinding",
            "metadata": {"name": "traffic", "namespace": _NAMESPACE},
            "roleRef": {
                "apiGroup": "rbac.authorization.k8s.io",
                "kind": "ClusterRole",
                "name": "vnodeslice-edit",
            },
            "subjects": [{"kind": "ServiceAccount", "namespace": _NAMESPACE, "name": "traffic"}],
        }
        cluster.apply(binding)
        sandbox.grant_member(_NAMESPACE, "member")  # which waits, and so for the binding above too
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
            with logs.open("a") as kept:
                for name in (
                    process.name for process in sandbox.processes() if process.name.startswith("server-")
                ):
                    lines = sandbox.log(name).read_text(errors="replace").splitlines()
                    kept.writelines(
                        f"{name}: {line}\n" for line in lines if not line.startswith('{"kind":"Event"')
                    )


def direct_login(sandbox: Sandbox, account: str) -> Login:
    """A client certificate in a service account's name, for calling the replicas themselves."""
    groups = ["system:serviceaccounts", f"system:serviceaccounts:{_NAMESPACE}"]
    user, files = (
        f"system:serviceaccount:{_NAMESPACE}:{account}",
        PairFiles.named(sandbox.pki.directory, account),
    )
    files.write(issue(sandbox.pki.cluster_ca.read(), user, client=True, organizations=groups))
    cluster = {
        "server": sandbox.url("server-0"),
        "certificate-authority": str(sandbox.pki.serving_ca.certificate),
    }
    config = {
        "clusters": [{"name": "direct", "cluster": cluster}],
        "users": [
            {
                "name": "direct",
                "user": {"client-certificate": str(files.certificate), "client-key": str(files.key)},
            }
        ],
        "contexts": [{"name": "direct", "context": {"cluster": "direct", "user": "direct"}}],
        "current-context": "direct",
    }
    path = sandbox.directory / "accounts" / f"direct-{account}.kubeconfig"
    write_file(path, yaml.safe_dump(config).encode(), private=True)
    return Login(
        str(path), ports=tuple(each.port for each in sandbox.processes() if each.name.startswith("server-"))
    )


@contextlib.contextmanager
def given_cluster(kubeconfig: Path | None, context: str | None, namespace: str | None) -> Iterator[Target]:
    """All that the run makes carries a label of its own, and only that is deleted in the end."""
    with Cluster(kubeconfig, context) as cluster:
        if cluster.credentials.access().proxy:
            raise ToolError("the load generator cannot go through the kubeconfig's proxy-url")
        if cluster.find(f"/apis/{API_VERSION}") is None:
            raise ToolError("vnodeslice is not installed in this cluster; run `vnodeslice install`")
        namespace, label = namespace or cluster.credentials.namespace, f"load-{secrets.token_hex(3)}"
        login = Login(str(kubeconfig) if kubeconfig else None, context)
        rings, ours = resource_path("rings", namespace), {"labelSelector": f"{OBJECT_LABEL}={label}"}
        config_maps = f"/api/v1/namespaces/{namespace}/configmaps"

        def left() -> str | None:
            found = cluster.get(rings, **ours, limit=1)["items"]
            return f"{found[0]['metadata']['name']} is still there" if found else None

        left()  # cleaning up needs this right, so nothing is made without it
        try:
            yield Target(cluster, namespace, label, login, login, login)
        finally:
            if left():
                cluster.delete(rings, **ours)
            with contextlib.suppress(ClusterError):  # a run without objects needs no right to them
                cluster.delete(config_maps, **ours)
            wait_until(left, f"the Rings with the label {ours['labelSelector']} to go", _CLEAN_UP_SECONDS)
