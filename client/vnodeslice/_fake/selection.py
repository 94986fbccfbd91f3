"""What the selectors and `metadata_only` of a Resource leave of an object."""

import json
import re
from typing import Any

from vnodeslice._api.labels import LabelSelector
from vnodeslice._controller.objects import as_object
from vnodeslice._informer.resource import Object, Resource

_FIELD_REQUIREMENT = re.compile(r"([^=!]+)(!=|==|=)(.*)")


class Selection:
    """This raises ValueError for a selector that cannot be parsed."""

    def __init__(self, resource: Resource) -> None:
        self.resource = resource
        self.labels = LabelSelector.parse(resource.label_selector)
        self._fields: list[tuple[str, ...]] = []
        for text in filter(None, resource.field_selector.split(",")):
            if not (match := _FIELD_REQUIREMENT.fullmatch(text)):
                raise ValueError(f"cannot parse {text!r} in the field selector")
            self._fields.append(match.groups())

    def matches(self, value: Object) -> bool:
        return self.matches_labels(value) and self.matches_fields(value)

    def matches_labels(self, value: Object) -> bool:
        return self.labels.matches(value["metadata"].get("labels") or {})

    def matches_fields(self, value: Object) -> bool:
        return all((_field(value, path) == text) != (sign == "!=") for path, sign, text in self._fields)

    def copy(self, value: Object) -> Object:
        if self.resource.metadata_only:
            value = {name: value[name] for name in ("apiVersion", "kind", "metadata") if name in value}
        return as_object(value)


def _field(value: Any, path: str) -> str:
    for name in path.split("."):
        value = value.get(name) if isinstance(value, dict) else None
    return value if isinstance(value, str) else "" if value is None else json.dumps(value)
