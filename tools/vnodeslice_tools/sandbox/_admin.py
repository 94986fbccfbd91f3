"""Sets up the sandbox's cluster as its administrator, and checks whether each process is ready."""

import base64
import json
import secrets
import time
from collections.abc import Callable
from typing import Any

from vnodeslice._api.kinds import API_VERSION, GROUP
from vnodeslice_tools import shipped
from vnodeslice_tools._text import log_tail
from vnodeslice_tools.cluster import object_path
from vnodeslice_tools.sandbox import _https
from vnodeslice_tools.sandbox._pki import Pki
from vnodeslice_tools.sandbox._processes import Processes, SandboxError

APISERVER = "kube-apiserver"
_READY_TIMEOUT_SECONDS = 120
_TOKEN_SECONDS = 365 * 86_400
_APPLY = "?fieldManager=vnodeslice-sandbox&force=true"
_DISCOVERY = "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList,application/json"


class Admin:
    def __init__(self, processes: Processes, pki: Pki) -> None:
        self._processes = processes
        self._pki = pki

    def prepare_cluster(self) -> None:
        """Apply the parts of the base manifests that need no node."""
        for path in ("default", "kube-system/configmaps/extension-apiserver-authentication"):
            self._await_path(f"/api/v1/namespaces/{path}")
        for name in ("namespace", "rbac", "user-roles", "flowcontrol"):
            for item in shipped.load(f"base/{name}.yaml"):
                self._apply(item)

    def register(self, servers: list[str]) -> None:
        """Create the APIService. The servers must be ready: the aggregator never retries an OpenAPI 404."""
        (api_service,) = shipped.load("base/apiservice.yaml")
        bundle = self._pki.serving_ca.certificate.read_bytes()
        api_service["spec"]["caBundle"] = base64.b64encode(bundle).decode()
        api_service["spec"]["service"]["port"] = self._processes.get("balancer").port
        self._apply(_touched_service())
        self._apply(api_service)
        self.await_api(servers)
        self._await(self._discovery_problem, "kube-apiserver's discovery of the API", [*servers, APISERVER])

    def account_token(self, namespace: str, name: str) -> str:
        account = shipped.new_object("v1", "ServiceAccount", name=name, namespace=namespace)
        self._apply(account)
        reply = self._send(
            "POST", f"{object_path(account)}/token", {"spec": {"expirationSeconds": _TOKEN_SECONDS}}
        )
        return str(reply["status"]["token"])

    def grant_member(self, namespace: str, name: str) -> None:
        self._apply(shipped.role_binding(shipped.MEMBER_ROLE, namespace, name))
        wanted = {"namespace": namespace, "group": GROUP, "resource": "heartbeats", "verb": "create"}
        review = {"spec": {"user": f"system:serviceaccount:{namespace}:{name}", "resourceAttributes": wanted}}

        def denied() -> str | None:
            reply = self._send("POST", "/apis/authorization.k8s.io/v1/subjectaccessreviews", review)
            return None if reply["status"]["allowed"] else "still not allowed"

        self._await(denied, "the member role to be granted", [APISERVER])

    def await_ready(self, name: str) -> None:
        if name != "balancer":  # the balancer inherits a socket that is already listening
            self._await(lambda: self._readiness_problem(name), f"{name} to be ready", [name])

    def await_api(self, servers: list[str]) -> None:
        last_touch = 0.0

        def problem() -> str | None:
            nonlocal last_touch
            status, text = self._request("GET", f"/apis/{API_VERSION}/rings?limit=1")
            if status == 503 and time.monotonic() - last_touch > 1:
                last_touch = time.monotonic()
                service = _touched_service()
                self._request("PATCH", object_path(service) + _APPLY, body=service)
            return _problem(status, text)

        self._await(problem, "the API to respond through kube-apiserver", [*servers, "balancer", APISERVER])

    def _readiness_problem(self, name: str) -> str | None:
        pki, port = self._pki, self._processes.get(name).port
        if "etcd" in name:
            # A read needs only a quorum. /health would also fail on a running member that is out of space.
            ca, key = pki.etcd_ca.certificate, {"key": base64.b64encode(b"ready").decode()}
            return _problem(
                *_https.request(port, "/v3/kv/range", ca=ca, client=pki.etcd_client, method="POST", body=key)
            )
        ca = (pki.serving_ca if name.startswith("server-") else pki.cluster_ca).certificate
        path = "/healthz" if name == "kube-controller-manager" else "/readyz"
        return _problem(*_https.request(port, path, ca=ca))

    def _discovery_problem(self) -> str | None:
        status, text = self._request("GET", "/apis", accept=_DISCOVERY)
        if status != 200:
            return text
        # Without aggregated discovery there are no items, and kube-apiserver proxies each discovery request.
        groups = json.loads(text).get("items")
        if groups is None or any(
            g["metadata"]["name"] == GROUP and g["versions"][0].get("resources") for g in groups
        ):
            return None
        return f"it lists no resources in {GROUP}"

    def _await_path(self, path: str) -> None:
        self._await(lambda: _problem(*self._request("GET", path)), path, [APISERVER])

    def _await(self, problem: Callable[[], str | None], what: str, needed: list[str]) -> None:
        """Poll until there is no problem. If a needed process exits, fail at once and show its log."""
        deadline = time.monotonic() + _READY_TIMEOUT_SECONDS
        while (last := problem()) is not None:
            for name in needed:
                if not self._processes.running(name):
                    raise SandboxError(f"{name} exited unexpectedly.\n{log_tail(self._processes.log(name))}")
            if time.monotonic() > deadline:
                tail = log_tail(self._processes.log(needed[0]))
                raise SandboxError(f"waited {_READY_TIMEOUT_SECONDS} s for {what}: {last.strip()}\n{tail}")
            time.sleep(0.1)

    def _apply(self, item: shipped.Manifest) -> None:
        self._send("PATCH", object_path(item) + _APPLY, item)

    def _send(self, method: str, path: str, body: Any) -> Any:
        status, text = self._request(method, path, body=body)
        if status not in {200, 201}:
            raise SandboxError(f"{method} {path} failed: {text}")
        return json.loads(text)

    def _request(self, method: str, path: str, **options: Any) -> tuple[int, str]:
        port, ca = self._processes.get(APISERVER).port, self._pki.cluster_ca.certificate
        return _https.request(
            port, path, ca=ca, client=self._pki.admin, method=method, timeout_seconds=30, **options
        )


def _problem(status: int, text: str) -> str | None:
    return None if status == 200 else text


def _touched_service() -> shipped.Manifest:
    """Return the Service with a new annotation. A change makes the aggregator probe now, not within 30 s."""
    service = shipped.new_object("v1", "Service", name=shipped.NAME, namespace=shipped.NAMESPACE)
    service["metadata"]["annotations"] = {f"{GROUP}/touched": secrets.token_hex(4)}
    # With a ClusterIP, kube-apiserver would dial a virtual IP that nothing routes to the sandbox.
    return service | {"spec": {"type": "ExternalName", "externalName": "localhost"}}
