"""What discovery and OpenAPI need to know about a resource."""

import builtins
from dataclasses import dataclass

import msgspec


@dataclass(frozen=True, slots=True)
class ResourceInfo:
    """A namespaced resource."""

    group: str
    version: str
    plural: str
    type: builtins.type[msgspec.Struct]
    verbs: tuple[str, ...]
    short_names: tuple[str, ...] = ()
    selectable_fields: tuple[str, ...] = ()

    @property
    def kind(self) -> str:
        return self.type.__name__

    @property
    def api_version(self) -> str:
        return f"{self.group}/{self.version}"
