"""The FlowSchema type: which requests a schema matches, and how it distinguishes their flows."""

from typing import Literal

import msgspec

from vnodeslice_server.endpoints.request_context import RequestInfo, User


class ApiStruct(msgspec.Struct, rename="camel", frozen=True, kw_only=True):
    """The base of the flowcontrol.apiserver.k8s.io/v1 types. Fields that we do not use are ignored."""


class NameRef(ApiStruct, frozen=True, kw_only=True):
    name: str
    namespace: str = ""
    uid: str = ""


class _Subject(ApiStruct, frozen=True, kw_only=True):
    user: NameRef | None = None
    group: NameRef | None = None
    service_account: NameRef | None = None

    def matches(self, user: User) -> bool:
        if self.user:
            return self.user.name in ("*", user.name)
        if self.group:
            return self.group.name == "*" or self.group.name in user.groups
        if account := self.service_account:
            prefix = f"system:serviceaccount:{account.namespace}:"
            return user.name.startswith(prefix) if account.name == "*" else user.name == prefix + account.name
        return False


class _ResourceRule(ApiStruct, frozen=True, kw_only=True):
    verbs: frozenset[str]
    api_groups: frozenset[str]
    resources: frozenset[str]
    namespaces: frozenset[str] = frozenset()
    cluster_scope: bool = False

    def matches(self, info: RequestInfo) -> bool:
        return (
            _allows(info.group, self.api_groups)
            and _allows(info.verb, self.verbs)
            and _allows(f"{info.resource}/{info.subresource}".rstrip("/"), self.resources)
            and (_allows(info.namespace, self.namespaces) if info.namespace else self.cluster_scope)
        )


class _NonResourceRule(ApiStruct, frozen=True, kw_only=True):
    verbs: frozenset[str]
    urls: tuple[str, ...] = msgspec.field(name="nonResourceURLs")

    def matches(self, info: RequestInfo) -> bool:
        return _allows(info.verb, self.verbs) and any(
            url in ("*", info.path) or info.path.startswith(url.removesuffix("*").removesuffix("/") + "/")
            for url in self.urls
        )


class _Rule(ApiStruct, frozen=True, kw_only=True):
    subjects: tuple[_Subject, ...]
    resource_rules: tuple[_ResourceRule, ...] = ()
    non_resource_rules: tuple[_NonResourceRule, ...] = ()

    def matches(self, user: User, info: RequestInfo) -> bool:
        # These are plain loops for speed, since a heartbeat is matched against several rules.
        for subject in self.subjects:
            if subject.matches(user):
                for rule in self.resource_rules if info.resource else self.non_resource_rules:
                    if rule.matches(info):
                        return True
                break
        return False


class _Distinguisher(ApiStruct, frozen=True, kw_only=True):
    type: Literal["ByUser", "ByNamespace"]


class _SchemaSpec(ApiStruct, frozen=True, kw_only=True):
    priority_level_configuration: NameRef
    matching_precedence: int = 1_000
    distinguisher_method: _Distinguisher | None = None
    rules: tuple[_Rule, ...] = ()


class FlowSchema(ApiStruct, frozen=True, kw_only=True):
    metadata: NameRef
    spec: _SchemaSpec

    def matches(self, user: User, info: RequestInfo) -> bool:
        return any(rule.matches(user, info) for rule in self.spec.rules)

    def distinguisher(self, user: User, info: RequestInfo) -> str:
        if (method := self.spec.distinguisher_method) is None:
            return ""
        return user.name if method.type == "ByUser" else info.namespace


def for_group(group: str, level: str, precedence: int) -> FlowSchema:
    """Return a schema that matches every request of a group. It has the name of its priority level."""
    every = frozenset("*")
    rule = _Rule(
        subjects=(_Subject(group=NameRef(name=group)),),
        resource_rules=(
            _ResourceRule(
                verbs=every, api_groups=every, resources=every, namespaces=every, cluster_scope=True
            ),
        ),
        non_resource_rules=(_NonResourceRule(verbs=every, urls=("*",)),),
    )
    spec = _SchemaSpec(
        priority_level_configuration=NameRef(name=level),
        matching_precedence=precedence,
        distinguisher_method=_Distinguisher(type="ByUser"),
        rules=(rule,),
    )
    return FlowSchema(metadata=NameRef(name=level), spec=spec)


def _allows(value: str, allowed: frozenset[str]) -> bool:
    return value in allowed or "*" in allowed
