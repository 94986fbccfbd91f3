"""Finds the pods that hold up a rollout of etcd. This module does no I/O."""

from vnodeslice_tools.shipped import Manifest, condition


def blocking_pods(stateful_set: Manifest, pods: list[Manifest]) -> list[Manifest]:
    """Return the outdated pods that the StatefulSet controller will never replace.

    It waits for the pod that it replaced first, which cannot become ready without a quorum. That pod must be
    running, because otherwise the new template may be the broken one.
    """
    status, strategy = stateful_set.get("status", {}), stateful_set["spec"]["updateStrategy"]
    by_hand = strategy["type"] == "OnDelete" or strategy.get("rollingUpdate", {}).get("partition")
    if by_hand or status.get("observedGeneration") != stateful_set["metadata"]["generation"]:
        return []
    own = [pod for pod in pods if is_owned(pod, stateful_set) and "deletionTimestamp" not in pod["metadata"]]
    if any(condition(pod, "Ready").get("status") == "True" for pod in own):
        return []
    revision = status.get("updateRevision")
    outdated = [pod for pod in own if pod["metadata"]["labels"].get("controller-revision-hash") != revision]
    return outdated if any(is_running(pod) for pod in own if pod not in outdated) else []


def advice(blocking: list[Manifest]) -> str:
    names = " ".join(pod["metadata"]["name"] for pod in blocking)
    return (
        "etcd has no quorum, so Kubernetes does not replace its outdated pods. Their volumes are kept if you "
        f"run `kubectl delete pod -n {blocking[0]['metadata']['namespace']} {names}`."
    )


def is_running(pod: Manifest) -> bool:
    return any("running" in each.get("state", {}) for each in pod["status"].get("containerStatuses", ()))


def is_owned(item: Manifest, owner: Manifest) -> bool:
    return any(
        each["uid"] == owner["metadata"]["uid"] for each in item["metadata"].get("ownerReferences", ())
    )
