"""The Heartbeat resource."""

from vnodeslice._api.kinds import GROUP, VERSION, Heartbeat
from vnodeslice_server.machinery.resources import ResourceInfo

HEARTBEATS = ResourceInfo(
    group=GROUP,
    version=VERSION,
    kind="Heartbeat",
    plural="heartbeats",
    singular="heartbeat",
    type=Heartbeat,
    verbs=("create",),
)
