"""FlowSchemas: which requests one matches, and how it tells their flows apart."""

from typing import Literal

import msgspec

from vnodeslice_server.endpoints.call import RequestInfo, User


class Part(msgspec.Struct, rename="camel", frozen=True, kw_only=True):
    """A piece of a flowcontrol.apiserver.k8s.io/v1 object. Fields that we do not use are ignored."""


class Named(Part, frozen=True, kw_only=True):
    name: str
    namespace: str = ""
    uid: str = ""


class _Subject(Part, frozen=True, kw_only=True):
    user: Named | None = None
    group: Named | None = None
    service_account: Named | None = None

    def matches(self, user: User) -> bool:
        if self.user:
            return self.user.name in ("*", user.name)
        if self.group:
            return self.group.name == "*" or self.group.name in user.groups
        if account := self.service_account:
            prefix = f"system:serviceaccount:{account.namespace}:"
            return user.name.startswith(prefix) if account.name == "*" else user.name == prefix + account.name
        return False


class _ResourceRule(Part, frozen=True, kw_only=True):
    verbs: frozenset[str]
    api_groups: frozenset[str]
    resources: frozenset[str]
    namespaces: frozenset[str] = frozenset()
    cluster_scope: bool = False

    def matches(self, info: RequestInfo) -> bool:
        return (
            _among(info.group, self.api_groups)
            and _among(info.verb, self.verbs)
            and _among(f"{info.resource}/{info.subresource}".rstrip("/"), self.resources)
            and (_among(info.namespace, self.namespaces) if info.namespace else self.cluster_scope)
        )


class _PathRule(Part, frozen=True, kw_only=True):
    verbs: frozenset[str]
    urls: tuple[str, ...] = msgspec.field(name="nonResourceURLs")

    def matches(self, info: RequestInfo) -> bool:
        return _among(info.verb, self.verbs) and any(
            url in ("*", info.path) or info.path.startswith(url.removesuffix("*").removesuffix("/") + "/")
            for url in self.urls
        )


class _Rule(Part, frozen=True, kw_only=True):
    subjects: tuple[_Subject, ...]
    resource_rules: tuple[_ResourceRule, ...] = ()
    non_resource_rules: tuple[_PathRule, ...] = ()

    def matches(self, user: User, info: RequestInfo) -> bool:
        for subject in self.subjects:  # plain loops, since every heartbeat passes here several times
            if subject.matches(user):
                for rule in self.resource_rules if info.resource else self.non_resource_rules:
                    if rule.matches(info):
                        return True
                break
        return False


class _Distinguisher(Part, frozen=True, kw_only=True):
    type: Literal["ByUser", "ByNamespace"]


class _SchemaSpec(Part, frozen=True, kw_only=True):
    priority_level_configuration: Named
    matching_precedence: int = 1_000
    distinguisher_method: _Distinguisher | None = None
    rules: tuple[_Rule, ...] = ()


class FlowSchema(Part, frozen=True, kw_only=True):
    metadata: Named
    spec: _SchemaSpec

    def matches(self, user: User, info: RequestInfo) -> bool:
        return any(rule.matches(user, info) for rule in self.spec.rules)

    def distinguisher(self, user: User, info: RequestInfo) -> str:
        if (method := self.spec.distinguisher_method) is None:
            return ""
        return user.name if method.type == "ByUser" else info.namespace


def for_group(group: str, level: str, precedence: int) -> FlowSchema:
    """A schema, named as its level, that matches all that a group asks."""
    every = frozenset("*")
    rule = _Rule(
        subjects=(_Subject(group=Named(name=group)),),
        resource_rules=(
            _ResourceRule(
                verbs=every, api_groups=every, resources=every, namespaces=every, cluster_scope=True
            ),
        ),
        non_resource_rules=(_PathRule(verbs=every, urls=("*",)),),
    )
    spec = _SchemaSpec(
        priority_level_configuration=Named(name=level),
        matching_precedence=precedence,
        distinguisher_method=_Distinguisher(type="ByUser"),
        rules=(rule,),
    )
    return FlowSchema(metadata=Named(name=level), spec=spec)


def _among(value: str, allowed: frozenset[str]) -> bool:
    return value in allowed or "*" in allowed
