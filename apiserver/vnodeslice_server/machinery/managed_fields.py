"""The decoded form of metadata.managedFields: which manager owns which fields of one object."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple

from vnodeslice_server.machinery import fieldsets
from vnodeslice_server.machinery.errors import quoted
from vnodeslice_server.machinery.fieldsets import Path
from vnodeslice_server.machinery.metadata import manager_errors

MAX_UPDATE_ENTRIES = 10

_SERVER_METADATA = frozenset(
    f"f:{name}"
    for name in (
        "name",
        "namespace",
        "uid",
        "resourceVersion",
        "generation",
        "creationTimestamp",
        "deletionTimestamp",
        "deletionGracePeriodSeconds",
        "managedFields",
    )
)


def is_ownable(path: Path) -> bool:
    if path[0] == "f:metadata":
        return len(path) > 1 and path[1] not in _SERVER_METADATA
    return path[0] not in ("f:apiVersion", "f:kind", "f:status")


class Manager(NamedTuple):
    name: str
    operation: str
    subresource: str = ""

    def describe(self, api_version: str) -> str:
        subresource = f" with subresource {quoted(self.subresource)}" if self.subresource else ""
        using = f" using {api_version}" if self.operation == "Update" else ""
        return quoted(self.name) + subresource + using


_ANCIENT = Manager("ancient-changes", "Update")


@dataclass(slots=True)
class ManagedFields:
    api_version: str
    fields: dict[Manager, set[Path]] = field(default_factory=dict)
    times: dict[Manager, str] = field(default_factory=dict)

    @classmethod
    def decode(cls, api_version: str, entries: Any) -> "ManagedFields":
        """The result is empty if any entry is malformed, so a client that corrupts them can still write."""
        managed = cls(api_version)
        try:
            for entry in entries or ():
                managed._add(entry)
        except (ValueError, TypeError, AttributeError):
            return cls(api_version)
        return managed

    def _add(self, entry: dict[str, Any]) -> None:
        manager = Manager(entry.get("manager", ""), entry.get("operation", ""), entry.get("subresource", ""))
        if (
            manager.operation not in ("Apply", "Update")
            or entry.get("fieldsType") != "FieldsV1"
            or not entry.get("apiVersion")
            or manager_errors("manager", manager.name)
            or manager_errors("subresource", manager.subresource)
        ):
            raise ValueError("malformed managedFields entry")
        if entry["apiVersion"] != self.api_version:
            return
        self.fields[manager] = set(filter(is_ownable, fieldsets.decode(entry.get("fieldsV1", {}))))
        if time := entry.get("time"):
            datetime.fromisoformat(time).timestamp()  # This raises ValueError for a malformed time.
            self.times[manager] = time

    def encode(self) -> list[dict[str, Any]]:
        return [
            {
                **({"manager": manager.name} if manager.name else {}),
                "operation": manager.operation,
                "apiVersion": self.api_version,
                **({"time": self.times[manager]} if manager in self.times else {}),
                "fieldsType": "FieldsV1",
                "fieldsV1": fieldsets.encode(self.fields[manager]),
                **({"subresource": manager.subresource} if manager.subresource else {}),
            }
            for manager in self._oldest_first()
        ]

    def disown(self, paths: set[Path], *, keep: Manager | None = None) -> None:
        for manager, owned in self.fields.items():
            if manager != keep:
                owned.difference_update(owned & paths)

    def record_update(self, name: str, changed: set[Path], removed: set[Path], now: str) -> None:
        self.disown(changed | removed)
        if changed:
            manager = Manager(name, "Update")
            self.fields.setdefault(manager, set()).update(changed)
            self.times[manager] = now
        updaters = [manager for manager in self._oldest_first() if manager.operation == "Update"]
        if len(updaters) > MAX_UPDATE_ENTRIES:
            others = [manager for manager in updaters if manager != _ANCIENT]
            for manager in others[: 1 - MAX_UPDATE_ENTRIES]:
                self.fields.setdefault(_ANCIENT, set()).update(self.fields.pop(manager))
                if manager in self.times:
                    self.times[_ANCIENT] = self.times.pop(manager)

    def _oldest_first(self) -> list[Manager]:
        """The managers that own any field, oldest first, with all appliers before all updaters."""

        def order(manager: Manager) -> tuple[str, float, Manager]:
            time = self.times.get(manager)
            return manager.operation, datetime.fromisoformat(time).timestamp() if time else 0, manager

        return sorted((manager for manager, owned in self.fields.items() if owned), key=order)
