"""Says why pods are not ready, from their status and their Events. This module does no I/O."""

from collections.abc import Iterable, Iterator

from vnodeslice_tools.shipped import Manifest, condition

_STARTING = {"ContainerCreating", "PodInitializing"}
# Healthy pods and claims get a few of these Events too.
_TELLING_COUNT = {"Unhealthy": 8, "ExternalProvisioning": 3, "FailedBinding": 1}


def in_status(pod: Manifest) -> Iterator[str]:
    name, scheduled = pod["metadata"]["name"], condition(pod, "PodScheduled")
    if scheduled.get("status") == "False":
        yield f"{name} is not scheduled: {scheduled.get('message', '')}"
    for container in pod["status"].get("containerStatuses", ()):
        if (waiting := container.get("state", {}).get("waiting")) and waiting.get("reason") not in _STARTING:
            text = f"{name} is waiting: {waiting.get('reason')}"
            if ended := container.get("lastState", {}).get("terminated"):
                # With FallbackToLogsOnError, the message is the end of the container's log.
                last_line = ended.get("message", "").strip().rpartition("\n")[2]
                text += f", after {ended.get('reason')}" + (f": {last_line}" if last_line else "")
            yield text


def in_events(events: Iterable[Manifest]) -> Iterator[str]:
    for event in events:
        reason, subject = event.get("reason"), event["involvedObject"]
        if reason in _TELLING_COUNT:
            telling = event.get("count", 1) >= _TELLING_COUNT[reason]
        else:
            # A pod's status has the latest reason why it is not scheduled.
            telling = event.get("type") == "Warning" and reason != "FailedScheduling"
        if telling:
            yield f"{subject['kind']} {subject['name']}: {reason}: {event.get('message', '').strip()}"
