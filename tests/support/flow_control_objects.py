"""Builders of FlowSchemas and PriorityLevelConfigurations."""

API_VERSION = "flowcontrol.apiserver.k8s.io/v1"
EVERYTHING = {
    "verbs": ["*"],
    "apiGroups": ["*"],
    "resources": ["*"],
    "namespaces": ["*"],
    "clusterScope": True,
}


def level(name, shares=30, *, queues=64, hand=4, length=50, **settings):
    """With `queues=0`, the level rejects a request that finds no free seat."""
    queuing = {"queues": queues, "handSize": hand, "queueLengthLimit": length}
    response = {"type": "Queue", "queuing": queuing} if queues else {"type": "Reject"}
    limited = {"nominalConcurrencyShares": shares, "limitResponse": response, **settings}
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
