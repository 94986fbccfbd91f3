"""Tells the resource and the scope of a kind, from what a test has said and from Kubernetes' conventions."""

from collections.abc import Iterable

from vnodeslice._controller.objects import is_built_in

_CLUSTER_SCOPED = {
    "APIService",
    "CertificateSigningRequest",
    "ClusterRole",
    "ClusterRoleBinding",
    "CSIDriver",
    "CSINode",
    "CustomResourceDefinition",
    "IngressClass",
    "MutatingWebhookConfiguration",
    "Namespace",
    "Node",
    "PersistentVolume",
    "PriorityClass",
    "RuntimeClass",
    "SelfSubjectAccessReview",
    "StorageClass",
    "SubjectAccessReview",
    "TokenReview",
    "ValidatingWebhookConfiguration",
    "VolumeAttachment",
}


class FakeDiscovery:
    def __init__(self, resources: Iterable[str], cluster_scoped: Iterable[str]) -> None:
        self._resources = set(resources)
        self._cluster_scoped = set(cluster_scoped)
        self._by_kind: dict[tuple[str, str], str] = {}

    def learn(self, resource: str, kind: str) -> None:
        self._by_kind[api_version_of(resource), kind] = resource

    def resource_of(self, api_version: str, kind: str) -> str:
        names = [f"{api_version}/{plural}" for plural in _plurals(kind)]
        guess = next((name for name in names if name in self._resources), names[0])
        return self._by_kind.get((api_version, kind), guess)

    def is_namespaced(self, resource: str) -> bool:
        api_version = api_version_of(resource)
        kinds = self._cluster_scoped | (set() if is_custom(resource) else _CLUSTER_SCOPED)
        return all(self.resource_of(api_version, kind) != resource for kind in kinds)


def api_version_of(resource: str) -> str:
    return resource.rpartition("/")[0]


def is_custom(resource: str) -> bool:
    return not is_built_in(api_version_of(resource))


def _plurals(kind: str) -> list[str]:
    """The likeliest comes first."""
    name = kind.lower()
    if name == "endpoints":
        return [name]
    if name.endswith("y") and name[-2:-1] not in "aeiou":
        return [f"{name[:-1]}ies", f"{name}s", name]
    if name.endswith(("s", "x", "ch", "sh")):
        return [f"{name}es", f"{name}s", name]
    return [f"{name}s", f"{name}es", name]
