"""Let every replica of a Kubernetes controller work at once."""

from vnodeslice._controller import Controller
from vnodeslice._core.gate import NotOwned
from vnodeslice._held import Held
from vnodeslice._informer import Event, Informer
from vnodeslice._kube.errors import ApiError, ConfigurationError, Unreachable
from vnodeslice._member import Member
from vnodeslice._request import PermanentError, Request, Requeue
from vnodeslice._resource import Resource

__all__ = [
    "ApiError",
    "ConfigurationError",
    "Controller",
    "Event",
    "Held",
    "Informer",
    "Member",
    "NotOwned",
    "PermanentError",
    "Request",
    "Requeue",
    "Resource",
    "Unreachable",
]
