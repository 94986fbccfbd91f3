"""The Resource class, with which users name what to watch."""

import re
from dataclasses import KW_ONLY, dataclass
from typing import Any

from vnodeslice._arguments import check_flag, check_function
from vnodeslice._informer.codec import KeyFunction

Object = dict[str, Any]

_CORE_VERSION = r"v[0-9][a-z0-9]*"
# This refuses `core/v1/pods` and `v1/pods/status`, whose first part is not a group.
_GROUP = rf"(?!(core|{_CORE_VERSION})/)[a-z0-9][-.a-z0-9]*"
_NAME = re.compile(rf"({_GROUP}/[a-z][-a-z0-9]*|{_CORE_VERSION})/[a-z0-9][-a-z0-9]*")


@dataclass(frozen=True)
class Resource:
    """A resource, with options for its informer. Wherever a Resource is accepted, so is its name.

    `name` is `version/plural` or `group/version/plural`, as in `v1/pods` or `apps/v1/deployments`. `key`
    places an object in the slice of another object: it is given the object, and returns the other object's
    key, or None to ignore it.
    """

    name: str
    _: KW_ONLY
    label_selector: str = ""
    field_selector: str = ""
    metadata_only: bool = False
    key: KeyFunction | None = None

    def __post_init__(self) -> None:
        for field in ("name", "label_selector", "field_selector"):
            if not isinstance(getattr(self, field), str):
                raise TypeError(f"a resource's {field} must be a string, not {getattr(self, field)!r}")
        if not _NAME.fullmatch(self.name):
            raise ValueError(
                "a resource is written version/plural or group/version/plural in lowercase, "
                f"as in 'v1/configmaps' or 'apps/v1/deployments', unlike {self.name!r}"
            )
        check_flag("metadata_only", self.metadata_only)
        if self.key is not None:
            check_function("key", self.key, "object", plain=True)


def as_resource(resource: str | Resource) -> Resource:
    return resource if isinstance(resource, Resource) else Resource(resource)
