"""Provides `local` PersistentVolumes under a default StorageClass, which has no provisioner."""

import json
import uuid

from tests.cluster import machine, shell
from vnodeslice_tools.shipped import new_object

# This is enough for three etcd members, and for replacing them all.
_SPARE = 12


def provide():
    """Delete the volumes that were released, and make enough new ones."""
    default = {"storageclass.kubernetes.io/is-default-class": "true"}
    storage_class = new_object("storage.k8s.io/v1", "StorageClass", name="local", annotations=default)
    storage_class |= {
        "provisioner": "kubernetes.io/no-provisioner",
        "volumeBindingMode": "WaitForFirstConsumer",
    }
    shell.kubectl("apply", "--filename=-", stdin=json.dumps(storage_class))
    existing = shell.get("persistentvolumes")
    for volume in existing:
        if volume["status"]["phase"] == "Released":
            shell.kubectl("delete", "persistentvolume", volume["metadata"]["name"])
            machine.run("rm", "-r", volume["spec"]["local"]["path"])
    available = sum(volume["status"]["phase"] == "Available" for volume in existing)
    if new := [_new_volume(uuid.uuid4().hex[:8]) for _ in range(_SPARE - available)]:
        machine.run("mkdir", "-p", *(volume["spec"]["local"]["path"] for volume in new))
        shell.create(new)


def _new_volume(name):
    on_any_node = {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "Exists"}]}
    return new_object("v1", "PersistentVolume", name=name) | {
        "spec": {
            "storageClassName": "local",
            "capacity": {"storage": "20Gi"},
            "accessModes": ["ReadWriteOnce"],
            "local": {"path": f"/var/lib/volumes/{name}"},
            "nodeAffinity": {"required": {"nodeSelectorTerms": [on_any_node]}},
        }
    }
