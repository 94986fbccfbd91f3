"""Builds a Ring, its Members and its slices as the API returns them."""

LONG_AGO = "2026-01-01T00:00:00Z"


def ring(*conditions, **spec):
    """Each condition is (type, status, reason, message). The Ring is Ready unless one says otherwise."""
    fields = ("type", "status", "reason", "message")
    by_type = {each[0]: each for each in [("Ready", "True", "AllOwned", ""), *conditions]}
    timeouts = {"drainTimeoutSeconds": 30, "warmTimeoutSeconds": 120, "balanceTimeoutSeconds": 600}
    return {
        "metadata": {"name": "web", "namespace": "shop", "uid": "ring"},
        "spec": {
            "slices": 8,
            "shardBy": "Name",
            "balanceBy": "Count",
            "paused": False,
            "leaseDurationSeconds": 10,
            "settleSeconds": 2,
            **timeouts,
            **spec,
        },
        "status": {
            "pendingSlices": 0,
            "conditions": [
                dict(zip(fields, each, strict=True), lastTransitionTime=LONG_AGO) for each in by_type.values()
            ],
        },
    }


def member(name="web-0", *, address="", old=False, **health):
    """An old member is one of a version that reports no health."""
    spec = {"ring": "web", "identity": name, "weight": 100, "address": address}
    return {
        "metadata": {"name": name, "namespace": "shop", "uid": name},
        "spec": spec if old else spec | {"watches": {"fingerprint": "f"}},
        "status": {"phase": "Active", **({"health": health} if health else {})},
    }


def vslice(index=0, phase="Active", owner="web-0", target=None, **status):
    for role, name in (("owner", owner), ("target", target)):
        if name:
            status[role] = {"name": name, "uid": name, "identity": name, "leaseDurationSeconds": 10}
    return {
        "metadata": {"name": f"web-{index:05}", "namespace": "shop", "uid": f"slice-{index}"},
        "spec": {"ring": "web", "index": index},
        "status": {"phase": phase, "epoch": 7, "lastTransitionTime": LONG_AGO, **status},
    }


def failing(*keys, count=None, error="KeyError: 'image'"):
    """Return the part of a health report that lists these keys."""
    listed = [{"key": key, "controller": "v1/pods", "error": error} for key in keys]
    return {"failingCount": count or len(keys), "failing": listed}


def unopened(index=0, epoch=7, count=1):
    listed = [{"slice": f"web-{index:05}", "epoch": epoch, "cause": "the list of v1/pods is forbidden"}]
    return {"unopenedCount": count, "unopened": listed}
