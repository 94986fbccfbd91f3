"""The public Sandbox class, which starts the processes in order and gives tests control over them."""

import itertools
import os
import secrets
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Self

import msgspec

from vnodeslice_certs import write_file
from vnodeslice_tools import shipped
from vnodeslice_tools.sandbox import _binaries, _folder, _ports
from vnodeslice_tools.sandbox._admin import APISERVER, Admin
from vnodeslice_tools.sandbox._launches import (
    MAX_ETCD_MEMBERS,
    MAX_REPLICAS,
    Launches,
    account_kubeconfig,
    url,
)
from vnodeslice_tools.sandbox._pki import Pki, create_pki
from vnodeslice_tools.sandbox._processes import Launch, Process, Processes, SandboxError, environment

_COMMAND_TIMEOUT_SECONDS = 180


class Sandbox:
    """A control plane in a folder. As a context manager, it is stopped at the end of the block."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.kubeconfig = directory / "kubeconfig"
        self.pki = Pki(directory / "pki")
        self._processes = Processes(directory)
        self._admin = Admin(self._processes, self.pki)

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
        end_with_caller: bool = False,
        progress: Callable[[str], None] = lambda message: None,
    ) -> Self:
        """Start a new, empty sandbox. If that fails, nothing is left running, and the logs are kept.

        With no replicas there is no APIService either. The `_args` are appended to the command lines of our
        server, kube-apiserver and our etcd, so they override the sandbox's own flags. With `end_with_caller`,
        the sandbox stops when this process exits, even by SIGKILL.
        """
        if not 0 <= replicas <= MAX_REPLICAS:
            raise SandboxError(f"replicas must be 0 to {MAX_REPLICAS}, not {replicas}")
        if not 1 <= etcd_members <= MAX_ETCD_MEMBERS:
            raise SandboxError(f"etcd members must be 1 to {MAX_ETCD_MEMBERS}, not {etcd_members}")
        self = cls(Path(directory).expanduser().resolve())
        names = ["etcd", "etcdctl", APISERVER, "kubectl"] + ["kube-controller-manager"] * controller_manager
        with _folder.claimed(self.directory):
            programs = _binaries.find_programs(names, binaries, kubernetes_version, progress)
            etcd_version = _binaries.etcd_version(programs["etcd"])
            _folder.reset(self.directory, programs)
            try:
                with _ports.claim_block() as claim:
                    launches = Launches(
                        directory=self.directory,
                        pki=self.pki,
                        ports=itertools.count(claim.getsockname()[1]),
                        etcd_version=etcd_version,
                        replicas=replicas,
                        etcd_members=etcd_members,
                        controller_manager=controller_manager,
                        events_etcd=events_etcd,
                        server_args=server_args,
                        apiserver_args=apiserver_args,
                        etcd_args=etcd_args,
                    ).all()
                    (self.directory / _folder.LAUNCHES).write_bytes(msgspec.json.encode(launches))
                    self._processes.start(self._launches()["balancer"], claim.fileno())
                if end_with_caller:
                    self._processes.start_watchdog()
                self._start_all(progress)
            except BaseException:
                self.down()
                raise
        return self

    @classmethod
    def open(cls, directory: str | os.PathLike[str]) -> Self:
        """Open the sandbox that any process has started in a folder."""
        path = Path(directory).expanduser().resolve()
        if not (path / _folder.LAUNCHES).is_file():
            raise SandboxError(f"there is no sandbox in {path}; start one with `vnodeslice sandbox up`")
        return cls(path)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.down()

    def down(self) -> None:
        """Stop every process. Logs and data are kept."""
        names = [process.name for process in self.processes()]
        try:
            self._processes.stop([name for name in names if name.startswith("server-")], grace_seconds=2)
        finally:
            self._processes.stop(names, grace_seconds=0)
            self._processes.stop_watchdog()

    def processes(self) -> list[Process]:
        """Return every process in sandbox.json, whether or not it is running."""
        return self._processes.all()

    def process(self, name: str) -> Process:
        return self._processes.get(name)

    def running(self, name: str) -> bool:
        return self._processes.running(self.process(name).name)

    def url(self, name: str = APISERVER) -> str:
        return url(self.process(name).port)

    def log(self, name: str) -> Path:
        return self._processes.log(self.process(name).name)

    def stop(self, name: str, *, grace_seconds: float = 10) -> None:
        """Stop a process with SIGTERM, then SIGKILL after the grace period. With 0, send only SIGKILL."""
        self._processes.stop([self.process(name).name], grace_seconds)

    def restart(self, name: str, *, wait: bool = True) -> Process:
        """Restart a process with the same port and data, stopping it first if it is running.

        This waits until the process is ready and the API responds through kube-apiserver. Either wait is
        skipped if a process that it depends on is not running.
        """
        self.stop(name)
        launch = self._launches()[name]
        if name == "balancer":
            with _ports.listen_again(launch.port) as listener:
                process = self._processes.start(launch, listener.fileno())
        else:
            process = self._processes.start(launch)
        if wait and self._can_be_ready(name):
            self._admin.await_ready(name)
            needed = ["balancer", APISERVER]
            servers = [server for server in self._named("server-") if self.running(server)]
            if servers and all(self.running(each) and self._can_be_ready(each) for each in needed + servers):
                self._admin.await_api(servers)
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
        """Create a service account, if it is missing, and a kubeconfig for it. This grants no permissions."""
        kubeconfig = account_kubeconfig(self.directory, namespace, name)
        self._write_kubeconfig(kubeconfig, self._admin.account_token(namespace, name), namespace)
        return kubeconfig

    def grant_member(self, namespace: str, name: str) -> None:
        """Bind the member role to a service account in its namespace, and wait until that takes effect."""
        self._admin.grant_member(namespace, name)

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
                self._admin.await_ready(name)

        start([name for name in launches if "etcd" in name])
        start([APISERVER])
        self._admin.prepare_cluster()
        if servers := self._named("server-"):
            self.service_account_kubeconfig(shipped.NAMESPACE, shipped.NAME)
            start(servers)
            progress("Registering the APIService")
            self._admin.register(servers)
        start(self._named("kube-controller-manager"))

    def _launches(self) -> dict[str, Launch]:
        stored = (self.directory / _folder.LAUNCHES).read_bytes()
        return {launch.name: launch for launch in msgspec.json.decode(stored, type=list[Launch])}

    def _named(self, prefix: str) -> list[str]:
        return [name for name in self._launches() if name.startswith(prefix)]

    def _can_be_ready(self, name: str) -> bool:
        """Return whether the processes that this one depends on are running."""
        members = self._named("etcd-")
        quorum = 2 * sum(map(self.running, members)) > len(members)
        if name.startswith("etcd-"):
            return quorum
        if name.startswith("server-"):
            return quorum and self.running(APISERVER) and self._can_be_ready(APISERVER)
        if name == APISERVER:
            return all(self.running(each) for each in self._launches() if each.endswith("-etcd"))
        return name != "kube-controller-manager" or self.running(APISERVER)

    def _write_kubeconfig(self, path: Path, token: str, namespace: str) -> None:
        server = url(self._launches()[APISERVER].port)
        _folder.write_kubeconfig(
            path,
            server=server,
            ca=self.pki.cluster_ca.certificate,
            user={"token": token},
            namespace=namespace,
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
