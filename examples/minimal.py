"""Labels every ConfigMap. Start as many replicas as you like: each takes a share of the keys."""

from vnodeslice import Controller, Request, Requeue


async def reconcile(request: Request) -> Requeue | None:
    if request.object is None or request.deleting:
        return None
    if request.object["metadata"].get("labels", {}).get("seen") != "yes":
        await request.patch({"metadata": {"labels": {"seen": "yes"}}})
    return Requeue(after=60)


if __name__ == "__main__":
    Controller(ring="web", resource="v1/configmaps", reconcile=reconcile, create_ring=True).run()
