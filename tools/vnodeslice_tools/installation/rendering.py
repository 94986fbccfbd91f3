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
from vnodeslice_tools.installation import jobs
from vnodeslice_tools.shipped import Manifest

MANAGED_BY = "app.kubernetes.io/managed-by"
# etcd reads its CA only at start, so each step of replacing that CA must restart the pods.
CERTIFICATES_ANNOTATION = f"{GROUP}/etcd-certificates"
ETCD_VERSION_ANNOTATION = f"{GROUP}/etcd-version"
CUSTOM_ETCD = "custom"


@dataclass(frozen=True)
class ExternalEtcd:
    servers: str
    bundle: bytes = b""
    client: KeyPair | None = None
    """This is None if the user creates the Secret."""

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
    etcd_image: str | None = None
    kept_etcd_image: str | None = None
    """An earlier image of ours, which holds the same etcd and which etcd already runs."""
    port: int | None = None
    openshift: bool = False
    renewal: bool = True
    storage_class: str | None = None
    external_etcd: ExternalEtcd | None = None
    patches: Sequence[Manifest] = ()

    def __post_init__(self) -> None:
        check_name("namespace", self.namespace)
        for image in (self.image, self.etcd_image):
            if image is not None and not re.fullmatch(r"[\w][\w.:/@-]*", image, re.ASCII):
                raise ToolError(f"{image!r} is not a valid image name")
        if self.etcd_image and self.external_etcd:
            raise ToolError("--etcd-image does not apply to an external etcd")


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


def digest(cert_set: CertificateSet) -> str:
    """Return a value that changes at each step of replacing the CA, and not when a leaf is renewed."""
    return hashlib.sha256(cert_set.bundle_pem + cert_set.next_step.name.encode()).hexdigest()[:16]


def in_namespace(objects: list[Manifest], namespace: str) -> list[Manifest]:
    """Move shipped objects to another namespace. The name appears in fields, arguments and host names."""
    return list(json.loads(json.dumps(objects).replace(shipped.NAMESPACE, namespace)))


def base_in(namespace: str) -> list[Manifest]:
    return in_namespace(shipped.base(), namespace)


def render(settings: InstallSettings, cert_sets: Mapping[str, CertificateSet] | None) -> list[Manifest]:
    """Return every object in the order in which to apply it: the Namespace first, the APIService last.

    Without `cert_sets`, Jobs take the place of the Secrets and the APIService.
    """
    namespace, external = settings.namespace, settings.external_etcd
    objects = base_in(namespace)
    objects[0]["metadata"]["labels"][MANAGED_BY] = shipped.NAME
    deployment = shipped.pick(objects, "Deployment", shipped.NAME)
    _configure_pod(deployment, settings.image, settings)
    _set_port(deployment, shipped.pick(objects, "NetworkPolicy", shipped.NAME), settings.port)
    if external:
        objects = [item for item in objects if item["metadata"]["name"] != shipped.ETCD]
        _etcd_variable(deployment)["value"] = external.servers
    else:
        _configure_etcd(shipped.pick(objects, "StatefulSet", shipped.ETCD), settings)
    if cert_sets is None:
        del objects[-1]
    else:
        _add_certificates(objects, settings, cert_sets)
    for patch in settings.patches:
        if not _is_for_setup(patch):
            _patch(objects, patch)

    setup = in_namespace(shipped.load(*jobs.FILES), namespace) if settings.renewal else []
    if setup:
        jobs.complete(
            setup[-1], shipped.pick(objects, "Deployment", shipped.NAME), external_etcd=bool(external)
        )
    for patch in filter(_is_for_setup, settings.patches):
        _patch(setup, patch)
    if cert_sets is None:
        return [*objects, *setup, *jobs.first_run(setup[-1])]
    return [*objects[:-1], *setup, objects[-1]]


def _configure_pod(workload: Manifest, image: str, settings: InstallSettings) -> None:
    shipped.container(workload)["image"] = image
    if settings.openshift:
        for field in ("runAsUser", "runAsGroup", "fsGroup"):
            del workload["spec"]["template"]["spec"]["securityContext"][field]


def _configure_etcd(stateful_set: Manifest, settings: InstallSettings) -> None:
    _configure_pod(stateful_set, settings.etcd_image or settings.kept_etcd_image or settings.image, settings)
    if settings.etcd_image:
        stateful_set["metadata"]["annotations"][ETCD_VERSION_ANNOTATION] = CUSTOM_ETCD
    for claim in stateful_set["spec"]["volumeClaimTemplates"] if settings.storage_class else ():
        claim["spec"]["storageClassName"] = settings.storage_class


def _set_port(deployment: Manifest, policy: Manifest, port: int | None) -> None:
    if port in {None, shipped.PORT}:
        return
    server = shipped.container(deployment)
    server["args"] = [arg.replace(f"={shipped.PORT}", f"={port}") for arg in server["args"]]
    server["ports"][0]["containerPort"] = port
    # The default port stays open for the old pods of a rollout.
    policy["spec"]["ingress"][0]["ports"].append({"port": port})


def _add_certificates(
    objects: list[Manifest], settings: InstallSettings, cert_sets: Mapping[str, CertificateSet]
) -> None:
    namespace, external = settings.namespace, settings.external_etcd
    added = [item for name, cert_set in cert_sets.items() for item in secrets(namespace, name, cert_set)]
    if external and external.client:
        added.append(_leaf_secret(namespace, "etcd-client", external.client, external.bundle))
    objects[1:1] = added
    objects[-1]["spec"]["caBundle"] = encoded(cert_sets["serving"].bundle_pem)
    for item in objects:
        if item["kind"] in {"Deployment", "StatefulSet"} and not external:
            item["spec"]["template"]["metadata"]["annotations"] = {
                CERTIFICATES_ANNOTATION: digest(cert_sets["etcd"])
            }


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


def _target(patch: Any) -> tuple[str, str]:
    try:
        return patch["kind"], patch["metadata"]["name"]
    except (KeyError, TypeError):
        raise ToolError("each patch must be a mapping with a kind and a metadata.name") from None


def _is_for_setup(patch: Any) -> bool:
    """These patches come last, because the CronJob first copies fields from the patched Deployment."""
    return _target(patch) in [_target(item) for item in shipped.load(*jobs.FILES)]


def _patch(objects: list[Manifest], patch: Any) -> None:
    target = _target(patch)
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
