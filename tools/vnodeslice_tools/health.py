"""Reads what a Ring and its Members say about their health, for `why`, `top` and `doctor`."""

import msgspec

from vnodeslice._api.kinds import RETRY_ANNOTATION, MemberHealth
from vnodeslice_tools.shipped import Manifest, condition


def health_of(member: Manifest) -> MemberHealth:
    """Return the problems that a Member reports. The result is empty if it reports none."""
    return msgspec.convert(member["status"].get("health") or {}, MemberHealth)


def reports_health(member: Manifest) -> bool:
    """Members of version 0.1.0 never report, so their silence does not mean that all is well."""
    return "watches" in member["spec"] or bool(
        member["spec"].get("defersMoves") or member["status"].get("health")
    )


def true_condition(ring: Manifest, name: str) -> Manifest:
    """Return the Ring's condition of this type if it is true, and otherwise an empty dict."""
    found = condition(ring, name)
    return found if found.get("status") == "True" else {}


def retry_command(namespace: str, slice_name: str) -> str:
    """Return the command that makes the planner stop holding a slice back."""
    return f"kubectl annotate vns {slice_name} -n {namespace} {RETRY_ANNOTATION}=now"
