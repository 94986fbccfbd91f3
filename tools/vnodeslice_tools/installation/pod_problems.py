"""Says why pods are not ready, from their status and their Events. This module does no I/O."""

import re
from collections.abc import Iterable, Iterator

from vnodeslice_tools.shipped import Manifest, condition

_NOT_PULLED = {"ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName"}
_STARTING = {"ContainerCreating", "PodInitializing"}
# Healthy pods and claims get a few of these Events too.
_TELLING_COUNT = {"Unhealthy": 8, "ExternalProvisioning": 3, "FailedBinding": 1}


def in_status(pod: Manifest) -> Iterator[str]:
    name, scheduled = pod["metadata"]["name"], condition(pod, "PodScheduled")
    if scheduled.get("status") == "False":
        yield f"{name} is not scheduled: {scheduled.get('message', '')}"
    if image := unpulled_image(pod):
        yield f"{name} cannot pull the image {image}"
        return
    for container in pod["status"].get("containerStatuses", ()):
        if (waiting := container.get("state", {}).get("waiting")) and waiting.get("reason") not in _STARTING:
            text = f"{name} is waiting: {waiting.get('reason')}"
            if ended := container.get("lastState", {}).get("terminated"):
                # With FallbackToLogsOnError, the message is the end of the container's log.
                last_line = ended.get("message", "").strip().rpartition("\n")[2]
                text += f", after {ended.get('reason')}" + (f": {last_line}" if last_line else "")
            yield text


def unpulled_image(pod: Manifest) -> str | None:
    for container in pod["status"].get("containerStatuses", ()):
        if container.get("state", {}).get("waiting", {}).get("reason") in _NOT_PULLED:
            return str(pod["spec"]["containers"][0]["image"])
    return None


def in_events(events: Iterable[Manifest]) -> Iterator[str]:
    for event in events:
        reason, subject = event.get("reason"), event["involvedObject"]
        if reason in _TELLING_COUNT:
            telling = event.get("count", 1) >= _TELLING_COUNT[reason]
        else:
            # A pod's status has the latest reason why it is not scheduled.
            telling = event.get("type") == "Warning" and reason != "FailedScheduling"
        if telling and event.get("message", "").removeprefix("Error: ") not in _NOT_PULLED:
            yield f"{subject['kind']} {subject['name']}: {reason}: {event.get('message', '').strip()}"


def cause(reason: str) -> str:
    """Return what is left of a reason without our objects' names, and without numbers such as ports."""
    return re.sub(r"(?<![\w/])vnodeslice-[\w-]+|\d+", "", reason)


def without_repeats(reasons: Iterable[str]) -> list[str]:
    """Keep the first reason for each cause."""
    first: dict[str, str] = {}
    for reason in reasons:
        first.setdefault(cause(reason), reason)
    return list(first.values())
