"""Tests what is said about pods that are not ready."""

from vnodeslice_tools.installation import pod_problems


def waiting(reason, ended=None):
    container = {"state": {"waiting": {"reason": reason}}, "lastState": {"terminated": ended}}
    pod = {"metadata": {"name": "p"}, "status": {"containerStatuses": [container]}}
    return list(pod_problems.in_status(pod))


def event(reason, count=1, kind="Warning"):
    subject = {"kind": "Pod", "name": "p"}
    item = {"involvedObject": subject, "type": kind, "reason": reason, "count": count, "message": "why"}
    return list(pod_problems.in_events([item]))


def test_a_crash_is_explained_by_the_last_line_of_the_log():
    ended = {"reason": "Error", "message": "starting\nflag provided but not defined: -x\n"}
    assert waiting("CrashLoopBackOff", ended) == [
        "p is waiting: CrashLoopBackOff, after Error: flag provided but not defined: -x"
    ]


def test_an_ordinary_start_is_not_reported():
    assert waiting("ContainerCreating") == event("Unhealthy", 2) == event("Pulling", kind="Normal") == []
    assert event("ExternalProvisioning", kind="Normal") == []


def test_warnings_are_reported_at_once_and_ordinary_events_once_they_persist():
    assert event("Failed") == ["Pod p: Failed: why"]
    assert event("Unhealthy", 20) == ["Pod p: Unhealthy: why"]
    assert event("ExternalProvisioning", 5, "Normal") == ["Pod p: ExternalProvisioning: why"]


def test_an_image_that_no_pod_can_pull_is_reported_once():
    def reasons(name, reason):
        status = {"containerStatuses": [{"state": {"waiting": {"reason": reason}}}]}
        pod = {"metadata": {"name": name}, "spec": {"containers": [{"image": "x:typo"}]}, "status": status}
        subject = {"kind": "Pod", "name": name}
        echo = {
            "involvedObject": subject,
            "type": "Warning",
            "reason": "Failed",
            "message": f"Error: {reason}",
        }
        return [*pod_problems.in_status(pod), *pod_problems.in_events([echo])]

    said = reasons("vnodeslice-etcd-0", "ErrImagePull") + reasons("vnodeslice-5d8f-abcde", "ImagePullBackOff")
    assert pod_problems.without_repeats([*said, "vnodeslice-etcd-1 is not scheduled"]) == [
        "vnodeslice-etcd-0 cannot pull the image x:typo",
        "vnodeslice-etcd-1 is not scheduled",
    ]
