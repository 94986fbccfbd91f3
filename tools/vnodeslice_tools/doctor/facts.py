"""What the cluster answered, and what it would not."""

from dataclasses import dataclass
from datetime import datetime
from typing import TypeVar

from prometheus_client.samples import Sample

from vnodeslice_tools.shipped import Manifest

_T = TypeVar("_T")


class Unknown(Exception):
    """Stands in for a fact that could not be had. Raising it skips the rest of a check."""

    def __init__(self, why: str, remedy: str = "", code: int = 0) -> None:
        super().__init__(why)
        self.why = why
        self.remedy = remedy
        self.code = code


def known(fact: _T | Unknown) -> _T:
    if isinstance(fact, Unknown):
        raise fact
    return fact


@dataclass(frozen=True, kw_only=True)
class Facts:
    """None is an object that does not exist."""

    now: datetime
    namespace: str
    api_service: Manifest | Unknown | None
    request_failure: Unknown | None
    deployment: Manifest | Unknown | None
    stateful_set: Manifest | Unknown | None
    pods: list[Manifest] | Unknown
    serving_secret: Manifest | Unknown | None
    etcd_secret: Manifest | Unknown | None
    etcd_client_secret: Manifest | Unknown | None
    account: str
    lacking_rights: list[str] | Unknown
    member_role: Manifest | Unknown | None
    flow_schemas: list[Manifest] | Unknown
    priority_levels: list[Manifest] | Unknown
    samples: list[Sample] | Unknown
    rings: list[Manifest] | Unknown
    rings_namespace: str
    """Empty if the rings are those of all namespaces."""
    moving_slices: list[Manifest] | Unknown

    def metric(self, name: str) -> list[Sample]:
        """From the replica that happened to answer."""
        return [sample for sample in known(self.samples) if sample.name == f"vnodeslice_{name}"]
