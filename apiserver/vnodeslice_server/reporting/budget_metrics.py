"""Metrics of the budgets, which are computed at each scrape."""

import time
from collections.abc import Iterator
from typing import get_args

from prometheus_client import CollectorRegistry, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from vnodeslice_server.registry.budgets import Budgets, Scope
from vnodeslice_server.registry.object_budgets import ObjectBudgets

MAX_NAMESPACES = 20
"""Only the namespaces that use the most of a budget have a series."""


class BudgetMetrics:
    def __init__(self, budgets: Budgets, objects: ObjectBudgets, registry: CollectorRegistry) -> None:
        self._budgets, self._objects = budgets, objects
        registry.register(self)

    def collect(self) -> Iterator[Metric]:
        self._objects.expire_vacancies(time.monotonic())
        labels = ["budget", "scope"]
        limits = GaugeMetricFamily("vnodeslice_budget_limit", "The limit of each budget.", labels=labels)
        used = GaugeMetricFamily(
            "vnodeslice_budget_used",
            "The usage of the server, and of the namespaces that use the most.",
            labels=[*labels, "budget_namespace"],
        )
        refusals = CounterMetricFamily(
            "vnodeslice_budget_refusals", "Requests that a budget has refused.", labels=labels
        )
        for budget in self._budgets.all:
            for scope in get_args(Scope):
                limits.add_metric([budget.name, scope], getattr(budget.limit, scope))
                refusals.add_metric([budget.name, scope], budget.refusals[scope])
            used.add_metric([budget.name, "server", ""], budget.total)
            for namespace, amount in budget.used.most_common(MAX_NAMESPACES):
                used.add_metric([budget.name, "namespace", namespace], amount)
        yield from (limits, used, refusals)
