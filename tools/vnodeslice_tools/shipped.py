"""Loads the manifests that ship with vnodeslice, defines their object names, and builds and reads objects."""

import copy
import functools
from pathlib import Path
from typing import Any

import yaml

from vnodeslice._api.kinds import GROUP, VERSION

NAMESPACE = "vnodeslice-system"
NAME = "vnodeslice"  # the name of the server's Deployment, Service and ServiceAccount
ETCD = "vnodeslice-etcd"  # the name of etcd's StatefulSet and Service
PORT = 8443  # the port of the server's pods
API_SERVICE = f"{VERSION}.{GROUP}"
API_SERVICE_PATH = f"/apis/apiregistration.k8s.io/v1/apiservices/{API_SERVICE}"
METRICS_PATH = f"/apis/{GROUP}/{VERSION}/metrics"
MEMBER_ROLE = "vnodeslice-member"

Manifest = dict[str, Any]


def directory() -> Path:
    """Return the manifests' folder, which is inside the package in a wheel, and at a checkout's root."""
    package = Path(__file__).parent
    packaged = package / "manifests"
    return packaged if packaged.is_dir() else package.parents[1] / "manifests"


def load(*names: str) -> list[Manifest]:
    """Return the objects in the named manifest files."""
    return [item for name in names for item in copy.deepcopy(_parsed(name))]


@functools.cache
def _parsed(name: str) -> list[Manifest]:
    return list(yaml.safe_load_all((directory() / name).read_bytes()))


def base() -> list[Manifest]:
    """Return the same objects as `kubectl kustomize` on the base, in the order in which to apply them."""
    (kustomization,) = load("base/kustomization.yaml")
    return load(*(f"base/{name}" for name in kustomization["resources"]))


def pick(objects: list[Manifest], kind: str, name: str) -> Manifest:
    return next(item for item in objects if (item["kind"], item["metadata"]["name"]) == (kind, name))


def new_object(api_version: str, kind: str, **metadata: Any) -> Manifest:
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata}


def role_binding(cluster_role: str, namespace: str, account: str) -> Manifest:
    name = f"{cluster_role}-{account}"
    return new_object("rbac.authorization.k8s.io/v1", "RoleBinding", name=name, namespace=namespace) | {
        "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": cluster_role},
        "subjects": [{"kind": "ServiceAccount", "namespace": namespace, "name": account}],
    }


def condition(item: Manifest, name: str) -> Manifest:
    """Return the object's condition of this type, or an empty dict."""
    return next((each for each in item.get("status", {}).get("conditions") or () if each["type"] == name), {})


def container(workload: Manifest) -> Manifest:
    """Return the only container of one of our workloads."""
    first: Manifest = workload["spec"]["template"]["spec"]["containers"][0]
    return first


def server_port(deployment: Manifest | None) -> int:
    ports = container(deployment).get("ports", []) if deployment else []
    return next((port["containerPort"] for port in ports if port.get("name") == "https"), PORT)
