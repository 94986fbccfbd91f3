"""Budgets: how much of something each namespace, and the whole server, may have. This module does no I/O."""

import math
from collections import Counter
from dataclasses import dataclass, fields
from typing import Literal, NamedTuple

from vnodeslice._api.kinds import BUDGET_EXCEEDED
from vnodeslice_server.machinery import errors
from vnodeslice_server.machinery.errors import ResourceOrKind, StatusError

Scope = Literal["namespace", "server"]


class Limit(NamedTuple):
    namespace: float = math.inf
    server: float = math.inf


NO_LIMIT = Limit()


@dataclass(frozen=True, kw_only=True)
class Limits:
    rings: Limit = NO_LIMIT
    slices: Limit = NO_LIMIT
    members: Limit = NO_LIMIT
    object_bytes: Limit = NO_LIMIT
    watches: Limit = NO_LIMIT


class Budget:
    """The usage of one thing. The namespace "" stands for requests that span all namespaces."""

    def __init__(self, name: str, limit: Limit) -> None:
        self.name, self.limit = name, limit
        self.used: Counter[str] = Counter()
        self.total = 0
        self.refusals: Counter[Scope] = Counter()

    def add(self, namespace: str, amount: int) -> None:
        if amount:
            self.total += amount
            self.used[namespace] += amount
            if not self.used[namespace]:
                del self.used[namespace]

    def clear(self) -> None:
        self.used, self.total = Counter(), 0

    def exceeded_by(self, namespace: str, requested: int) -> Scope | None:
        """Which limit the usage would be above with `requested` more, if any.

        The server's limit does not apply across namespaces, so tenants cannot lock out the garbage collector.
        """
        if self.used[namespace] + requested > self.limit.namespace:
            return "namespace"
        return "server" if namespace and self.total + requested > self.limit.server else None

    def require(
        self, namespace: str, requested: int, resource: ResourceOrKind, name: str, *, retry_after: int = 0
    ) -> None:
        """Raise a ResourceQuota's 403 if the request does not fit, or with `retry_after` a 429.

        A request that adds nothing always fits, so what is stored keeps working above a budget.
        """
        if requested <= 0 or (scope := self.exceeded_by(namespace, requested)) is None:
            return
        self.refusals[scope] += 1
        if scope == "namespace":
            budget, used, limit = f"namespace-{self.name}", self.used[namespace], self.limit.namespace
        else:
            budget, used, limit = self.name, self.total, self.limit.server
        why = (
            f"exceeded quota: {budget}, requested: {self.name}={requested}, used: {self.name}={used}, "
            f"limited: {self.name}={limit}. The vnodeslice server's flag --max-{budget} sets this budget"
        )
        refusal = errors.forbidden(resource, name, why)
        details = {**refusal.details, "causes": [{"reason": BUDGET_EXCEEDED, "message": why}]}
        if retry_after:
            refusal = errors.too_many_requests(refusal.message, retry_after)
        raise StatusError(refusal.code, refusal.reason, refusal.message, refusal.details | details)


class Budgets:
    def __init__(self, limits: Limits) -> None:
        self.all = [
            Budget(each.name.replace("_", "-"), getattr(limits, each.name)) for each in fields(limits)
        ]
        self.rings, self.slices, self.members, self.object_bytes, self.watches = self.all
