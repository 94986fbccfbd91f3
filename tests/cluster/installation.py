"""Puts the installation that a step needs on the node, with the workload running on it."""

import tempfile
from pathlib import Path

from tests.cluster import images, shell, volumes
from tests.cluster.workload import NAMESPACE as WORKLOAD_NAMESPACE
from tests.cluster.workload import Workload
from tests.compatibility.releases import extract
from tests.support import wait_for
from vnodeslice_tools import shipped
from vnodeslice_tools.cluster import wait_until


def by_command():
    shell.vnodeslice("install", f"--image={images.SERVER}")


def by_the_release():
    with tempfile.TemporaryDirectory() as folder:
        released = extract(images.RELEASE, Path(folder))
        shell.vnodeslice("install", f"--image={images.RELEASED_SERVER}", PYTHONPATH=released.pythonpath)


def by_helm(*options, image=images.SERVER):
    repository, tag = image.split(":")
    arguments = ["vnodeslice", shipped.directory(), "--create-namespace", *options]
    shell.helm("upgrade", "--install", *arguments, image={"repository": repository, "tag": tag})


def small_by_helm(image=images.SERVER):
    by_helm(f"--values={shipped.directory() / 'values-small.yaml'}", "--wait", image=image)


def await_doctor(warnings=frozenset()):
    """Wait until the doctor gives only these warnings. It fails at once if a check fails."""

    def problem():
        checks = [check for check in shell.vnodeslice("doctor")["checks"] if check["status"] != "ok"]
        # Two warnings depend on this machine: on its disk's speed, and on the etcd that it can download.
        found = {(check["check"], check["status"]) for check in checks}
        found -= {("etcd-fsync", "warning"), ("etcd-version", "warning")}
        return None if found == {(name, "warning") for name in warnings} else str(checks)

    wait_until(problem, "the doctor", 120)


class Installations:
    """Keeps an installation and its history of work from step to step, until a step needs another."""

    def __init__(self, cluster):
        self._cluster = cluster
        self._installed = None
        self.workload = None

    def need(self, install):
        if self._installed is not install:
            self.clear()
            install()
            self.workload = Workload(self._cluster)
            self.workload.deploy(
                images.RELEASED_CONTROLLER if install is by_the_release else images.CONTROLLER
            )
            self._installed = install
        return self.workload

    def clear(self):
        self.forget()
        _remove_everything()
        volumes.provide()

    def forget(self):
        self._installed = self.workload = None


def _remove_everything():
    """Remove what any step may have left, without relying on the commands that are being tested."""
    shell.kubectl("delete", "apiservice", shipped.API_SERVICE, "--ignore-not-found")
    shell.kubectl("delete", "deployments,pods,configmaps", "--all", "--now", namespace=WORKLOAD_NAMESPACE)
    for item in [*shipped.base(), *shipped.load("setup/rbac.yaml")]:
        if (namespace := item["metadata"].get("namespace", "default")) != shipped.NAMESPACE:
            name = f"{item['kind']}/{item['metadata']['name']}"
            shell.kubectl("delete", name, "--ignore-not-found", "--timeout=5m", namespace=namespace)
    wait_for(lambda: not shell.get("pods", "--all-namespaces"), "every pod to end", timeout=300, interval=1)
