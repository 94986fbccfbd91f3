"""Installs, upgrades and uninstalls, in an order that never leaves the APIService without a backend."""

from collections.abc import Callable
from dataclasses import replace
from datetime import UTC, datetime

from vnodeslice._api.kinds import API_VERSION
from vnodeslice_tools import shipped
from vnodeslice_tools.cluster import Cluster, ClusterError, TimedOut, object_path, wait_until
from vnodeslice_tools.errors import ToolError
from vnodeslice_tools.installation import certificates, live, rendering
from vnodeslice_tools.installation.rendering import MANAGED_BY, ExternalEtcd, InstallSettings
from vnodeslice_tools.shipped import Manifest

Progress = Callable[[str], None]


def install(
    cluster: Cluster, settings: InstallSettings, *, dry_run: bool, timeout_seconds: float, progress: Progress
) -> list[Manifest]:
    """Return the applied objects. If the cluster would reject any, only a missing Namespace is created."""
    namespace = settings.namespace
    settings = _keep_existing_etcd(cluster, settings)
    authorities = ["serving"] if settings.external_etcd else ["serving", "etcd"]
    stores = {name: certificates.SecretStore(cluster, namespace, name) for name in authorities}
    now = datetime.now(UTC)
    cert_sets = {name: certificates.complete(store, namespace, name, now) for name, store in stores.items()}
    objects = rendering.render(settings, cert_sets)
    _keep_volume_claims(cluster, settings, objects)

    existing = cluster.find(object_path(objects[0]))
    if existing and existing["metadata"].get("labels", {}).get(MANAGED_BY) != shipped.NAME:
        # The Namespace is not ours, and our Pod Security labels could block the other pods in it.
        del objects[0]
    elif not existing and not dry_run:
        cluster.apply(objects[0])
    for item in objects:
        # A dry run does not create the Namespace, so its objects are validated in `default` instead.
        use_default = dry_run and not existing and item["metadata"].get("namespace") == namespace
        trial = item | {"metadata": item["metadata"] | {"namespace": "default"}} if use_default else item
        cluster.apply(trial, dry_run=True)
    if dry_run:
        return objects

    for name, store in stores.items():
        store.save_authority(cert_sets[name])
    *others, api_service = objects
    for item in others:
        cluster.apply(item)
    registered = cluster.find(shipped.API_SERVICE_PATH) is not None
    progress(f"Applied {len(others)} objects; waiting for the pods in {namespace}")
    try:
        wait_until(lambda: live.unfinished_rollout(cluster, namespace), "the pods", timeout_seconds)
    except TimedOut as error:
        state = "is unchanged" if registered else "is not registered"
        raise ToolError(
            f"{error}\nThe APIService {state}. See `kubectl describe pods -n {namespace}`, and try again."
        ) from None
    progress("Registering the APIService")
    _register(cluster, api_service, timeout_seconds, undo=not registered)
    return objects


def uninstall(cluster: Cluster, namespace: str, *, delete_data: bool) -> list[Manifest]:
    """Return the deleted objects. The Namespace is kept, since it may hold objects that are not ours."""
    _, *objects = rendering.base_in(namespace)
    deleted = [item for item in reversed(objects) if cluster.delete(object_path(item))]
    if delete_data:
        selectors = {
            "Secret": f"{MANAGED_BY}={shipped.NAME}",
            "PersistentVolumeClaim": "app.kubernetes.io/name=vnodeslice,app.kubernetes.io/component=etcd",
        }
        for kind, selector in selectors.items():
            path = f"/api/v1/namespaces/{namespace}/{kind.lower()}s"
            for found in cluster.get(path, labelSelector=selector)["items"]:
                item = {"apiVersion": "v1", "kind": kind, "metadata": found["metadata"]}
                if cluster.delete(object_path(item)):
                    deleted.append(item)
    return deleted


def _register(cluster: Cluster, api_service: Manifest, timeout_seconds: float, *, undo: bool) -> None:
    def problem() -> str | None:
        # The Available condition is not enough, because its probe does not verify the certificate.
        try:
            cluster.get(f"/apis/{API_VERSION}/rings", limit=1)
        except ClusterError as error:
            return str(error)
        return None

    try:
        cluster.apply(api_service)
        wait_until(problem, "the API to respond through kube-apiserver", timeout_seconds)
    except BaseException as error:
        if undo:  # an unavailable APIService blocks the deletion of every namespace
            cluster.delete(shipped.API_SERVICE_PATH)
            if isinstance(error, TimedOut):
                raise ToolError(
                    f"{error}\nThe APIService has been removed again. Can kube-apiserver reach port 8443?"
                ) from None
        raise


def _keep_existing_etcd(cluster: Cluster, settings: InstallSettings) -> InstallSettings:
    """An upgrade never switches etcds, because replicas on two etcds could give a slice two owners."""
    deployment = live.workload(cluster, settings.namespace, "Deployment")
    if deployment is None:
        return settings
    servers = rendering.etcd_servers(deployment)
    if settings.external_etcd:
        if not set(servers.split(",")) & set(settings.external_etcd.servers.split(",")):
            raise ToolError(
                f"the server runs on another etcd, {servers}. Keep one of its addresses, or uninstall first"
            )
        return settings
    if live.external_etcd_servers(cluster, settings.namespace) is None:
        return settings
    secret = live.secret(cluster, settings.namespace, "etcd-client")
    if secret is None:
        raise ToolError(
            f"the server runs on the external etcd {servers}, whose Secret is gone; set --etcd-servers"
        )
    external = ExternalEtcd(servers, live.secret_value(secret, "ca.crt"), certificates.read_pair(secret))
    return replace(settings, external_etcd=external)


def _keep_volume_claims(cluster: Cluster, settings: InstallSettings, objects: list[Manifest]) -> None:
    """Reuse the existing volume claim templates. They are immutable, so --storage-class may be omitted."""
    existing = live.workload(cluster, settings.namespace, "StatefulSet")
    if existing is None or settings.external_etcd:
        return
    claims = existing["spec"].get("volumeClaimTemplates", [])
    if settings.storage_class and any(
        c["spec"].get("storageClassName") != settings.storage_class for c in claims
    ):
        raise ToolError("etcd's volumes already exist, and their storage class cannot be changed")
    shipped.pick(objects, "StatefulSet", shipped.ETCD)["spec"]["volumeClaimTemplates"] = claims
