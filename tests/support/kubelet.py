"""Runs an installed Deployment, StatefulSet and Jobs as real processes, since a sandbox has no nodes.

Each "pod" gets its container's own command, arguments, variables, Secrets and service account. Only mount
paths, host names and ports are changed, to a folder and to loopback. Pods roll one at a time, and the
workload's status is kept as its controller would keep it.
"""

import base64
import re
import subprocess
import sys
import threading
import urllib.request
from datetime import UTC, datetime

import yaml

from tests.support.api import API, Api
from tests.support.waiting import wait_for
from vnodeslice_certs import write_file
from vnodeslice_tools import shipped
from vnodeslice_tools._text import log_tail
from vnodeslice_tools.sandbox import _binaries, _https, _launches, _ports

_PATHS = {"StatefulSet": f"statefulsets/{shipped.ETCD}", "Deployment": f"deployments/{shipped.NAME}"}
_FIRST_OFFSET = {2379: 10, 2380: 20, 2381: 30, 8443: 40, 10250: 40}


def loopback(tmp_path, port):
    """Return the arguments for a patch that keeps kube-apiserver from dialling a ClusterIP."""
    service = {"type": "ExternalName", "externalName": "localhost", "selector": None, "ports": None}
    patches = [
        {"kind": "Service", "metadata": {"name": shipped.NAME}, "spec": service},
        {
            "kind": "APIService",
            "metadata": {"name": shipped.API_SERVICE},
            "spec": {"service": {"port": port}},
        },
    ]
    path = tmp_path / "loopback.yaml"
    path.write_text(yaml.safe_dump_all(patches))
    return ["--patch", path]


def add_storage_class(api, name="standard", *, default=True):
    annotations = {"storageclass.kubernetes.io/is-default-class": str(default).lower()}
    body = {"metadata": {"name": name, "annotations": annotations}, "provisioner": "example.test/none"}
    api.create("/apis/storage.k8s.io/v1/storageclasses", body)


def rolled_out(workload):
    """Return the status of a workload whose pods are all up to date and available."""
    counts = dict.fromkeys(
        ["replicas", "updatedReplicas", "readyReplicas", "availableReplicas"], workload["spec"]["replicas"]
    )
    status = counts | {"observedGeneration": workload["metadata"]["generation"]}
    if workload["kind"] == "StatefulSet":
        return {"status": status | {"currentReplicas": counts["replicas"]}}
    reasons = {"Progressing": "NewReplicaSetAvailable", "Available": "MinimumReplicasAvailable"}
    conditions = [{"type": name, "status": "True", "reason": reason} for name, reason in reasons.items()]
    return {"status": status | {"conditions": conditions}}


class Kubelet:
    """A context manager. `port` stands in for the server's Service."""

    def __init__(self, sandbox, namespace, directory):
        self.sandbox, self.namespace, self.directory = sandbox, namespace, directory
        self.pods = {}
        self.error = None
        self._jobs = {}
        self._api = Api(sandbox)
        self._rolled_out = {}
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run)
        self._etcd_version = _binaries.etcd_version(sandbox.directory / "bin" / "etcd")
        self._old_etcd = self._etcd_version < (3, 5, 11)

    def __enter__(self):
        with _ports.claim_block() as listener:
            self.port = listener.getsockname()[1]
            replicas = [str(self.pod_port(8443, index)) for index in range(2)]
            self._balancer = subprocess.Popen(
                [sys.executable, "-m", "vnodeslice_tools._tcp_balancer", *replicas], stdin=listener
            )
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stopping.set()
        self._thread.join()
        for process in [self._balancer, *self.pods.values(), *self._jobs.values()]:
            process.kill()
            process.wait()
        if self.error:
            raise self.error

    def pod_port(self, container_port, index):
        return self.port + _FIRST_OFFSET[container_port] + index

    def mounted(self, secret, key):
        return self.directory / "secrets" / secret / key

    def _run(self):
        try:
            while not self._stopping.wait(0.2):
                found = {kind: self._api.get(self._path(kind)) for kind in _PATHS}
                self._mount_secrets()
                self._run_jobs()
                for kind, reply in found.items():
                    if reply.ok:
                        self._roll_out(reply.json())
                    elif self._rolled_out.pop(kind, None):
                        for pod in [pod for pod in self.pods if pod[0] == kind]:
                            self.pods[pod].kill()
                            self.pods.pop(pod).wait()
        except Exception as error:
            print(f"the kubelet failed: {error}", file=sys.stderr)
            self.error = error

    def _path(self, kind):
        return f"/apis/apps/v1/namespaces/{self.namespace}/{_PATHS[kind]}"

    def _mount_secrets(self):
        for secret in self._api.read(f"/api/v1/namespaces/{self.namespace}/secrets")["items"]:
            for key, value in secret["data"].items() if secret["type"] == "kubernetes.io/tls" else ():
                path = self.mounted(secret["metadata"]["name"], key)
                path.parent.mkdir(parents=True, exist_ok=True)
                if not path.exists() or path.read_bytes() != base64.b64decode(value):
                    write_file(path, base64.b64decode(value), private=True)

    def job_command(self, job_spec):
        """Return the command of a Job's pod, with its service account."""
        container, account = (
            shipped.container({"spec": job_spec}),
            job_spec["template"]["spec"]["serviceAccountName"],
        )
        assert container["command"] == ["vnodeslice"]
        kubeconfig = self.sandbox.service_account_kubeconfig(self.namespace, account)
        return [sys.executable, "-m", "vnodeslice_tools", *container["args"], f"--kubeconfig={kubeconfig}"]

    def _run_jobs(self):
        path = f"/apis/batch/v1/namespaces/{self.namespace}/jobs"
        for job in self._api.read(path)["items"]:
            name, uid = job["metadata"]["name"], job["metadata"]["uid"]
            log = self.directory / f"{name}.log"
            if uid not in self._jobs:
                with log.open("ab") as file:
                    self._jobs[uid] = subprocess.Popen(
                        self.job_command(job["spec"]), stdout=file, stderr=file
                    )
            elif self._jobs[uid].poll() is not None and not job["status"]:
                assert self._jobs[uid].returncode == 0, log_tail(log)
                times = dict.fromkeys(["startTime", "completionTime"], f"{datetime.now(UTC):%FT%TZ}")
                # Kubernetes 1.30 refuses SuccessCriteriaMet on these Jobs, and later versions require it.
                old = int(self._api.read("/version")["minor"]) <= 30
                types = ["Complete"] if old else ["SuccessCriteriaMet", "Complete"]
                conditions = [{"type": each, "status": "True"} for each in types]
                status = times | {"succeeded": 1, "conditions": conditions}
                self._api.merge(f"{path}/{name}/status", {"status": status})

    def _roll_out(self, workload):
        kind, count, template = workload["kind"], workload["spec"]["replicas"], workload["spec"]["template"]
        secrets = [
            volume["secret"]["secretName"] for volume in template["spec"]["volumes"] if "secret" in volume
        ]
        if not all(self.mounted(secret, "").exists() for secret in secrets):
            return
        if self._rolled_out.get(kind) != template:
            batches = [[index] for index in range(count)] if kind in self._rolled_out else [range(count)]
            for batch in batches:
                for index in batch:
                    self._start(workload, index)
                for index in batch:
                    self._wait_until_ready(workload, index)
            self._rolled_out[kind] = template
        if workload["status"].get("observedGeneration") != workload["metadata"]["generation"]:
            self._api.merge(f"{self._path(kind)}/status", rolled_out(workload))

    def _start(self, workload, index):
        if old := self.pods.get((workload["kind"], index)):
            old.terminate()
            old.wait(60)
        name = f"{workload['metadata']['name']}-{index}"
        pod, container = workload["spec"]["template"]["spec"], shipped.container(workload)
        variables = {variable["name"]: variable.get("value", name) for variable in container["env"]}
        secrets = {v["name"]: v["secret"]["secretName"] for v in pod["volumes"] if "secret" in v}

        def local(argument):
            argument = re.sub(r"\$\((\w+)\)", lambda match: variables[match[1]], argument)
            for mount in container["volumeMounts"]:
                secret = secrets.get(mount["name"])
                folder = self.mounted(secret, "") if secret else self.directory / name / mount["name"]
                folder.mkdir(parents=True, exist_ok=True)
                if f"={mount['mountPath']}/" in argument:
                    return argument.replace(f"={mount['mountPath']}/", f"={folder}/")
            member = rf"{shipped.ETCD}-(\d)\.{shipped.ETCD}\.{self.namespace}\.svc:(\d+)"
            argument = re.sub(member, lambda m: f"127.0.0.1:{self.pod_port(int(m[2]), int(m[1]))}", argument)
            argument = re.sub(
                r"(?<=[:=])(2379|2380|2381|8443|10250)$",
                lambda m: str(self.pod_port(int(m[1]), index)),
                argument,
            )
            assert ".svc" not in argument, f"{argument} names a host that does not exist on loopback"
            return argument.replace("0.0.0.0", "127.0.0.1")

        if container["command"][0] == "etcd":
            flags = _launches.etcd_flags(workload, self._etcd_version)
            command = [self.sandbox.directory / "bin" / "etcd", *map(local, flags)]
        else:
            arguments = [*container["command"][1:], *map(local, container["args"])]
            kubeconfig = self.sandbox.service_account_kubeconfig(self.namespace, pod["serviceAccountName"])
            command = [sys.executable, "-m", "vnodeslice_tools", *arguments, f"--kubeconfig={kubeconfig}"]
        with (self.directory / f"{name}.log").open("ab") as log:
            self.pods[workload["kind"], index] = subprocess.Popen(command, stdout=log, stderr=log)

    def _wait_until_ready(self, workload, index):
        container = shipped.container(workload)
        ports = {port["name"]: port["containerPort"] for port in container["ports"]}
        log = self.directory / f"{workload['metadata']['name']}-{index}.log"

        def passes(probe):
            assert self.pods[workload["kind"], index].poll() is None, log_tail(log)
            port, path = self.pod_port(ports[probe["port"]], index), probe["path"]
            if probe["scheme"] == "HTTPS":
                return _https.request(port, path, ca=self.mounted("vnodeslice-serving", "ca.crt"))[0] == 200
            try:
                with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
                    f"http://127.0.0.1:{port}{'/health' if self._old_etcd else path}", timeout=5
                ):
                    return True
            except OSError:
                return False

        for name in ("startupProbe", "readinessProbe", "livenessProbe"):
            wait_for(lambda name=name: passes(container[name]["httpGet"]), f"{name}, see {log}", 90, 0.2)


class Heartbeats(threading.Thread):
    """One member that renews its lease through kube-apiserver every 50 ms, and records the failures."""

    def __init__(self, sandbox):
        super().__init__()
        self.api, self.failures, self.stopping = Api(sandbox), [], threading.Event()
        self.path = f"{API}/namespaces/default"
        self.api.create(f"{self.path}/rings", {"metadata": {"name": "web"}, "spec": {"slices": 4}})
        member = {"metadata": {"name": "m"}, "spec": {"ring": "web", "identity": "m"}}
        self.uid = self.api.create(f"{self.path}/members", member)["metadata"]["uid"]

    def run(self):
        while not self.stopping.wait(0.05):
            reply = self.api.post(
                f"{self.path}/heartbeats", json={"spec": {"member": {"name": "m", "uid": self.uid}}}
            )
            if not reply.ok:
                self.failures.append(reply.text)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stopping.set()
        self.join()
