"""Renders the objects of an installation from the shipped base manifests, without contacting a cluster."""

import base64
import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from vnodeslice._api.kinds import GROUP
from vnodeslice_certs import CertificateSet, KeyPair, Leaf
from vnodeslice_tools import shipped
from vnodeslice_tools.cluster import check_name
from vnodeslice_tools.errors import ToolError
from vnodeslice_tools.shipped import Manifest

MANAGED_BY = "app.kubernetes.io/managed-by"
# etcd reads its CA only at start, so a change of these certificates must restart the pods.
CERTIFICATES_ANNOTATION = f"{GROUP}/etcd-certificates"


@dataclass(frozen=True)
class ExternalEtcd:
    servers: str
    bundle: bytes
    client: KeyPair

    def __post_init__(self) -> None:
        for server in self.servers.split(","):
            try:
                address = urlsplit(server)
                valid = address.scheme == "https" and address.hostname and address.port and not address.path
            except ValueError:
                valid = False
            if not valid:
                raise ToolError(f"an etcd server must be https://HOST:PORT, not {server!r}")


@dataclass(frozen=True, kw_only=True)
class InstallSettings:
    namespace: str
    image: str
    storage_class: str | None = None
    external_etcd: ExternalEtcd | None = None
    patches: Sequence[Manifest] = ()

    def __post_init__(self) -> None:
        check_name("namespace", self.namespace)
        if not re.fullmatch(r"[\w][\w.:/@-]*", self.image, re.ASCII):
            raise ToolError(f"{self.image!r} is not a valid image name")


def wanted_leaves(namespace: str) -> dict[str, dict[str, Leaf]]:
    """Return the leaf certificates that each of the two CAs must sign."""
    members = [f"{shipped.ETCD}-{index}.{shipped.ETCD}.{namespace}.svc" for index in range(3)]
    # Loopback is for `kubectl port-forward`, and for etcdctl in a member's pod.
    loopback = ["localhost", "127.0.0.1"]
    return {
        "serving": {"serving": Leaf(shipped.NAME, [f"{shipped.NAME}.{namespace}.svc", *loopback])},
        "etcd": {
            "etcd": Leaf(shipped.ETCD, [*members, *loopback], client=True),
            "etcd-client": Leaf(f"{shipped.ETCD}-client", client=True),
        },
    }


def secret_name(name: str) -> str:
    return f"{shipped.NAME}-{name}"


def encoded(data: bytes) -> str:
    return base64.b64encode(data).decode()


def secrets(namespace: str, authority: str, cert_set: CertificateSet) -> list[Manifest]:
    """Return the CA's Secret, which no pod mounts, followed by the Secrets of its leaves."""
    own = _secret(
        namespace, f"{authority}-ca", "Opaque", {"ca.crt": cert_set.bundle_pem, "ca.key": cert_set.keys_pem}
    )
    return [
        own,
        *(_leaf_secret(namespace, name, pair, cert_set.bundle_pem) for name, pair in cert_set.leaves.items()),
    ]


def digest(items: list[Manifest]) -> str:
    """Hash the certificates in these Secrets. Private keys are never included."""
    public = sorted(value for item in items for key, value in item["data"].items() if key.endswith(".crt"))
    return hashlib.sha256("".join(public).encode()).hexdigest()[:16]


def base_in(namespace: str) -> list[Manifest]:
    """Return the base in another namespace. The name appears in fields, arguments and host names alike."""
    return list(json.loads(json.dumps(shipped.base()).replace(shipped.NAMESPACE, namespace)))


def render(settings: InstallSettings, cert_sets: Mapping[str, CertificateSet]) -> list[Manifest]:
    """Return every object in the order in which to apply it: the Namespace first, the APIService last."""
    namespace, external = settings.namespace, settings.external_etcd
    objects = base_in(namespace)
    if external:
        objects = [item for item in objects if item["metadata"]["name"] != shipped.ETCD]
        _etcd_variable(shipped.pick(objects, "Deployment", shipped.NAME))["value"] = external.servers
        etcd_secrets = [_leaf_secret(namespace, "etcd-client", external.client, external.bundle)]
    else:
        etcd_secrets = secrets(namespace, "etcd", cert_sets["etcd"])
    objects[1:1] = [*secrets(namespace, "serving", cert_sets["serving"]), *etcd_secrets]
    objects[0]["metadata"]["labels"][MANAGED_BY] = shipped.NAME
    objects[-1]["spec"]["caBundle"] = encoded(cert_sets["serving"].bundle_pem)
    for item in objects:
        if item["kind"] in {"Deployment", "StatefulSet"}:
            shipped.container(item)["image"] = settings.image
            item["spec"]["template"]["metadata"]["annotations"] = {
                CERTIFICATES_ANNOTATION: digest(etcd_secrets)
            }
            for claim in item["spec"].get("volumeClaimTemplates", []) if settings.storage_class else ():
                claim["spec"]["storageClassName"] = settings.storage_class
    for patch in settings.patches:
        _patch(objects, patch)
    return objects


def etcd_servers(deployment: Manifest) -> str:
    return str(_etcd_variable(deployment).get("value", ""))


def _etcd_variable(deployment: Manifest) -> Manifest:
    variables = shipped.container(deployment).get("env", [])
    return next((variable for variable in variables if variable["name"] == "ETCD_SERVERS"), {})


def _leaf_secret(namespace: str, name: str, pair: KeyPair, bundle: bytes) -> Manifest:
    data = {"tls.crt": pair.certificate_pem, "tls.key": pair.key_pem, "ca.crt": bundle}
    return _secret(namespace, name, "kubernetes.io/tls", data)


def _secret(namespace: str, name: str, kind: str, data: dict[str, bytes]) -> Manifest:
    labels = {MANAGED_BY: shipped.NAME}
    secret = shipped.new_object("v1", "Secret", name=secret_name(name), namespace=namespace, labels=labels)
    return secret | {"type": kind, "data": {key: encoded(value) for key, value in data.items()}}


def _patch(objects: list[Manifest], patch: Any) -> None:
    try:
        target = (patch["kind"], patch["metadata"]["name"])
    except (KeyError, TypeError):
        raise ToolError("each patch must be a mapping with a kind and a metadata.name") from None
    for index, item in enumerate(objects):
        if (item["kind"], item["metadata"]["name"]) == target:
            objects[index] = _merged(item, patch)
            return
    raise ToolError(f"a patch names the {target[0]} {target[1]!r}, which is not among the objects to install")


def _merged(base: Any, patch: Any) -> Any:
    """Apply a JSON merge patch, but merge lists of named items by name, as Kubernetes does for containers."""
    if isinstance(patch, dict):
        merged = dict(base) if isinstance(base, dict) else {}
        for key, value in patch.items():
            if value is None:
                merged.pop(key, None)
            else:
                merged[key] = _merged(merged.get(key), value)
        return merged
    if _is_named_list(base) and _is_named_list(patch):
        return list(
            _merged({item["name"]: item for item in base}, {item["name"]: item for item in patch}).values()
        )
    return patch


def _is_named_list(value: Any) -> bool:
    return (
        isinstance(value, list)
        and bool(value)
        and all(isinstance(i, dict) and isinstance(i.get("name"), str) for i in value)
    )
