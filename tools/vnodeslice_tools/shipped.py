"""The manifests that ship with vnodeslice, and the names that they use."""

from pathlib import Path
from typing import Any

import yaml

from vnodeslice._api.kinds import GROUP, VERSION

NAMESPACE = "vnodeslice-system"
NAME = "vnodeslice"  # of the server's Deployment, Service and ServiceAccount
API_SERVICE = f"{VERSION}.{GROUP}"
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
