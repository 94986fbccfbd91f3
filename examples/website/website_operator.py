"""An operator for Websites. Each gets a Deployment, a Service, and a record outside Kubernetes.

A folder stands in for a service registry, whose records must be renewed and are not garbage-collected.

    kubectl apply -f crd.yaml -f rbac.yaml
    python website_operator.py --records /tmp/records team-a team-b &
    kubectl apply -f sample.yaml
"""

import argparse
from dataclasses import dataclass
from pathlib import Path

from vnodeslice import AlreadyOwned, ApiError, Controller, Object, Request, Resource, generation_changed

FINALIZER = "example.com/record"
LABEL = "example.com/website"
RENEW_SECONDS = 2


@dataclass
class Operator:
    records: Path

    async def reconcile(self, request: Request) -> None:
        if request.object is None:
            return
        if request.deleting:  # The daemon has stopped by now, so it cannot bring the record back.
            request.check()
            self.record(request).unlink(missing_ok=True)
            request.event("Unregistered", "The record is removed")
            await request.remove_finalizer(FINALIZER)
            return
        await request.add_finalizer(FINALIZER)

        spec = request.object["spec"]
        server = await request.get("example.com/v1/webservers", spec["webServer"], watch=True)
        if server is None:  # Its creation wakes the key, so there is nothing to retry.
            await not_ready(request, "NoWebServer", f"The WebServer {spec['webServer']} does not exist")
            return
        image = server["spec"]["image"]
        try:
            await request.apply(deployment(request.name, image, spec["replicas"]), adopt=False)
            await request.apply(service(request.name), adopt=False)
        except (AlreadyOwned, ApiError) as error:
            if isinstance(error, AlreadyOwned) or error.reason != "Conflict":
                await not_ready(request, "NotApplied", str(error))
            raise
        await report_pods(request, image, spec["replicas"])

    async def renew_record(self, request: Request) -> None:
        """This daemon runs for each Website, on the replica that owns it."""
        while (website := request.object) is not None:
            if FINALIZER in website["metadata"].get("finalizers", []):  # Without it, nothing would clean up.
                request.check()
                self.record(request).write_text(website["spec"]["host"])
            await request.sleep(RENEW_SECONDS)

    def record(self, request: Request) -> Path:
        return self.records / f"{request.name}.{request.namespace}"


async def report_pods(request: Request, image: str, wanted: int) -> None:
    """The pods belong to the Deployment's ReplicaSets, so they are found by their label."""
    pods = await request.list("v1/pods", label_selector=f"{LABEL}={request.name}", watch=True)
    ready = sum(serves(pod, image) for pod in pods)
    await request.patch_status({"readyPods": ready})
    if failures := [failure for pod in pods for failure in failures_of(pod)]:
        request.event("PodFailing", failures[0], warning=True)
    reason = "Available" if ready >= wanted else "PodFailing" if failures else "Progressing"
    message = f"{ready} of {wanted} pods serve {image}"
    await request.set_condition("Ready", ready >= wanted, reason=reason, message=message)


async def not_ready(request: Request, reason: str, message: str) -> None:
    request.event(reason, message, warning=True)
    await request.patch_status({"readyPods": None})  # The pods are not followed in this state.
    await request.set_condition("Ready", False, reason=reason, message=message)


def serves(pod: Object, image: str) -> bool:
    conditions = {each["type"]: each["status"] for each in pod["status"].get("conditions", [])}
    current = any(container["image"] == image for container in pod["spec"]["containers"])
    return current and conditions.get("Ready") == "True" and "deletionTimestamp" not in pod["metadata"]


def failures_of(pod: Object) -> list[str]:
    states = (container["state"] for container in pod["status"].get("containerStatuses", []))
    reasons = (state.get("waiting", {}).get("reason", "") for state in states)
    return [f"{pod['metadata']['name']}: {reason}" for reason in reasons if reason.endswith("BackOff")]


def deployment(name: str, image: str, replicas: int) -> Object:
    labels = {LABEL: name}
    return {
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"name": name, "labels": labels},
        "spec": {
            "replicas": replicas,
            "selector": {"matchLabels": labels},
            "template": {
                "metadata": {"labels": labels},
                "spec": {"containers": [{"name": "web", "image": image}]},
            },
        },
    }


def service(name: str) -> Object:
    labels = {LABEL: name}
    return {
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": {"name": name, "labels": labels},
        "spec": {"selector": labels, "ports": [{"port": 80}]},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description="Run one replica of the Website operator.")
    parser.add_argument("--records", type=Path, required=True, help="the folder of the records")
    parser.add_argument("namespaces", nargs="+", help="the namespaces to work in")
    arguments = parser.parse_args()
    arguments.records.mkdir(parents=True, exist_ok=True)
    operator = Operator(arguments.records)

    controller = Controller(
        ring="websites",
        namespace="websites",
        watch_namespace=arguments.namespaces,
        resource="example.com/v1/websites",
        owns=[Resource(name, metadata_only=True) for name in ("apps/v1/deployments", "v1/services")],
        reconcile=operator.reconcile,
        predicate=generation_changed,
    )
    controller.daemon(operator.renew_record)
    controller.run()


if __name__ == "__main__":
    main()
