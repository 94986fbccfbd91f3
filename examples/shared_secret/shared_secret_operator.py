"""An operator for SharedSecrets. Each is cluster-scoped, and keeps copies of a Secret in many namespaces.

A replica caches only the copies of its own SharedSecrets. It reads sources and namespaces when it needs them.

    kubectl apply -f crd.yaml -f rbac.yaml
    python shared_secret_operator.py &
    kubectl apply -f sample.yaml
"""

from vnodeslice import (
    AlreadyOwned,
    ApiError,
    Controller,
    Object,
    Request,
    Resource,
    VnodesliceError,
    generation_changed,
)

LABEL = "example.com/shared-secret"
COPIES = Resource("v1/secrets", label_selector=LABEL)
NAMESPACES = Resource("v1/namespaces", metadata_only=True)


async def reconcile(request: Request) -> None:
    if request.object is None or request.deleting:  # The garbage collector removes the copies.
        return
    try:
        source, namespaces = await read_inputs(request, request.object["spec"])
    except ValueError as error:  # A name or the selector is malformed.
        await request.set_condition("Ready", False, reason="InvalidSpec", message=str(error))
        return
    except VnodesliceError as error:  # The copies may now go stale, so the status must not stay Ready.
        await request.set_condition("Ready", False, reason="NotRead", message=str(error))
        raise

    copies = {copy["metadata"]["namespace"]: copy for copy in request.children(COPIES)}
    if source is not None and source["metadata"]["name"] == request.name:
        copies.pop(source["metadata"]["namespace"], None)  # A former copy that is now the source must stay.
    errors: dict[str, AlreadyOwned | ApiError] = {}
    for namespace in sorted(namespaces | copies.keys()):
        try:
            await sync(request, namespace, source if namespace in namespaces else None, copies.get(namespace))
        except (AlreadyOwned, ApiError) as error:  # One namespace must not hold up the others.
            errors[namespace] = error

    if source is None:
        await request.set_condition("Ready", False, reason="NoSource", message="The source does not exist")
    elif errors:
        message = "; ".join(f"{namespace}: {error}" for namespace, error in list(errors.items())[:5])
        await request.set_condition("Ready", False, reason="NotCopied", message=message)
    else:
        await request.set_condition("Ready", True, reason="Copied", message=f"Copies: {len(namespaces)}")
    if refused := [each for each in errors.values() if isinstance(each, ApiError)]:
        raise refused[0]  # The key is retried with backoff.


async def read_inputs(request: Request, spec: Object) -> tuple[Object | None, set[str]]:
    """Return the source, and the namespaces that want a copy. A change to either wakes the key."""
    home, name = spec["source"]["namespace"], spec["source"]["name"]
    source = await request.get("v1/secrets", name, namespace=home, watch=True)
    matching = await request.list(NAMESPACES, label_selector=spec["namespaceSelector"], watch=True)
    # A terminating namespace refuses new objects.
    namespaces = {ns["metadata"]["name"] for ns in matching if "deletionTimestamp" not in ns["metadata"]}
    if name == request.name:  # The source itself has the copy's place.
        namespaces.discard(home)
    return source, namespaces


async def sync(request: Request, namespace: str, source: Object | None, copy: Object | None) -> None:
    """Make the namespace's copy equal to the source. Without a source, it is to have no copy."""
    if copy is not None:
        if source is None or source["type"] != copy["type"]:
            await request.delete(copy)  # A type cannot be changed. The deletion wakes the key again.
        elif source.get("data") != copy.get("data"):
            await request.patch([{"op": "add", "path": "/data", "value": source.get("data", {})}], of=copy)
    elif source is not None:
        # `adopt=False` leaves someone else's Secret alone, and this read wakes the key once that is gone.
        await request.get("v1/secrets", request.name, namespace=namespace, watch=True)
        metadata = {"name": request.name, "namespace": namespace, "labels": {LABEL: "copy"}}
        secret = {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "type": source["type"]}
        await request.apply(secret | {"data": source.get("data", {})}, adopt=False)


if __name__ == "__main__":
    Controller(
        ring="shared-secrets",
        namespace="shared-secrets",
        resource="example.com/v1/sharedsecrets",
        owns=[COPIES],
        reconcile=reconcile,
        predicate=generation_changed,
    ).run()
