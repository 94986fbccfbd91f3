"""Stores a CA and its leaf certificates in a folder or in Secrets, and rotates them there."""

import math
from datetime import datetime, timedelta
from pathlib import Path
from typing import cast

from vnodeslice_certs import CertificateSet, KeyPair, PairFiles, Step, describe, read_file, write_file
from vnodeslice_tools import shipped
from vnodeslice_tools.cluster import Cluster, object_path
from vnodeslice_tools.errors import ToolError
from vnodeslice_tools.installation import live, rendering


def _leaf_names(authority: str) -> list[str]:
    return list(rendering.wanted_leaves(shipped.NAMESPACE)[authority])


class FolderStore:
    def __init__(self, directory: Path, authority: str) -> None:
        self._directory = directory
        self._ca_files = PairFiles.named(directory, f"{authority}-ca")
        self._leaves = {name: PairFiles.named(directory, name) for name in _leaf_names(authority)}

    def files(self) -> list[Path]:
        return [
            path for pair in (self._ca_files, *self._leaves.values()) for path in (pair.certificate, pair.key)
        ]

    def load(self) -> CertificateSet | None:
        if not any(path.exists() for path in self.files()):
            return None
        leaves = {name: files.read() for name, files in self._leaves.items() if files.certificate.exists()}
        bundle = self._ca_files.certificate
        return CertificateSet.parse(read_file(bundle), read_file(self._ca_files.key), leaves, str(bundle))

    def save(self, cert_set: CertificateSet) -> None:
        stored = self.load()
        self._directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        # Write the old and the new keys first, so that the bundle never has a CA whose key is missing.
        write_file(self._ca_files.key, cert_set.keys_pem + (stored.keys_pem if stored else b""), private=True)
        write_file(self._ca_files.certificate, cert_set.bundle_pem, private=False)
        write_file(self._ca_files.key, cert_set.keys_pem, private=True)
        for name, pair in cert_set.leaves.items():
            self._leaves[name].write(pair)


class SecretStore:
    def __init__(self, cluster: Cluster, namespace: str, authority: str) -> None:
        self._cluster = cluster
        self._namespace = namespace
        self._authority = authority
        self._version: str | None = None

    def load(self) -> CertificateSet | None:
        found = {
            name: live.secret(self._cluster, self._namespace, name) for name in _leaf_names(self._authority)
        }
        present = {name: item for name, item in found.items() if item}
        ca_secret = live.secret(self._cluster, self._namespace, f"{self._authority}-ca")
        if ca_secret is None:
            if present:
                names = ", ".join(map(rendering.secret_name, present))
                raise ToolError(
                    f"{self._namespace} has the Secret {names} but not its CA, so something else issues it, "
                    "such as cert-manager or the operator of an external etcd; rotate it there"
                )
            return None
        if self._authority == "etcd" and live.external_etcd_servers(self._cluster, self._namespace):
            raise ToolError("the server runs on an external etcd; pass its new certificates to `install`")
        self._version = ca_secret["metadata"]["resourceVersion"]
        leaves = {name: read_pair(item) for name, item in present.items()}
        source = f"the Secret {ca_secret['metadata']['name']}"
        return CertificateSet.parse(
            live.secret_value(ca_secret, "ca.crt"), live.secret_value(ca_secret, "ca.key"), leaves, source
        )

    def save_authority(self, cert_set: CertificateSet) -> None:
        """Save the CA's Secret. This fails if it has been created or changed since `load`."""
        ca_secret = rendering.secrets(self._namespace, self._authority, cert_set)[0]
        if self._version is None:
            self._cluster.create([ca_secret])
        else:
            ca_secret["metadata"]["resourceVersion"] = self._version
            self._version = self._cluster.apply(ca_secret)["metadata"]["resourceVersion"]

    def save(self, cert_set: CertificateSet) -> None:
        self.save_authority(cert_set)
        items = rendering.secrets(self._namespace, self._authority, cert_set)
        for item in items[1:]:
            self._cluster.apply(item)
        if self._authority == "serving" and self._cluster.find(shipped.API_SERVICE_PATH):
            self._cluster.merge(
                shipped.API_SERVICE_PATH, {"spec": {"caBundle": rendering.encoded(cert_set.bundle_pem)}}
            )

    def save_step(self, cert_set: CertificateSet) -> None:
        """Save a step of replacing the CA. etcd reads its CA only at start, so its steps restart the pods."""
        if self._authority != "etcd":
            self.save(cert_set)
            return
        live.check_etcd_rollout(self._cluster, self._namespace)
        self.save(cert_set)
        annotations = {rendering.CERTIFICATES_ANNOTATION: rendering.digest(cert_set)}
        for item in live.workloads(self._cluster, self._namespace):
            self._cluster.merge(
                object_path(item), {"spec": {"template": {"metadata": {"annotations": annotations}}}}
            )

    def is_fully_saved(self, cert_set: CertificateSet) -> bool:
        """Return False if the last step was interrupted."""
        items = rendering.secrets(self._namespace, self._authority, cert_set)
        bundle = rendering.encoded(cert_set.bundle_pem)
        if any(self._cluster.get(object_path(item))["data"].get("ca.crt") != bundle for item in items[1:]):
            return False
        if self._authority == "etcd":
            templates = [item["spec"]["template"] for item in live.workloads(self._cluster, self._namespace)]
            digests = {
                t["metadata"].get("annotations", {}).get(rendering.CERTIFICATES_ANNOTATION) for t in templates
            }
            if cert_set.next_step is Step.TRUST:
                digests.discard(None)  # The chart's pods have no annotation before their first rotation.
            return digests <= {rendering.digest(cert_set)}
        api_service = self._cluster.find(shipped.API_SERVICE_PATH)
        return api_service is None or api_service["spec"].get("caBundle") == bundle

    def pending_rollout(self) -> str | None:
        """Return a reason to think that the last step has not reached every pod, if there is one."""
        return live.unfinished_rollout(self._cluster, self._namespace) if self._authority == "etcd" else None


CertificateStore = FolderStore | SecretStore
"""A store holds one of the two CAs, `serving` or `etcd`, with its leaves."""


def read_pair(secret: shipped.Manifest) -> KeyPair:
    certificate, key = live.secret_value(secret, "tls.crt"), live.secret_value(secret, "tls.key")
    return KeyPair.parse(certificate, key, f"the Secret {secret['metadata']['name']}")


def complete(store: CertificateStore | None, namespace: str, authority: str, now: datetime) -> CertificateSet:
    """Return the stored certificates, reissuing any that are missing or expiring. Nothing is saved."""
    cert_set = (store.load() if store else None) or _new(authority, now)
    return cert_set.completed(rendering.wanted_leaves(namespace)[authority], now)


def for_namespace(directory: Path, namespace: str, authority: str) -> CertificateSet:
    """Return a folder's certificates unchanged, after checking that they are valid for this namespace."""
    cert_set = FolderStore(directory, authority).load()
    for name, leaf in rendering.wanted_leaves(namespace)[authority].items():
        if cert_set is None or name not in cert_set.leaves:
            raise ToolError(f"{directory} has no {name}.crt; `vnodeslice certs issue` creates it")
        if leaf.hosts and leaf.hosts[0] not in describe(cert_set.leaves[name].certificate).hosts:
            raise ToolError(
                f"{directory / name}.crt is not for {leaf.hosts[0]}; issue it with `-n {namespace}`"
            )
    return cast(CertificateSet, cert_set)


def renew(store: CertificateStore, now: datetime) -> None:
    store.save(_existing(store).renewed(now))


def renew_if_due(
    store: SecretStore, namespace: str, authority: str, now: datetime, *, create: bool
) -> list[str]:
    """Reissue the leaves that are missing or expiring, and return their names. Only `create` makes a CA.

    Running pods would not trust a new CA, so a periodic renewal must never make one.
    """
    stored = store.load()
    if stored is None and not create:
        raise ToolError(f"{namespace} has no Secret {rendering.secret_name(authority)}-ca to renew with")
    before = stored or _new(authority, now)
    cert_set = before.completed(rendering.wanted_leaves(namespace)[authority], now)
    issued = [name for name, pair in cert_set.leaves.items() if pair is not before.leaves.get(name)]
    if issued:
        store.save(cert_set)
    return issued


def advance(store: CertificateStore, settle: timedelta, now: datetime) -> tuple[Step | None, Step]:
    """Take one step of a CA rotation. Return that step (None if it repaired the last one) and the next."""
    cert_set = _existing(store)
    # A folder has only one copy of the bundle, and no pods to wait for.
    if isinstance(store, SecretStore):
        if not store.is_fully_saved(cert_set):
            store.save_step(cert_set)
            return None, cert_set.next_step
        if problem := store.pending_rollout():
            raise ToolError(f"the last change has not reached every pod: {problem}")
    if cert_set.last_step_at and (left := cert_set.last_step_at + settle - now) > timedelta():
        seconds = math.ceil(left.total_seconds())
        raise ToolError(f"the last step may still be propagating; try again in {seconds} s")
    advanced = cert_set.advanced(now)
    (store.save_step if isinstance(store, SecretStore) else store.save)(advanced)
    return cert_set.next_step, advanced.next_step


def _new(authority: str, now: datetime) -> CertificateSet:
    return CertificateSet.new(f"{shipped.NAME}-{authority}-ca", now)


def _existing(store: CertificateStore) -> CertificateSet:
    cert_set = store.load()
    if cert_set is None or not cert_set.leaves:
        raise ToolError(
            "found no certificates to rotate; `vnodeslice install` or `vnodeslice certs issue` creates them"
        )
    return cert_set
