"""The sandbox itself: the order in which its parts start, and what tests may ask of it."""

import base64
import json
import os
import secrets
import subprocess
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

import msgspec

from vnodeslice._api.kinds import API_VERSION, GROUP
from vnodeslice_certs import write_file
from vnodeslice_tools import shipped
from vnodeslice_tools._text import log_tail
from vnodeslice_tools.sandbox import _binaries, _folder, _https, _ports
from vnodeslice_tools.sandbox._launches import (
    MAX_ETCD_MEMBERS,
    MAX_REPLICAS,
    Launches,
    Shape,
    account_kubeconfig,
    url,
)
from vnodeslice_tools.sandbox._pki import Pki, create_pki
from vnodeslice_tools.sandbox._processes import Launch, Process, Processes, SandboxError, environment

_READY_TIMEOUT_SECONDS = 120
_COMMAND_TIMEOUT_SECONDS = 180
_TOKEN_SECONDS = 365 * 86_400
_APISERVER = "kube-apiserver"
_SHIPPED = ("namespace", "rbac", "user-roles", "flowcontrol")
_APPLY = "?fieldManager=vnodeslice-sandbox&force=true"
_AGGREGATED_DISCOVERY = (
    "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList,application/json"
)


class Sandbox:
    """A control plane in a folder. As a context manager, it goes down at the end of the block."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.kubeconfig = directory / "kubeconfig"
        self.pki = Pki(directory / "pki")
        self._processes = Processes(directory)

    @classmethod
    def up(
        cls,
        directory: str | os.PathLike[str],
        *,
        replicas: int = 1,
        etcd_members: int = 1,
        controller_manager: bool = False,
        events_etcd: bool = False,
        server_args: Sequence[str] = (),
        apiserver_args: Sequence[str] = (),
        etcd_args: Sequence[str] = (),
        binaries: Path | None = None,
        kubernetes_version: str | None = None,
        progress: Callable[[str], None] = lambda message: None,
    ) -> Self:
        """Start a new, empty sandbox. If that fails, nothing is left running, and the logs stay.

        With no replicas there is no APIService either. The `_args` go last on the command lines of our
        server, kube-apiserver and our etcd, so they override the sandbox's own.
        """
        if not 0 <= replicas <= MAX_REPLICAS:
            raise SandboxError(f"replicas must be 0 to {MAX_REPLICAS}, not {replicas}")
        if not 1 <= etcd_members <= MAX_ETCD_MEMBERS:
            raise SandboxError(f"etcd members must be 1 to {MAX_ETCD_MEMBERS}, not {etcd_members}")
        shape = Shape(
            replicas=replicas,
            etcd_members=etcd_members,
            controller_manager=controller_manager,
            events_etcd=events_etcd,
            server_args=server_args,
            apiserver_args=apiserver_args,
            etcd_args=etcd_args,
        )
        self = cls(Path(directory).expanduser().resolve())
        names = ["etcd", "etcdctl", _APISERVER, "kubectl"] + ["kube-controller-manager"] * controller_manager
        with _folder.claimed(self.directory):
            programs = _binaries.find_programs(names, binaries, kubernetes_version, progress)
            etcd_version = _binaries.etcd_version(programs["etcd"])
            _folder.reset(self.directory, programs)
            try:
                with _ports.claim_block() as claim:
                    launches = Launches(self.directory, shape, claim.getsockname()[1], etcd_version).all()
                    (self.directory / _folder.LAUNCHES).write_bytes(msgspec.json.encode(launches))
                    self._processes.start(self._launches()["balancer"], claim)
                self._start_all(progress)
            except BaseException:
                self.down()
                raise
        return self

    @classmethod
    def open(cls, directory: str | os.PathLike[str]) -> Self:
        """The sandbox that was started in a folder, by any process."""
        path = Path(directory).expanduser().resolve()
        if not (path / _folder.LAUNCHES).is_file():
            raise SandboxError(f"there is no sandbox in {path}; start one with `vnodeslice sandbox up`")
        return cls(path)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.down()

    def down(self) -> None:
        """End every process. Logs and data stay."""
        names = [process.name for process in self.processes()]
        try:
            self._processes.stop([name for name in names if name.startswith("server-")], grace_seconds=2)
        finally:
            self._processes.stop(names, grace_seconds=0)

    def processes(self) -> list[Process]:
        """What sandbox.json lists, running or not."""
        return self._processes.all()

    def process(self, name: str) -> Process:
        return self._processes.get(name)

    def running(self, name: str) -> bool:
        return self._processes.running(self.process(name).name)

    def url(self, name: str = _APISERVER) -> str:
        return url(self.process(name).port)

    def log(self, name: str) -> Path:
        return self._processes.log(self.process(name).name)

    def stop(self, name: str, *, grace_seconds: float = 10) -> None:
        """End a process: SIGTERM, then SIGKILL after the grace. With no grace, only SIGKILL."""
        self._processes.stop([self.process(name).name], grace_seconds)

    def restart(self, name: str, *, wait: bool = True) -> Process:
        """Start a process again on its port and data, ending it first if it runs.

        This waits for it to be ready, and for the API to answer through kube-apiserver, as far as the
        processes that those need are running.
        """
        self.stop(name)
        launch = self._launches()[name]
        if name == "balancer":
            with _ports.listen(launch.port) as listener:
                process = self._processes.start(launch, listener)
        else:
            process = self._processes.start(launch)
        if wait and self._can_be_ready(name):
            self._await_ready(name)
            needed = ["balancer", _APISERVER]
            servers = [server for server in self._named("server-") if self.running(server)]
            if servers and all(self.running(each) and self._can_be_ready(each) for each in needed + servers):
                self._await_api(servers)
        return process

    def kubectl(
        self, *args: str, input: str | None = None, check: bool = True
    ) -> subprocess.CompletedProcess[str]:
        """Run kubectl as the administrator. With `check`, a failure raises SandboxError with its output."""
        own = [f"--kubeconfig={self.kubeconfig}", f"--cache-dir={self.directory / 'run' / 'kubectl'}"]
        return self._run("kubectl", own, args, input, check)

    def etcdctl(
        self, name: str, *args: str, input: str | None = None, check: bool = True
    ) -> subprocess.CompletedProcess[str]:
        """Run etcdctl against one etcd process, such as `etcd-0` or `core-etcd`."""
        own = [
            f"--endpoints={self.url(name)}",
            f"--cacert={self.pki.etcd_ca.certificate}",
            f"--cert={self.pki.etcd_client.certificate}",
            f"--key={self.pki.etcd_client.key}",
        ]
        return self._run("etcdctl", own, args, input, check)

    def service_account_kubeconfig(self, namespace: str, name: str) -> Path:
        """Make a service account, if it is not there, and a kubeconfig for it. This grants no rights."""
        path = f"/api/v1/namespaces/{quote(namespace, safe='')}/serviceaccounts/{quote(name, safe='')}"
        account = {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": name}}
        self._send("PATCH", path + _APPLY, account)
        token = self._send("POST", f"{path}/token", {"spec": {"expirationSeconds": _TOKEN_SECONDS}})
        kubeconfig = account_kubeconfig(self.directory, namespace, name)
        self._write_kubeconfig(kubeconfig, token["status"]["token"], namespace)
        return kubeconfig

    def grant_member(self, namespace: str, name: str) -> None:
        """Bind the shipped member role to a service account, in its namespace, and wait for that to hold."""
        rbac = "rbac.authorization.k8s.io"
        binding = {
            "apiVersion": f"{rbac}/v1",
            "kind": "RoleBinding",
            "metadata": {"name": f"{shipped.MEMBER_ROLE}-{name}"},
            "roleRef": {"apiGroup": rbac, "kind": "ClusterRole", "name": shipped.MEMBER_ROLE},
            "subjects": [{"kind": "ServiceAccount", "namespace": namespace, "name": name}],
        }
        bindings = f"/apis/{rbac}/v1/namespaces/{quote(namespace, safe='')}/rolebindings"
        self._send("PATCH", f"{bindings}/{shipped.MEMBER_ROLE}-{quote(name, safe='')}{_APPLY}", binding)
        wanted = {"namespace": namespace, "group": GROUP, "resource": "heartbeats", "verb": "create"}
        review = {"spec": {"user": f"system:serviceaccount:{namespace}:{name}", "resourceAttributes": wanted}}

        def refusal() -> str | None:
            status = self._send("POST", "/apis/authorization.k8s.io/v1/subjectaccessreviews", review)[
                "status"
            ]
            return None if status["allowed"] else "still not allowed"

        self._await(refusal, "the member role to be granted", [_APISERVER])

    def _start_all(self, progress: Callable[[str], None]) -> None:
        launches = self._launches()
        create_pki(self.pki)
        token = secrets.token_hex(24)
        write_file(
            self.pki.directory / "tokens.csv", f"{token},admin,admin,system:masters\n".encode(), private=True
        )
        self._write_kubeconfig(self.kubeconfig, token, "default")

        def start(names: list[str]) -> None:
            if names:
                progress(f"Starting {', '.join(names)}")
            for name in names:
                self._processes.start(launches[name])
            for name in names:
                self._await_ready(name)

        start([name for name in launches if "etcd" in name])
        start([_APISERVER])
        for path in ("default", "kube-system/configmaps/extension-apiserver-authentication"):
            self._await_path(f"/api/v1/namespaces/{path}", [_APISERVER])
        self._apply(shipped.load(*(f"base/{name}.yaml" for name in _SHIPPED)))
        if servers := self._named("server-"):
            self.service_account_kubeconfig(shipped.NAMESPACE, shipped.NAME)
            # Only now: the aggregator never asks again for OpenAPI that it once failed to find.
            start(servers)
            progress("Registering the APIService")
            self._touch_service()
            (api_service,) = shipped.load("base/apiservice.yaml")
            api_service["spec"]["service"]["port"] = self.process("balancer").port
            api_service["spec"]["caBundle"] = base64.b64encode(
                self.pki.serving_ca.certificate.read_bytes()
            ).decode()
            self._apply([api_service])
            self._await_api(servers)
            self._await(self._undiscovered, "kube-apiserver's discovery of the API", [*servers, _APISERVER])
        start(self._named("kube-controller-manager"))

    def _launches(self) -> dict[str, Launch]:
        stored = (self.directory / _folder.LAUNCHES).read_bytes()
        return {launch.name: launch for launch in msgspec.json.decode(stored, type=list[Launch])}

    def _named(self, prefix: str) -> list[str]:
        return [name for name in self._launches() if name.startswith(prefix)]

    def _can_be_ready(self, name: str) -> bool:
        """Whether the processes that this one needs are running."""
        members = self._named("etcd-")
        quorum = 2 * sum(map(self.running, members)) > len(members)
        if name.startswith("etcd-"):
            return quorum
        if name.startswith("server-"):
            return quorum and self.running(_APISERVER) and self._can_be_ready(_APISERVER)
        if name == _APISERVER:
            return all(self.running(each) for each in self._launches() if each.endswith("-etcd"))
        return name != "kube-controller-manager" or self.running(_APISERVER)

    def _await_ready(self, name: str) -> None:
        pki, port = self.pki, self.process(name).port

        def problem() -> str | None:
            if name == "balancer":  # it was given a socket that already listens
                return None
            if "etcd" in name:
                # A member that is out of space has started all the same.
                status, text = _https.request(
                    port, "/health", ca=pki.etcd_ca.certificate, client=pki.etcd_client
                )
                alarm = status == 503 and "NOSPACE" in self.etcdctl(name, "alarm", "list", check=False).stdout
                return None if status == 200 or alarm else text
            ca = pki.serving_ca if name.startswith("server-") else pki.cluster_ca
            path = "/healthz" if name == "kube-controller-manager" else "/readyz"
            status, text = _https.request(port, path, ca=ca.certificate)
            return None if status == 200 else text

        self._await(problem, f"{name} to be ready", [name])

    def _await_api(self, servers: list[str]) -> None:
        last_touch = 0.0

        def problem() -> str | None:
            nonlocal last_touch
            status, text = self._request("GET", f"/apis/{API_VERSION}/rings?limit=1")
            if status == 503 and time.monotonic() - last_touch > 1:
                last_touch = time.monotonic()
                self._touch_service(must=False)
            return None if status == 200 else text

        self._await(problem, "the API to answer through kube-apiserver", [*servers, "balancer", _APISERVER])

    def _undiscovered(self) -> str | None:
        status, text = self._request("GET", "/apis", accept=_AGGREGATED_DISCOVERY)
        if status != 200:
            return text
        # A kube-apiserver without aggregated discovery has no items, and asks our server each time.
        groups = json.loads(text).get("items")
        if groups is None or any(
            g["metadata"]["name"] == GROUP and g["versions"][0].get("resources") for g in groups
        ):
            return None
        return f"it lists no resources in {GROUP}"

    def _touch_service(self, *, must: bool = True) -> None:
        """Make or change the Service. A change has the aggregator probe now, not in up to 30 s."""
        service = {
            "apiVersion": "v1",
            "kind": "Service",
            "metadata": {"name": shipped.NAME, "annotations": {f"{GROUP}/touched": secrets.token_hex(4)}},
            # With a ClusterIP, kube-apiserver would dial an address that is not ours.
            "spec": {"type": "ExternalName", "externalName": "localhost"},
        }
        path = f"/api/v1/namespaces/{shipped.NAMESPACE}/services/{shipped.NAME}{_APPLY}"
        (self._send if must else self._request)("PATCH", path, service)

    def _await_path(self, path: str, suspects: list[str]) -> None:
        def problem() -> str | None:
            status, text = self._request("GET", path)
            return None if status == 200 else text

        self._await(problem, path, suspects)

    def _await(self, problem: Callable[[], str | None], what: str, suspects: list[str]) -> None:
        """Poll until there is no problem. Fail at once if a suspect ends, and show its log."""
        deadline = time.monotonic() + _READY_TIMEOUT_SECONDS
        while (last := problem()) is not None:
            for name in suspects:
                if not self.running(name):
                    raise SandboxError(f"{name} ended unexpectedly.\n{log_tail(self.log(name))}")
            if time.monotonic() > deadline:
                tail = log_tail(self.log(suspects[0]))
                raise SandboxError(f"waited {_READY_TIMEOUT_SECONDS} s for {what}: {last.strip()}\n{tail}")
            time.sleep(0.1)

    def _request(
        self, method: str, path: str, body: Any = None, accept: str = "application/json"
    ) -> tuple[int, str]:
        port, ca = self.process(_APISERVER).port, self.pki.cluster_ca.certificate
        return _https.request(
            port,
            path,
            ca=ca,
            client=self.pki.admin,
            method=method,
            body=body,
            accept=accept,
            timeout_seconds=30,
        )

    def _send(self, method: str, path: str, body: Any) -> Any:
        status, text = self._request(method, path, body)
        if status not in {200, 201}:
            raise SandboxError(f"{method} {path} failed: {text}")
        return json.loads(text)

    def _apply(self, objects: list[shipped.Manifest]) -> None:
        listing = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
        # Not the usual cache, which would remember the API's absence.
        cache = f"--cache-dir={self.directory / 'run' / 'kubectl-setup'}"
        self.kubectl("apply", "--server-side", "--validate=false", cache, "-f", "-", input=listing)

    def _write_kubeconfig(self, path: Path, token: str, namespace: str) -> None:
        server = url(self._launches()[_APISERVER].port)
        _folder.write_kubeconfig(
            path, server=server, ca=self.pki.cluster_ca.certificate, token=token, namespace=namespace
        )

    def _run(
        self, program: str, own: list[str], args: Sequence[str], input: str | None, check: bool
    ) -> subprocess.CompletedProcess[str]:
        result = subprocess.run(
            [str(self.directory / "bin" / program), *own, *args],
            input=input or "",
            capture_output=True,
            text=True,
            check=False,
            env=environment(),
            timeout=_COMMAND_TIMEOUT_SECONDS,
        )
        if check and result.returncode:
            raise SandboxError(f"{program} {' '.join(args)} failed: {result.stderr.strip()}")
        return result
