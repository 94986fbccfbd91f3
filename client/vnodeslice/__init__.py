"""Let every replica of a Kubernetes controller work at once."""

from vnodeslice._controller.controller import Controller
from vnodeslice._controller.held import BlockingHeld, Held
from vnodeslice._controller.informer import Event, Informer, NotReady
from vnodeslice._controller.member import Member
from vnodeslice._controller.queue_report import QueueReport
from vnodeslice._controller.request import BlockingRequest, Request
from vnodeslice._controller.results import AlreadyOwned, PermanentError, Requeue, generation_changed
from vnodeslice._informer.resource import Object, Resource
from vnodeslice._kube.errors import ApiError, ConfigurationError, Unreachable, VnodesliceError
from vnodeslice._membership.gate import NotOwned

__all__ = [
    "AlreadyOwned",
    "ApiError",
    "BlockingHeld",
    "BlockingRequest",
    "ConfigurationError",
    "Controller",
    "Event",
    "Held",
    "Informer",
    "Member",
    "NotOwned",
    "NotReady",
    "Object",
    "PermanentError",
    "QueueReport",
    "Request",
    "Requeue",
    "Resource",
    "Unreachable",
    "VnodesliceError",
    "generation_changed",
]
