"""Where a CA and its leaves are kept, in a folder or in a cluster's Secrets, and their rotation there."""

import math
from datetime import datetime, timedelta
from pathlib import Path
from typing import Protocol, cast

from vnodeslice_certs import KeyPair, PairFiles, Step, Trust, describe, read_file, write_file
from vnodeslice_tools import shipped
from vnodeslice_tools.cluster import Cluster, object_path
from vnodeslice_tools.errors import ToolError
from vnodeslice_tools.installation import live, rendering


class Store(Protocol):
    """Holds one of the two CAs, `serving` or `etcd`."""

    def load(self) -> Trust | None: ...

    def save(self, trust: Trust) -> None: ...

    def is_whole(self, trust: Trust) -> bool:
        """False if the last `save` was cut short."""

    def unfinished(self) -> str | None:
        """Any sign that what was last saved has not reached every process."""


def _leaf_names(authority: str) -> list[str]:
    return list(rendering.wanted_leaves(shipped.NAMESPACE)[authority])


class Folder:
    def __init__(self, directory: Path, authority: str) -> None:
        self._directory = directory
        self._own = PairFiles.named(directory, f"{authority}-ca")
        self._leaves = {name: PairFiles.named(directory, name) for name in _leaf_names(authority)}

    def files(self) -> list[Path]:
        return [path for pair in (self._own, *self._leaves.values()) for path in (pair.certificate, pair.key)]

    def load(self) -> Trust | None:
        if not any(path.exists() for path in self.files()):
            return None
        leaves = {name: files.read() for name, files in self._leaves.items() if files.certificate.exists()}
        bundle = self._own.certificate
        return Trust.parse(read_file(bundle), read_file(self._own.key), leaves, str(bundle))

    def save(self, trust: Trust) -> None:
        stored = self.load()
        self._directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        # Both sets of keys first, so that the bundle never holds a CA whose key is missing.
        write_file(self._own.key, trust.keys_pem + (stored.keys_pem if stored else b""), private=True)
        write_file(self._own.certificate, trust.bundle_pem, private=False)
        write_file(self._own.key, trust.keys_pem, private=True)
        for name, pair in trust.leaves.items():
            self._leaves[name].write(pair)

    def is_whole(self, trust: Trust) -> bool:
        return True  # the bundle that everyone reads is the CA's own file

    def unfinished(self) -> str | None:
        return None


class Secrets:
    def __init__(self, cluster: Cluster, namespace: str, authority: str) -> None:
        self._cluster = cluster
        self._namespace = namespace
        self._authority = authority
        self._version: str | None = None

    def load(self) -> Trust | None:
        found = {
            name: live.secret(self._cluster, self._namespace, name) for name in _leaf_names(self._authority)
        }
        present = {name: item for name, item in found.items() if item}
        own = live.secret(self._cluster, self._namespace, f"{self._authority}-ca")
        if own is None:
            if present:
                names = ", ".join(map(rendering.secret_name, present))
                raise ToolError(
                    f"{self._namespace} holds the Secret {names} but not its CA, so something else issues "
                    "it, such as cert-manager or the keeper of an external etcd; manage it that way"
                )
            return None
        if self._authority == "etcd" and live.external_etcd_servers(self._cluster, self._namespace):
            raise ToolError("the server runs on an external etcd; give `install` its new certificates")
        self._version = own["metadata"]["resourceVersion"]
        leaves = {name: read_pair(item) for name, item in present.items()}
        source = f"the Secret {own['metadata']['name']}"
        return Trust.parse(live.secret_value(own, "ca.crt"), live.secret_value(own, "ca.key"), leaves, source)

    def save_authority(self, trust: Trust) -> None:
        """Fails if someone else has made or changed the CA since `load`."""
        own = rendering.secrets(self._namespace, self._authority, trust)[0]
        if self._version is None:
            self._cluster.create([own])
        else:
            own["metadata"]["resourceVersion"] = self._version
            self._version = self._cluster.apply(own)["metadata"]["resourceVersion"]

    def save(self, trust: Trust) -> None:
        self.save_authority(trust)
        items = rendering.secrets(self._namespace, self._authority, trust)
        for item in items[1:]:
            self._cluster.apply(item)
        if self._authority == "etcd":
            annotations = {rendering.CERTIFICATES_ANNOTATION: rendering.digest(items)}
            for item in live.workloads(self._cluster, self._namespace):
                self._cluster.merge(
                    object_path(item), {"spec": {"template": {"metadata": {"annotations": annotations}}}}
                )
        elif self._cluster.find(shipped.API_SERVICE_PATH):
            self._cluster.merge(
                shipped.API_SERVICE_PATH, {"spec": {"caBundle": rendering.encoded(trust.bundle_pem)}}
            )

    def is_whole(self, trust: Trust) -> bool:
        items = rendering.secrets(self._namespace, self._authority, trust)
        bundle = rendering.encoded(trust.bundle_pem)
        if any(self._cluster.get(object_path(item))["data"].get("ca.crt") != bundle for item in items[1:]):
            return False
        if self._authority == "etcd":
            templates = [item["spec"]["template"] for item in live.workloads(self._cluster, self._namespace)]
            marks = {
                t["metadata"].get("annotations", {}).get(rendering.CERTIFICATES_ANNOTATION) for t in templates
            }
            return marks <= {rendering.digest(items)}
        api_service = self._cluster.find(shipped.API_SERVICE_PATH)
        return api_service is None or api_service["spec"].get("caBundle") == bundle

    def unfinished(self) -> str | None:
        return live.unfinished_rollout(self._cluster, self._namespace) if self._authority == "etcd" else None


def read_pair(secret: shipped.Manifest) -> KeyPair:
    certificate, key = live.secret_value(secret, "tls.crt"), live.secret_value(secret, "tls.key")
    return KeyPair.parse(certificate, key, f"the Secret {secret['metadata']['name']}")


def complete(store: Store | None, namespace: str, authority: str, now: datetime) -> Trust:
    """What the store holds, with whatever is missing or near its end made anew. Nothing is saved."""
    trust = (store.load() if store else None) or Trust.new(f"{shipped.NAME}-{authority}-ca", now)
    return trust.completed(rendering.wanted_leaves(namespace)[authority], now)


def for_namespace(directory: Path, namespace: str, authority: str) -> Trust:
    """A folder's certificates exactly as they are, if they suit an installation in this namespace."""
    trust = Folder(directory, authority).load()
    for name, leaf in rendering.wanted_leaves(namespace)[authority].items():
        if trust is None or name not in trust.leaves:
            raise ToolError(f"{directory} has no {name}.crt; `vnodeslice certs issue` makes it")
        if leaf.hosts and leaf.hosts[0] not in describe(trust.leaves[name].certificate).hosts:
            raise ToolError(
                f"{directory / name}.crt is not for {leaf.hosts[0]}; issue it with `-n {namespace}`"
            )
    return cast(Trust, trust)


def renew(store: Store, now: datetime) -> None:
    store.save(_existing(store).renewed(now))


def advance(store: Store, settle: timedelta, now: datetime) -> tuple[Step | None, Step]:
    """Take one step in replacing the CA. Returns it, or None if it only finished the last; and the next."""
    trust = _existing(store)
    if not store.is_whole(trust):
        store.save(trust)
        return None, trust.next_step
    if problem := store.unfinished():
        raise ToolError(f"the last change has not reached every pod: {problem}")
    if trust.last_step_at and (left := trust.last_step_at + settle - now) > timedelta():
        raise ToolError(
            f"the last step may still be on its way; try again in {math.ceil(left.total_seconds())} s"
        )
    advanced = trust.advanced(now)
    store.save(advanced)
    return trust.next_step, advanced.next_step


def _existing(store: Store) -> Trust:
    trust = store.load()
    if trust is None or not trust.leaves:
        raise ToolError(
            "found no certificates to rotate; `vnodeslice install` or `vnodeslice certs issue` makes them"
        )
    return trust
