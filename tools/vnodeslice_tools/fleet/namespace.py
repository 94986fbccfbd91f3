"""Creates the objects that a controller of ConfigMaps needs in a sandbox."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from vnodeslice._api.kinds import API_VERSION
from vnodeslice_tools.cluster import Cluster
from vnodeslice_tools.sandbox import Sandbox
from vnodeslice_tools.shipped import new_object

_RBAC = "rbac.authorization.k8s.io"


def prepare_namespace(
    sandbox: Sandbox, namespace: str, ring: str, ring_spec: dict[str, Any], config_maps: Iterable[str]
) -> Path:
    """Return the kubeconfig of a service account that may join the ring, and watch and patch ConfigMaps."""

    def item(api_version: str, kind: str, name: str, **fields: Any) -> dict[str, Any]:
        return new_object(api_version, kind, name=name, namespace=namespace) | fields

    rule = {"apiGroups": [""], "resources": ["configmaps"], "verbs": ["list", "watch", "patch"]}
    role = {"apiGroup": _RBAC, "kind": "Role", "name": ring}
    account = {"kind": "ServiceAccount", "namespace": namespace, "name": ring}
    with Cluster(sandbox.kubeconfig) as cluster:
        cluster.apply(new_object("v1", "Namespace", name=namespace))
        cluster.apply(item(f"{_RBAC}/v1", "Role", ring, rules=[rule]))
        cluster.apply(item(f"{_RBAC}/v1", "RoleBinding", ring, roleRef=role, subjects=[account]))
        kubeconfig = sandbox.service_account_kubeconfig(namespace, ring)
        sandbox.grant_member(namespace, ring)
        cluster.create([item(API_VERSION, "Ring", ring, spec=ring_spec)])
        cluster.create(item("v1", "ConfigMap", name) for name in config_maps)
    return kubeconfig
