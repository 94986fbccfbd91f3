"""Looks at the cluster before `install` changes it, to keep what is running and refuse what cannot work."""

from dataclasses import replace

from vnodeslice_tools import shipped
from vnodeslice_tools.cluster import Cluster
from vnodeslice_tools.errors import ToolError
from vnodeslice_tools.installation import certificates, live, rendering
from vnodeslice_tools.installation.rendering import ETCD_VERSION_ANNOTATION, ExternalEtcd, InstallSettings
from vnodeslice_tools.shipped import Manifest

_DEFAULT_CLASS = [f"storageclass.{beta}kubernetes.io/is-default-class" for beta in ("", "beta.")]


def refuse_helm_release(cluster: Cluster, namespace: str) -> None:
    deployment = live.workload(cluster, namespace, "Deployment")
    if deployment and (name := _annotation(deployment, "meta.helm.sh/release-name")):
        raise ToolError(f"vnodeslice belongs to the Helm release {name} in {namespace}, so use helm")


def settings_for(cluster: Cluster, settings: InstallSettings) -> InstallSettings:
    """Fill in what the user left out from the running installation, or else from the cluster."""
    deployment = live.workload(cluster, settings.namespace, "Deployment")
    if deployment is None:
        return replace(
            settings, openshift=settings.openshift or bool(cluster.find("/apis/security.openshift.io"))
        )
    security = deployment["spec"]["template"]["spec"].get("securityContext", {})
    settings = replace(
        settings,
        port=settings.port or shipped.server_port(deployment),
        openshift=settings.openshift or "runAsUser" not in security,
        external_etcd=_external_etcd(cluster, settings, deployment),
    )
    existing = live.workload(cluster, settings.namespace, "StatefulSet")
    if existing is None or settings.etcd_image:
        return settings
    image, version = shipped.container(existing)["image"], _annotation(existing, ETCD_VERSION_ANNOTATION)
    if version == rendering.CUSTOM_ETCD:
        return replace(settings, etcd_image=image)
    ours = _annotation(shipped.pick(shipped.base(), "StatefulSet", shipped.ETCD), ETCD_VERSION_ANNOTATION)
    # An image that has not run yet may be a mistake, which this installation corrects.
    status = existing["status"]
    has_run = status.get("readyReplicas") and status.get("currentRevision") == status.get("updateRevision")
    return replace(settings, kept_etcd_image=image) if version == ours and has_run else settings


def check_etcd_replicas(cluster: Cluster, namespace: str, stateful_set: Manifest) -> None:
    """Scaling does not change etcd's membership, so it can cost the quorum. A stopped etcd may be started."""
    existing, wanted = live.workload(cluster, namespace, "StatefulSet"), stateful_set["spec"]["replicas"]
    if existing and (replicas := existing["spec"]["replicas"]) not in {0, wanted}:
        raise ToolError(
            f"etcd has {replicas} replicas, and this would scale it to {wanted}. Nothing was changed. "
            'See "etcd has the wrong number of pods" in docs/operations/runbooks.md'
        )


def plan_volumes(cluster: Cluster, settings: InstallSettings, stateful_set: Manifest) -> list[Manifest]:
    """Check that etcd can get its volumes, and return the objects that must be deleted first.

    Claims and their templates are immutable. Those that never got a volume hold no data, so
    they are replaced. Otherwise the existing templates are put into `stateful_set`.
    """
    existing = live.workload(cluster, settings.namespace, "StatefulSet")
    spec, wanted = stateful_set["spec"], settings.storage_class
    prefixes = tuple(f"{each['metadata']['name']}-{shipped.ETCD}-" for each in spec["volumeClaimTemplates"])
    claims = [
        c for c in live.claims(cluster, settings.namespace) if c["metadata"]["name"].startswith(prefixes)
    ]
    templates = existing["spec"].get("volumeClaimTemplates", []) if existing else []
    bound = [claim for claim in claims if claim["spec"].get("volumeName")]
    has_data = bool(bound or (existing and existing["status"].get("readyReplicas")))
    changes_class = bool(wanted) and any(_class(each) != wanted for each in bound or templates)
    if has_data and changes_class:
        _check_class(cluster, wanted)
        current = _class((bound or templates)[0]) or "the default"
        raise ToolError(
            f"etcd's volumes already exist, and their storage class ({current}) cannot be changed. "
            "`vnodeslice uninstall --delete-data` deletes them, and with them every Ring"
        )
    if existing and not changes_class:
        spec["volumeClaimTemplates"] = templates
    if has_data:
        return []
    classes = {_class(each) for each in spec["volumeClaimTemplates"]}
    for name in classes:
        _check_class(cluster, name)
    if existing:
        return [existing, *claims] if changes_class else []
    return [claim for claim in claims if _class(claim) not in classes]


def _check_class(cluster: Cluster, name: str | None) -> None:
    classes = cluster.get("/apis/storage.k8s.io/v1/storageclasses")["items"]
    names = [each["metadata"]["name"] for each in classes]
    has_default = any(_annotation(each, key) == "true" for each in classes for key in _DEFAULT_CLASS)
    if name in names or (name is None and has_default):
        return
    # Volumes that an administrator has created need no StorageClass object.
    for volume in cluster.get("/api/v1/persistentvolumes")["items"]:
        if volume["status"].get("phase") == "Available" and (_class(volume) or "") == (name or ""):
            return
    missing = "default StorageClass" if name is None else f"StorageClass {name!r}"
    remedy = (
        f"Set --storage-class to one of: {', '.join(names)}" if names else "Create one, or set --etcd-servers"
    )
    raise ToolError(f"etcd needs volumes, but the cluster has no {missing}. {remedy}")


def _external_etcd(cluster: Cluster, settings: InstallSettings, deployment: Manifest) -> ExternalEtcd | None:
    """An upgrade never switches etcds, because replicas on two etcds could give a slice two owners."""
    servers = rendering.etcd_servers(deployment)
    if settings.external_etcd:
        if not set(servers.split(",")) & set(settings.external_etcd.servers.split(",")):
            raise ToolError(
                f"the server runs on another etcd, {servers}. Keep one of its addresses, or uninstall first"
            )
        return settings.external_etcd
    if live.external_etcd_servers(cluster, settings.namespace) is None:
        return None
    secret = live.secret(cluster, settings.namespace, "etcd-client")
    if secret is None:
        raise ToolError(
            f"the server runs on the external etcd {servers}, whose Secret is gone; set --etcd-servers"
        )
    return ExternalEtcd(servers, live.secret_value(secret, "ca.crt"), certificates.read_pair(secret))


def _class(item: Manifest) -> str | None:
    name: str | None = item["spec"].get("storageClassName")
    return name


def _annotation(item: Manifest, key: str) -> str:
    return str(item["metadata"].get("annotations", {}).get(key, ""))
