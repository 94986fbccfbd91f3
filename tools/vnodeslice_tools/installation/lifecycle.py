"""Installs, upgrades and uninstalls, in an order that never leaves the APIService without a backend."""

from datetime import UTC, datetime

from vnodeslice_tools import shipped
from vnodeslice_tools.cluster import Cluster, object_path, wait_until
from vnodeslice_tools.installation import certificates, jobs, live, preflight, registration, rendering
from vnodeslice_tools.installation.registration import Progress
from vnodeslice_tools.installation.rendering import MANAGED_BY, InstallSettings
from vnodeslice_tools.shipped import Manifest

_DELETE_SECONDS = 120


def install(
    cluster: Cluster, settings: InstallSettings, *, dry_run: bool, timeout_seconds: float, progress: Progress
) -> list[Manifest]:
    """Return the applied objects. If the cluster would reject any, only a missing Namespace is created."""
    namespace = settings.namespace
    preflight.refuse_helm_release(cluster, namespace)
    settings = preflight.settings_for(cluster, settings)
    authorities = ["serving"] if settings.external_etcd else ["serving", "etcd"]
    stores = {name: certificates.SecretStore(cluster, namespace, name) for name in authorities}
    now = datetime.now(UTC)
    cert_sets = {name: certificates.complete(store, namespace, name, now) for name, store in stores.items()}
    objects = rendering.render(settings, cert_sets)
    stale = []
    if not settings.external_etcd:
        stateful_set = shipped.pick(objects, "StatefulSet", shipped.ETCD)
        preflight.check_etcd_replicas(cluster, namespace, stateful_set)
        stale = preflight.plan_volumes(cluster, settings, stateful_set)

    existing = cluster.find(object_path(objects[0]))
    if existing and existing["metadata"].get("labels", {}).get(MANAGED_BY) != shipped.NAME:
        # The Namespace is not ours, and our Pod Security labels could block the other pods in it.
        del objects[0]
    elif not existing and not dry_run:
        cluster.apply(objects[0])
    for item in objects:
        # A dry run does not create the Namespace, so its objects are validated in `default` instead.
        use_default = dry_run and not existing and item["metadata"].get("namespace") == namespace
        changes = {"namespace": "default"} if use_default else {}
        if object_path(item) in map(object_path, stale):
            changes["name"] = f"{item['metadata']['name']}-new"  # The old object's fields are immutable.
        trial = cluster.apply(item | {"metadata": item["metadata"] | changes}, dry_run=True)
        if item["kind"] == "StatefulSet" and not changes:
            live.check_etcd_rollout(cluster, namespace, trial["spec"]["template"])
    if dry_run:
        return objects

    _delete_unbound(cluster, stale, progress)
    for name, store in stores.items():
        store.save_authority(cert_sets[name])
    *others, api_service = objects
    for item in others:
        cluster.apply(item)
    progress(f"Applied {len(others)} objects; waiting for the pods in {namespace}")
    registration.wait_for_pods(cluster, namespace, timeout_seconds, progress)
    registration.register(cluster, namespace, api_service, timeout_seconds, progress)
    return objects


def uninstall(cluster: Cluster, namespace: str, *, delete_data: bool) -> list[Manifest]:
    """Return the deleted objects. The Namespace is kept, since it may hold objects that are not ours."""
    preflight.refuse_helm_release(cluster, namespace)
    _, *base, api_service = rendering.base_in(namespace)
    setup = rendering.in_namespace(shipped.load(*jobs.FILES), namespace)
    objects = [api_service, *live.find_all(cluster, "batch/v1", "Job", namespace, jobs.SELECTOR)]
    objects += reversed([*base, *setup])
    if delete_data:
        objects += live.find_all(cluster, "v1", "Secret", namespace, f"{MANAGED_BY}={shipped.NAME}")
        objects += live.claims(cluster, namespace)
    # By default, deleting a Job leaves its pods.
    return [item for item in objects if cluster.delete(object_path(item), propagationPolicy="Background")]


def _delete_unbound(cluster: Cluster, stale: list[Manifest], progress: Progress) -> None:
    for item in stale:
        progress(f"Replacing the {item['kind']} {item['metadata']['name']}, which never got a volume")
        cluster.delete(object_path(item))

    def left() -> str | None:
        return next((f"{path} still exists" for path in map(object_path, stale) if cluster.find(path)), None)

    wait_until(left, "the old claims to be deleted", _DELETE_SECONDS)
