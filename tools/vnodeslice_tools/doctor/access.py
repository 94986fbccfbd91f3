"""Checks of RBAC and flow control, against what the shipped manifests grant."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from vnodeslice._api.kinds import GROUP
from vnodeslice_tools import shipped
from vnodeslice_tools.doctor.api import INSTALL
from vnodeslice_tools.doctor.facts import Facts, known
from vnodeslice_tools.doctor.findings import Finding, failed, or_ok, warning
from vnodeslice_tools.shipped import Manifest

_HEARTBEATS = "vnodeslice-heartbeats"


class Right(NamedTuple):
    verb: str
    group: str
    resource: str
    namespace: str = ""
    name: str = ""

    def __str__(self) -> str:
        resource = ".".join(filter(None, (self.resource, self.group)))
        return f"{self.verb} {resource}" + (f" {self.namespace}/{self.name}" if self.name else "")

    def is_in(self, rule: Manifest) -> bool:
        """RBAC and FlowSchemas write their rules alike."""
        parts = {"verbs": self.verb, "apiGroups": self.group, "resources": self.resource}
        return all({value, "*"} & set(rule.get(key, ())) for key, value in parts.items())


def server_rights() -> list[Right]:
    """Those of its own role, and of the cluster's two roles that it is bound to."""
    trust = ("", "configmaps", "kube-system", "extension-apiserver-authentication")
    return [
        *_granted_by("base/rbac.yaml", "vnodeslice-server"),
        Right("create", "authentication.k8s.io", "tokenreviews"),
        Right("create", "authorization.k8s.io", "subjectaccessreviews"),
        *(Right(verb, *trust) for verb in ("get", "list", "watch")),
    ]


def rbac(facts: Facts) -> Iterator[Finding]:
    yield from or_ok(_rbac_problems(facts), f"{facts.account} and the member role have their rights")


def flow_schema(facts: Facts) -> Iterator[Finding]:
    yield from or_ok(_flow_problems(facts), "heartbeats have a priority level of their own")


def _rbac_problems(facts: Facts) -> Iterator[Finding]:
    if lacking := known(facts.lacking_rights):
        yield failed(f"{facts.account} may not {', '.join(lacking)}", INSTALL)
    role = known(facts.member_role)
    if role is None:
        yield failed(f"there is no ClusterRole {shipped.MEMBER_ROLE}", INSTALL)
        return
    rules = [rule for rule in role.get("rules") or () if not rule.get("resourceNames")]
    wanted = _granted_by("base/user-roles.yaml", shipped.MEMBER_ROLE)
    if lacking := [str(right) for right in wanted if not any(map(right.is_in, rules))]:
        yield failed(f"the ClusterRole {shipped.MEMBER_ROLE} lacks {', '.join(lacking)}", INSTALL)


def _granted_by(file: str, role: str) -> list[Right]:
    return [
        Right(*parts)
        for rule in shipped.pick(shipped.load(file), "ClusterRole", role)["rules"]
        for parts in itertools.product(rule["verbs"], rule["apiGroups"], rule["resources"])
    ]


def _flow_problems(facts: Facts) -> Iterator[Finding]:
    schemas = {item["metadata"]["name"]: item["spec"] for item in known(facts.flow_schemas)}
    levels = {item["metadata"]["name"]: item["spec"] for item in known(facts.priority_levels)}
    for item in shipped.load("base/flowcontrol.yaml"):
        if item["kind"] == "FlowSchema":
            name = item["metadata"]["name"]
            if name not in schemas:
                yield failed(f"there is no FlowSchema {name}, so a busy cluster can cost leases", INSTALL)
            elif _level(schemas[name]) not in levels:
                why = (
                    f"the FlowSchema {name} is ignored, as there is no priority level {_level(schemas[name])}"
                )
                yield failed(why, INSTALL)
    if (ours := schemas.get(_HEARTBEATS)) is None:
        return
    if not _heartbeat_senders(ours):
        yield failed(f"the FlowSchema {_HEARTBEATS} matches no heartbeat", INSTALL)
    for name, other in schemas.items():
        earlier = (other["matchingPrecedence"], name) < (ours["matchingPrecedence"], _HEARTBEATS)
        harmless = _level(other) == _level(ours) or levels.get(_level(other), {}).get("type") != "Limited"
        if earlier and not harmless and (senders := _heartbeat_senders(other)):
            yield warning(
                f"the FlowSchema {name} comes first, and sends the heartbeats of {', '.join(senders)} "
                f"to the level {_level(other)}",
                f"Give it a matchingPrecedence above {ours['matchingPrecedence']}.",
            )


def _level(schema: Manifest) -> str:
    return str(schema["priorityLevelConfiguration"]["name"])


def _heartbeat_senders(schema: Manifest) -> list[str]:
    heartbeat = Right("create", GROUP, "heartbeats")
    return [
        "/".join(filter(None, (who.get("namespace"), who["name"])))
        for rule in schema.get("rules", ())
        if any(heartbeat.is_in(each) and each.get("namespaces") for each in rule.get("resourceRules", ()))
        for subject in rule["subjects"]
        for who in [subject.get("user") or subject.get("group") or subject["serviceAccount"]]
    ]
