"""Checks RBAC and flow control against the shipped manifests."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from vnodeslice._api.kinds import GROUP
from vnodeslice_tools import shipped
from vnodeslice_tools.doctor.api import INSTALL
from vnodeslice_tools.doctor.check_results import CheckResult, failed, or_ok, warning
from vnodeslice_tools.doctor.facts import Facts, known
from vnodeslice_tools.shipped import Manifest

_HEARTBEATS = "vnodeslice-heartbeats"


class ResourceAttributes(NamedTuple):
    """One permission, with the fields that a SubjectAccessReview gives it."""

    verb: str
    group: str
    resource: str
    namespace: str = ""
    name: str = ""

    def __str__(self) -> str:
        resource = ".".join(filter(None, (self.resource, self.group)))
        return f"{self.verb} {resource}" + (f" {self.namespace}/{self.name}" if self.name else "")

    def is_in(self, rule: Manifest) -> bool:
        """Match an RBAC rule or a FlowSchema's resource rule, which use the same fields."""
        parts = {"verbs": self.verb, "apiGroups": self.group, "resources": self.resource}
        return all({value, "*"} & set(rule.get(key, ())) for key, value in parts.items())


def server_permissions() -> list[ResourceAttributes]:
    """Return the permissions of the server's own role, and of the two built-in roles that it is bound to."""
    config_map = ("", "configmaps", "kube-system", "extension-apiserver-authentication")
    return [
        *_granted_by("base/rbac.yaml", "vnodeslice-server"),
        ResourceAttributes("create", "authentication.k8s.io", "tokenreviews"),
        ResourceAttributes("create", "authorization.k8s.io", "subjectaccessreviews"),
        *(ResourceAttributes(verb, *config_map) for verb in ("get", "list", "watch")),
    ]


def rbac(facts: Facts) -> Iterator[CheckResult]:
    yield from or_ok(
        _rbac_problems(facts), f"{facts.account} and the member role have the required permissions"
    )


def flow_schema(facts: Facts) -> Iterator[CheckResult]:
    yield from or_ok(_flow_problems(facts), "heartbeats have a dedicated priority level")


def _rbac_problems(facts: Facts) -> Iterator[CheckResult]:
    if missing := known(facts.missing_permissions):
        yield failed(f"{facts.account} may not {', '.join(missing)}", INSTALL)
    role = known(facts.member_role)
    if role is None:
        yield failed(f"there is no ClusterRole {shipped.MEMBER_ROLE}", INSTALL)
        return
    rules = [rule for rule in role.get("rules") or () if not rule.get("resourceNames")]
    wanted = _granted_by("base/user-roles.yaml", shipped.MEMBER_ROLE)
    if missing := [str(permission) for permission in wanted if not any(map(permission.is_in, rules))]:
        yield failed(f"the ClusterRole {shipped.MEMBER_ROLE} lacks {', '.join(missing)}", INSTALL)


def _granted_by(file: str, role: str) -> list[ResourceAttributes]:
    return [
        ResourceAttributes(*parts)
        for rule in shipped.pick(shipped.load(file), "ClusterRole", role)["rules"]
        for parts in itertools.product(rule["verbs"], rule["apiGroups"], rule["resources"])
    ]


def _flow_problems(facts: Facts) -> Iterator[CheckResult]:
    schemas = {item["metadata"]["name"]: item["spec"] for item in known(facts.flow_schemas)}
    levels = {item["metadata"]["name"]: item["spec"] for item in known(facts.priority_levels)}
    for item in shipped.load("base/flowcontrol.yaml"):
        if item["kind"] == "FlowSchema":
            name = item["metadata"]["name"]
            if name not in schemas:
                yield failed(
                    f"there is no FlowSchema {name}, so leases may expire in a busy cluster", INSTALL
                )
            elif _level(schemas[name]) not in levels:
                level = _level(schemas[name])
                yield failed(f"the FlowSchema {name} is ignored: there is no priority level {level}", INSTALL)
    if (ours := schemas.get(_HEARTBEATS)) is None:
        return
    if not _heartbeat_senders(ours):
        yield failed(f"the FlowSchema {_HEARTBEATS} matches no heartbeat", INSTALL)
    for name, other in schemas.items():
        earlier = (other["matchingPrecedence"], name) < (ours["matchingPrecedence"], _HEARTBEATS)
        harmless = _level(other) == _level(ours) or levels.get(_level(other), {}).get("type") != "Limited"
        if earlier and not harmless and (senders := _heartbeat_senders(other)):
            yield warning(
                f"the FlowSchema {name} takes precedence, and sends the heartbeats of {', '.join(senders)} "
                f"to the level {_level(other)}",
                f"Give it a matchingPrecedence above {ours['matchingPrecedence']}.",
            )


def _level(schema: Manifest) -> str:
    return str(schema["priorityLevelConfiguration"]["name"])


def _heartbeat_senders(schema: Manifest) -> list[str]:
    heartbeat = ResourceAttributes("create", GROUP, "heartbeats")
    return [
        "/".join(filter(None, (who.get("namespace"), who["name"])))
        for rule in schema.get("rules", ())
        if any(heartbeat.is_in(each) and each.get("namespaces") for each in rule.get("resourceRules", ()))
        for subject in rule["subjects"]
        for who in [subject.get("user") or subject.get("group") or subject["serviceAccount"]]
    ]
