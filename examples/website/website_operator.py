"""An operator for Websites. Each gets a Deployment, a Service, and a record outside Kubernetes.

kubectl apply -f crd.yaml -f rbac.yaml
python website_operator.py --namespace default --records /tmp/records
"""

import argparse
import asyncio
from pathlib import Path
from typing import Any

from vnodeslice import Controller, Held, Request, Resource

WEBSITES = "example.com/v1/websites"
FINALIZER = "example.com/record"
SETTINGS = "website-settings"  # All Websites share this ConfigMap.
DEFAULT_IMAGE = "nginx:1.29"


class Operator:
    def __init__(self, namespace: str, records: Path) -> None:
        self.namespace = namespace
        self.records = records  # This folder stands in for DNS, which Kubernetes cannot garbage-collect.

    async def reconcile(self, request: Request) -> None:
        website = request.object
        if website is None:
            return
        record = self.records / website["spec"]["host"]
        if request.deleting:
            request.check()
            record.unlink(missing_ok=True)
            await request.remove_finalizer(FINALIZER)
            return
        await request.add_finalizer(FINALIZER)  # Add it before creating the record that it protects.
        request.check()
        record.write_text(f"{request.name}.{request.namespace}.svc\n")

        settings = request.cached("v1/configmaps", f"{self.namespace}/{SETTINGS}") or {}
        image = settings.get("data", {}).get("image", DEFAULT_IMAGE)
        wanted = website["spec"]["replicas"]
        stored = await request.apply(deployment(request.name, image, wanted))
        await request.apply(service(request.name))

        ready = stored.get("status", {}).get("readyReplicas", 0)
        await request.set_condition(
            "Ready",
            ready >= wanted,
            reason="Available" if ready >= wanted else "Progressing",
            message=f"{ready} of {wanted} replicas are ready",
        )

    async def count_records(self, held: Held) -> None:
        """Runs on one replica only, so it can maintain a total that belongs to no single key."""
        while True:
            count = sum(1 for _ in self.records.iterdir())
            metadata = {"name": "website-census", "namespace": self.namespace}
            await held.apply(
                {
                    "apiVersion": "v1",
                    "kind": "ConfigMap",
                    "metadata": metadata,
                    "data": {"records": str(count)},
                }
            )
            await asyncio.sleep(2)


def deployment(name: str, image: str, replicas: int) -> dict[str, Any]:
    labels = {"example.com/website": name}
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


def service(name: str) -> dict[str, Any]:
    labels = {"example.com/website": name}
    return {
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": {"name": name, "labels": labels},
        "spec": {"selector": labels, "ports": [{"port": 80}]},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description="Run one replica of the Website operator.")
    parser.add_argument("--namespace", required=True)
    parser.add_argument("--records", type=Path, required=True)
    arguments = parser.parse_args()
    arguments.records.mkdir(exist_ok=True)
    operator = Operator(arguments.namespace, arguments.records)

    controller = Controller(
        ring="websites",
        namespace=arguments.namespace,
        watch_namespace=arguments.namespace,
        resource=WEBSITES,
        owns=["apps/v1/deployments", Resource("v1/services", metadata_only=True)],
        reconcile=operator.reconcile,
        resync=600,
    )
    shared = Resource("v1/configmaps", field_selector=f"metadata.name={SETTINGS}")
    controller.member.informer(shared, sharded=False).on_event(lambda _: controller.enqueue_all())
    controller.singleton("census", operator.count_records)
    controller.run()


if __name__ == "__main__":
    main()
