"""The manifests that ship with vnodeslice, and the names that they use."""

from pathlib import Path
from typing import Any

import yaml

from vnodeslice._api.kinds import GROUP, VERSION

NAMESPACE = "vnodeslice-system"
NAME = "vnodeslice"  # of the server's Deployment, Service and ServiceAccount
ETCD = "vnodeslice-etcd"  # its StatefulSet and Service
API_SERVICE = f"{VERSION}.{GROUP}"
API_SERVICE_PATH = f"/apis/apiregistration.k8s.io/v1/apiservices/{API_SERVICE}"
MEMBER_ROLE = "vnodeslice-member"

Manifest = dict[str, Any]


def directory() -> Path:
    """The kustomize tree: inside the package when installed from a wheel, else in the checkout."""
    package = Path(__file__).parent
    packaged = package / "manifests"
    return packaged if packaged.is_dir() else package.parents[1] / "manifests"


def load(*names: str) -> list[Manifest]:
    """The objects in some of its files."""
    return [item for name in names for item in yaml.safe_load_all((directory() / name).read_bytes())]


def base() -> list[Manifest]:
    """What `kubectl kustomize` makes of the base, in the order in which to apply it."""
    (kustomization,) = load("base/kustomization.yaml")
    return load(*(f"base/{name}" for name in kustomization["resources"]))


def pick(objects: list[Manifest], kind: str, name: str) -> Manifest:
    return next(item for item in objects if (item["kind"], item["metadata"]["name"]) == (kind, name))


def container(workload: Manifest) -> Manifest:
    """The one container of our Deployment or StatefulSet."""
    first: Manifest = workload["spec"]["template"]["spec"]["containers"][0]
    return first
