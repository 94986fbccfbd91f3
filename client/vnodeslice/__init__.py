"""Let every replica of a Kubernetes controller work at once."""

from vnodeslice._controller.controller import Controller
from vnodeslice._controller.held import Held
from vnodeslice._controller.informer import Event, Informer, NotReady
from vnodeslice._controller.member import Member
from vnodeslice._controller.request import PermanentError, Request, Requeue
from vnodeslice._informer.resource import Resource
from vnodeslice._kube.errors import ApiError, ConfigurationError, Unreachable
from vnodeslice._membership.gate import NotOwned

__all__ = [
    "ApiError",
    "ConfigurationError",
    "Controller",
    "Event",
    "Held",
    "Informer",
    "Member",
    "NotOwned",
    "NotReady",
    "PermanentError",
    "Request",
    "Requeue",
    "Resource",
    "Unreachable",
]
