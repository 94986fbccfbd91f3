"""Collects the doctor's facts through kube-apiserver. It changes nothing in the cluster."""

import asyncio
from collections.abc import Awaitable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from vnodeslice._api.kinds import API_VERSION
from vnodeslice._kube.errors import ApiError, Unreachable
from vnodeslice_tools import shipped
from vnodeslice_tools.cluster import Cluster, ClusterError, check_name, unless_missing
from vnodeslice_tools.doctor.access import server_permissions
from vnodeslice_tools.doctor.facts import Facts, Unknown
from vnodeslice_tools.errors import ToolError
from vnodeslice_tools.installation.rendering import secret_name
from vnodeslice_tools.shipped import Manifest

_T = TypeVar("_T")
_API = f"/apis/{API_VERSION}"
_RBAC = "/apis/rbac.authorization.k8s.io/v1"
_FLOW_CONTROL = "/apis/flowcontrol.apiserver.k8s.io/v1"
_OUR_PODS = f"app.kubernetes.io/name in ({shipped.NAME}, {shipped.NAME}-setup)"
_PAGE_ITEMS = 500


def collect_facts(
    kubeconfig: Path | None, context: str | None, namespace: str | None, timeout: float
) -> Facts:
    if namespace is not None:
        check_name("namespace", namespace)
    with Cluster(kubeconfig, context, timeout) as cluster:
        return cluster.run(_Collector(cluster).facts(namespace))


async def _or_unknown(call: Awaitable[_T]) -> _T | Unknown:
    try:
        return await call
    except ClusterError as error:
        match cause := error.__cause__:
            case ApiError(code=403):
                return Unknown(str(cause), "Run the doctor as a user who has this permission.", 403)
            case ApiError():
                return Unknown(str(error), "Run the doctor again.", error.code)
            case Unreachable():
                return Unknown(str(cause), "Run the doctor again, with a longer --timeout.")
        return Unknown(str(error))


class _Collector:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster

    async def facts(self, requested: str | None) -> Facts:
        api_service = await _or_unknown(self._find(shipped.API_SERVICE_PATH))
        if isinstance(api_service, Unknown) and api_service.code in {0, 401}:
            raise ToolError(f"cannot run any check: {api_service.reason}")
        namespace = await self._server_namespace(api_service, requested)
        core, apps, batch = (
            f"{root}/namespaces/{quote(namespace, safe='')}"
            for root in ("/api/v1", "/apis/apps/v1", "/apis/batch/v1")
        )
        calls: dict[str, Awaitable[Any]] = {
            "request_failure": self._real_request(),
            "samples": self._samples(),
            "rings": self._list(f"{_API}/rings"),
            "deployment": self._find(f"{apps}/deployments/{shipped.NAME}"),
            "stateful_set": self._find(f"{apps}/statefulsets/{shipped.ETCD}"),
            "pods": self._list(f"{core}/pods", labelSelector=_OUR_PODS),
            "cron_job": self._find(f"{batch}/cronjobs/{shipped.NAME}-renewal"),
            "jobs": self._list(f"{batch}/jobs"),
            "serving_secret": self._find(f"{core}/secrets/{secret_name('serving')}"),
            "etcd_secret": self._find(f"{core}/secrets/{secret_name('etcd')}"),
            "etcd_client_secret": self._find(f"{core}/secrets/{secret_name('etcd-client')}"),
            "member_role": self._find(f"{_RBAC}/clusterroles/{shipped.MEMBER_ROLE}"),
            "flow_schemas": self._list(f"{_FLOW_CONTROL}/flowschemas"),
            "priority_levels": self._list(f"{_FLOW_CONTROL}/prioritylevelconfigurations"),
        }
        found: dict[str, Any] = dict(
            zip(calls, await asyncio.gather(*map(_or_unknown, calls.values())), strict=True)
        )

        pod = found["deployment"]["spec"]["template"]["spec"] if isinstance(found["deployment"], dict) else {}
        account = f"system:serviceaccount:{namespace}:{pod.get('serviceAccountName', shipped.NAME)}"
        found["missing_permissions"] = await _or_unknown(self._missing_permissions(account, namespace))

        own, scope = "", _API
        if isinstance(found["rings"], Unknown) and found["rings"].code == 403:
            own = self._cluster.credentials.namespace
            scope = f"{_API}/namespaces/{quote(own, safe='')}"
            found["rings"] = await _or_unknown(self._list(f"{scope}/rings"))
        found["moving_slices"] = found["members"] = found["rings"]
        if not isinstance(found["rings"], Unknown):
            moving = "status.phase!=Active,status.phase!=Pending"
            found["moving_slices"] = await _or_unknown(
                self._list(f"{scope}/virtualnodeslices", fieldSelector=moving)
            )
            found["members"] = await _or_unknown(self._list(f"{scope}/members"))
        if found["request_failure"]:
            down = Unknown("this check needs the server, which does not respond", "Fix the failures above.")
            found |= {name: down for name in ("samples", "rings") if isinstance(found[name], Unknown)}
        return Facts(
            now=datetime.now(UTC),
            namespace=namespace,
            api_service=api_service,
            account=account,
            rings_namespace=own,
            **found,
        )

    async def _server_namespace(self, api_service: Manifest | Unknown | None, requested: str | None) -> str:
        if requested:
            return requested
        if isinstance(api_service, dict) and api_service["spec"].get("service"):
            return str(api_service["spec"]["service"]["namespace"])
        binding = await _or_unknown(self._find(f"{_RBAC}/clusterrolebindings/vnodeslice-server"))
        subjects = binding.get("subjects") if isinstance(binding, dict) else None
        return str(subjects[0].get("namespace", shipped.NAMESPACE)) if subjects else shipped.NAMESPACE

    async def _real_request(self) -> None:
        """A consistent list exercises TLS, both servers' authentication and authorization, and etcd."""
        try:
            await self._cluster.send("GET", f"{_API}/rings", {"limit": 1})
        except ClusterError as error:
            if error.code != 403:
                raise
            await self._cluster.send("GET", _API)  # any user may read discovery, which takes the same route

    async def _samples(self) -> list[Sample] | Unknown:
        text = await self._cluster.send_for_text("GET", shipped.METRICS_PATH)
        try:
            return [sample for family in text_string_to_metric_families(text) for sample in family.samples]
        except ValueError as error:
            return Unknown(f"the server's metrics cannot be read: {error}")

    async def _missing_permissions(self, account: str, namespace: str) -> list[str]:
        groups = ["system:authenticated", "system:serviceaccounts", f"system:serviceaccounts:{namespace}"]
        path = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
        missing = []
        for permission in server_permissions():
            spec = {"user": account, "groups": groups, "resourceAttributes": permission._asdict()}
            if not (await self._cluster.send("POST", path, body={"spec": spec}))["status"]["allowed"]:
                missing.append(str(permission))
        return missing

    async def _find(self, path: str) -> Manifest | None:
        return await unless_missing(self._cluster.send("GET", path))

    async def _list(self, path: str, **selectors: str) -> list[Manifest]:
        items: list[Manifest] = []
        params: dict[str, str | int] = {**selectors, "limit": _PAGE_ITEMS}
        while True:
            page = await self._cluster.send("GET", path, params)
            items += page["items"] or ()
            if not (token := page["metadata"].get("continue")):
                return items
            params["continue"] = token
