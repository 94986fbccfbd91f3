"""The facts that the doctor collects from the cluster."""

from dataclasses import dataclass
from datetime import datetime
from typing import TypeVar

from prometheus_client.samples import Sample

from vnodeslice_tools.shipped import Manifest

_T = TypeVar("_T")


@dataclass(eq=False)
class Unknown(Exception):
    """Takes the place of a fact that could not be collected. Raising it skips the rest of a check."""

    reason: str
    remedy: str = ""
    code: int = 0


def known(fact: _T | Unknown) -> _T:
    if isinstance(fact, Unknown):
        raise fact
    return fact


@dataclass(frozen=True, kw_only=True)
class Facts:
    """The input of the checks. An object is None if it does not exist."""

    now: datetime
    namespace: str
    api_service: Manifest | Unknown | None
    request_failure: Unknown | None
    deployment: Manifest | Unknown | None
    stateful_set: Manifest | Unknown | None
    pods: list[Manifest] | Unknown
    cron_job: Manifest | Unknown | None
    jobs: list[Manifest] | Unknown
    serving_secret: Manifest | Unknown | None
    etcd_secret: Manifest | Unknown | None
    etcd_client_secret: Manifest | Unknown | None
    account: str
    missing_permissions: list[str] | Unknown
    member_role: Manifest | Unknown | None
    flow_schemas: list[Manifest] | Unknown
    priority_levels: list[Manifest] | Unknown
    samples: list[Sample] | Unknown
    rings: list[Manifest] | Unknown
    rings_namespace: str
    """This is empty if the rings were listed across all namespaces."""
    moving_slices: list[Manifest] | Unknown
    members: list[Manifest] | Unknown

    def metric(self, name: str) -> list[Sample]:
        """Return a metric's samples, from whichever server replica was scraped."""
        return [sample for sample in known(self.samples) if sample.name == f"vnodeslice_{name}"]
