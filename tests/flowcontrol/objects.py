"""FlowSchemas and priority levels, briefly."""

API_VERSION = "flowcontrol.apiserver.k8s.io/v1"
EVERYTHING = {
    "verbs": ["*"],
    "apiGroups": ["*"],
    "resources": ["*"],
    "namespaces": ["*"],
    "clusterScope": True,
}


def level(name, shares=30, *, queues=64, hand=4, length=50, **terms):
    """With no queues, it refuses what finds no seat."""
    queuing = {"queues": queues, "handSize": hand, "queueLengthLimit": length}
    response = {"type": "Queue", "queuing": queuing} if queues else {"type": "Reject"}
    limited = {"nominalConcurrencyShares": shares, "limitResponse": response, **terms}
    spec = {"type": "Limited", "limited": limited}
    return {
        "apiVersion": API_VERSION,
        "kind": "PriorityLevelConfiguration",
        "metadata": {"name": name},
        "spec": spec,
    }


def schema(name, level, precedence=500, *, subject=None, resources=EVERYTHING, paths=None, by="ByUser"):
    rule = {"subjects": [subject or {"kind": "Group", "group": {"name": "*"}}]}
    rule |= {"nonResourceRules": [paths]} if paths else {"resourceRules": [resources]}
    spec = {"priorityLevelConfiguration": {"name": level}, "matchingPrecedence": precedence, "rules": [rule]}
    spec |= {"distinguisherMethod": {"type": by}} if by else {}
    return {"apiVersion": API_VERSION, "kind": "FlowSchema", "metadata": {"name": name}, "spec": spec}
