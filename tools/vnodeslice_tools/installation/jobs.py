"""Builds the CronJob that renews the certificates, and the Jobs that install without private keys.

manifests/templates/_jobs.tpl does the same for Helm, and a test compares the two.
"""

import copy
import hashlib
import json

from vnodeslice_tools import shipped
from vnodeslice_tools.shipped import Manifest

FILES = ("setup/rbac.yaml", "setup/renewal.yaml")
SELECTOR = "app.kubernetes.io/name=vnodeslice-setup"


def complete(cron_job: Manifest, deployment: Manifest, *, external_etcd: bool) -> None:
    """Let the CronJob's pods start wherever the server's pods can, and from the same image."""
    job = cron_job["spec"]["jobTemplate"]
    pod, server_pod = job["spec"]["template"]["spec"], deployment["spec"]["template"]["spec"]
    pod |= _only(server_pod, "securityContext", "imagePullSecrets", "nodeSelector", "tolerations")
    shipped.container(job).update(_only(shipped.container(deployment), "image", "imagePullPolicy"))
    if external_etcd:
        shipped.container(job)["args"].remove("etcd")


def first_run(cron_job: Manifest) -> list[Manifest]:
    """Return a Job that issues the certificates, and one that registers the APIService."""
    template = cron_job["spec"]["jobTemplate"]
    # A Job cannot be changed, so its name follows its contents.
    suffix = hashlib.sha256(json.dumps(template, sort_keys=True).encode()).hexdigest()[:8]
    jobs = []
    for name, args in (
        ("certificates", [*shipped.container(template)["args"], "--create"]),
        ("register", ["apiservice", "register"]),
    ):
        job = shipped.new_object(
            "batch/v1",
            "Job",
            name=f"{shipped.NAME}-{name}-{suffix}",
            namespace=cron_job["metadata"]["namespace"],
        )
        job["spec"] = copy.deepcopy(template["spec"])
        shipped.container(job)["args"] = args
        jobs.append(job)
    return jobs


def _only(fields: Manifest, *names: str) -> Manifest:
    return {name: copy.deepcopy(fields[name]) for name in names if name in fields}
