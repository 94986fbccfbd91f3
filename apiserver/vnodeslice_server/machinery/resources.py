"""What discovery and OpenAPI need to know about a resource."""

import builtins
from dataclasses import dataclass

import msgspec


@dataclass(frozen=True, slots=True)
class ResourceInfo:
    """A namespaced resource."""

    group: str
    version: str
    kind: str
    plural: str
    singular: str
    type: builtins.type[msgspec.Struct]
    verbs: tuple[str, ...]
    short_names: tuple[str, ...] = ()
    categories: tuple[str, ...] = ()
    selectable_fields: tuple[str, ...] = ()

    @property
    def api_version(self) -> str:
        return f"{self.group}/{self.version}"
