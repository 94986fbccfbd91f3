"""Reads a scenario file. Whatever is wrong with it is reported with its line and field."""

import codecs
import difflib
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, TypeVar, cast, get_args

import msgspec
import yaml

from vnodeslice._api.kinds import MAX_SLICES
from vnodeslice_tools.errors import ToolError
from vnodeslice_tools.load import quantities
from vnodeslice_tools.load.scenario import (
    OBJECTIVES,
    DesiredState,
    Objectives,
    Phase,
    Restart,
    Route,
    Scenario,
)
from vnodeslice_tools.sandbox._launches import MAX_ETCD_MEMBERS, MAX_REPLICAS

T = TypeVar("T")

SHIPPED = Path(__file__).with_name("scenarios")
_MAX_FILE_BYTES = 1 << 20
_MAX_MEMBERS = 100_000
_MAX_NAME_LENGTH = 80


class _Number(NamedTuple):
    read: Callable[[str], float]
    least: float
    most: float


_STATE = {
    "rings": _Number(quantities.count, 1, 10_000),
    "slices": _Number(quantities.count, 1, MAX_SLICES),
    "members": _Number(quantities.count, 0, _MAX_MEMBERS),
    "lease": _Number(quantities.whole_seconds, 2, 3_600),
    "settle": _Number(quantities.whole_seconds, 0, 3_600),
    "joinRate": _Number(quantities.rate, 0, 10_000),
    "churn": _Number(quantities.rate, 0, 1_000),
    "crashes": _Number(quantities.rate, 0, 1_000),
    "watchers": _Number(quantities.count, 0, 100_000),
    "gets": _Number(quantities.rate, 0, 10_000),
    "writes": _Number(quantities.rate, 0, 10_000),
    "lists": _Number(quantities.rate, 0, 10_000),
    "objects": _Number(quantities.count, 0, 1_000_000),
    "objectSize": _Number(quantities.size, 0, 1 << 20),
    "changes": _Number(quantities.rate, 0, 10_000),
}
_HOLD = _Number(quantities.seconds, 0, 86_400)
_PHASE_KEYS = ("name", "hold", "restart", "raise", "against", "objectives", *_STATE)
_TOP_KEYS = ("name", "route", "replicas", "etcdMembers", "objectives", "phases")


def shipped_names() -> list[str]:
    return sorted(path.stem for path in SHIPPED.glob("*.yaml"))


def read_scenario(name: str) -> Scenario:
    """From a file, or else the shipped scenario of that name."""
    path = Path(name)
    if not path.is_file() and name in shipped_names():
        path = SHIPPED / f"{name}.yaml"
    if not path.exists():
        raise ToolError(f"{name} is neither a file nor a shipped scenario ({', '.join(shipped_names())})")
    with path.open("rb") as file:
        data = file.read(_MAX_FILE_BYTES + 1)
    if len(data) > _MAX_FILE_BYTES:
        raise ToolError(f"{path} is larger than 1 MiB, so it can be no scenario")
    return _Reader(path).scenario(data)


def only(scenario: Scenario, names: Collection[str]) -> Scenario:
    """Each phase keeps what it took over from those that are left out."""
    known = dict.fromkeys(phase.name for phase in scenario.phases)
    if unknown := [name for name in names if name not in known]:
        raise ToolError(f"--only: there is no phase {unknown[0]!r}; there are {', '.join(map(repr, known))}")
    return msgspec.structs.replace(scenario, phases=[each for each in scenario.phases if each.name in names])


class _Reader:
    def __init__(self, path: Path) -> None:
        self._path = path

    def scenario(self, data: bytes) -> Scenario:
        root = self._compose(data)
        top = self._mapping(root, "the scenario", _TOP_KEYS)
        listed = top.get("phases", root)
        if not isinstance(listed, yaml.SequenceNode) or not listed.value:
            self._refuse(listed, "phases", "must be a list of at least one phase")
        objectives = self._objectives(top.get("objectives"), "objectives", OBJECTIVES)
        phases: list[Phase] = []
        state: dict[str, float] = {}
        for index, node in enumerate(listed.value):
            steps = self._phase(node, index, state, objectives)
            if any(phase.name == steps[0].name for phase in phases):
                self._refuse(node, f"phases[{index}].name", f"{steps[0].name!r} is an earlier phase's name")
            phases += steps

        def number(key: str, default: int, most: int) -> int:
            return (
                int(self._number(top[key], key, _Number(quantities.count, 1, most)))
                if key in top
                else default
            )

        route = self._choice(top["route"], "route", get_args(Route)) if "route" in top else "apiserver"
        return Scenario(
            name=self._name(top["name"], "name") if "name" in top else self._path.stem,
            route=cast(Route, route),
            replicas=number("replicas", 2, MAX_REPLICAS),
            etcd_members=number("etcdMembers", 1, MAX_ETCD_MEMBERS),
            phases=phases,
        )

    def _compose(self, data: bytes) -> yaml.Node:
        wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        try:
            text = data.decode("utf-16" if wide else "utf-8-sig")
        except UnicodeDecodeError as error:
            line = data.count(b"\n", 0, error.start) + 1
            raise ToolError(f"{self._path}:{line}: this is not UTF-8; save the file as UTF-8") from None
        # Editors leave these, and YAML refuses the first and takes the second for text.
        text = re.sub(r"(?<![ \t])[ \t]+(?=\r|\n|\Z)", "", text).replace("\u00a0", " ")
        try:
            documents = [node for node in yaml.compose_all(text, yaml.BaseLoader) if node.value]
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            hint = "; indent with spaces" if "'\\t'" in str(error.problem) else ""
            raise ToolError(f"{self._path}:{line}: this is not YAML: {error.problem}{hint}") from None
        except yaml.reader.ReaderError as error:
            line = text.count("\n", 0, error.position) + 1
            raise ToolError(f"{self._path}:{line}: this is not YAML: {error.reason}") from None
        except RecursionError:
            raise ToolError(f"{self._path}: it is nested too deeply to be a scenario") from None
        if not documents:
            raise ToolError(f"{self._path}:1: phases: must be a list of at least one phase")
        if len(documents) > 1:
            self._refuse(documents[1], "the scenario", "a file holds only one")
        return documents[0]

    def _phase(self, node: yaml.Node, index: int, state: dict[str, float], base: Objectives) -> list[Phase]:
        """Its steps. `state` is what the earlier phases have set, and takes what this one sets."""
        at = f"phases[{index}]"
        given = self._mapping(node, at, _PHASE_KEYS)
        state |= {key: self._number(given[key], f"{at}.{key}", _STATE[key]) for key in given if key in _STATE}
        raised, values = self._raise(given["raise"], f"{at}.raise") if "raise" in given else ("", [])
        if raised in given:
            self._refuse(given[raised], f"{at}.{raised}", "is also raised; give it in one place")
        against = self._choice(given["against"], f"{at}.against", _STATE) if "against" in given else ""
        if against and raised in ("", against):
            self._refuse(given["against"], f"{at}.against", "needs another field in `raise`")
        restart = ""
        if "restart" in given:
            restart = self._choice(given["restart"], f"{at}.restart", get_args(Restart)[1:])
        states = [
            msgspec.convert(each, DesiredState) for each in [{**state, raised: v} for v in values] or [state]
        ]
        for each in states:
            if problem := _contradiction(each):
                self._refuse(given.get(problem[0], node), f"{at}.{problem[0]}", problem[1])
        return [
            Phase(
                name=self._name(given["name"], f"{at}.name") if "name" in given else f"phase {index + 1}",
                state=each,
                hold=self._number(given["hold"], f"{at}.hold", _HOLD) if "hold" in given else 10,
                objectives=self._objectives(given.get("objectives"), f"{at}.objectives", base),
                restart=cast(Restart, restart),
                raised=raised,
                against=against,
            )
            for each in states
        ]

    def _raise(self, node: yaml.Node, at: str) -> tuple[str, list[float]]:
        given = self._mapping(node, at, _STATE)
        if len(given) != 1:
            self._refuse(node, at, "must name one field, as in {members: [100, 200, 400]}")
        ((key, listed),) = given.items()
        if not isinstance(listed, yaml.SequenceNode) or not listed.value:
            self._refuse(listed, f"{at}.{key}", "must be a list of values, such as [100, 200, 400]")
        values = [self._number(item, f"{at}.{key}", _STATE[key]) for item in listed.value]
        if values != sorted(set(values)):
            self._refuse(listed, f"{at}.{key}", "each value must be greater than the one before")
        return key, values

    def _objectives(self, node: yaml.Node | None, at: str, base: Objectives) -> Objectives:
        result = dict(base)
        for key, value in (self._mapping(node, at, OBJECTIVES) if node else {}).items():
            if self._text(value, f"{at}.{key}").lower() == "any":
                result[key] = None
            elif key == "leasesLost":
                result[key] = self._number(value, f"{at}.{key}", _Number(quantities.count, 0, _MAX_MEMBERS))
            else:
                result[key] = self._number(value, f"{at}.{key}", _Number(quantities.seconds, 1e-6, 3_600))
        return result

    def _mapping(self, node: yaml.Node, at: str, known: Collection[str]) -> dict[str, yaml.Node]:
        if not isinstance(node, yaml.MappingNode):
            self._refuse(node, at, f"must be a mapping, with fields among {', '.join(known)}")
        result: dict[str, Any] = {}
        for key_node, value in node.value:
            key = self._text(key_node, at)
            field = key if at == "the scenario" else f"{at}.{key}"
            if key not in known:
                close = difflib.get_close_matches(key.lower(), known, 1)
                hint = f"did you mean {close[0]}?" if close else f"the fields are {', '.join(known)}"
                self._refuse(key_node, field[:200], f"there is no such field; {hint}")
            if key in result:
                self._refuse(key_node, field, "is given twice")
            result[key] = value
        return result

    def _number(self, node: yaml.Node, at: str, rule: _Number) -> float:
        text = self._text(node, at)
        try:
            value = rule.read(text)
        except ValueError as error:
            self._refuse(node, at, f"{error}, not {text[:40]!r}")
        if not rule.least <= value <= rule.most:
            self._refuse(node, at, f"must be from {rule.least:,} to {rule.most:,}, not {text!r}")
        return value

    def _choice(self, node: yaml.Node, at: str, known: Collection[str]) -> str:
        text = self._text(node, at)
        if (match := next((each for each in known if each.lower() == text.lower()), None)) is None:
            self._refuse(node, at, f"must be one of {', '.join(known)}, not {text[:40]!r}")
        return match

    def _name(self, node: yaml.Node, at: str) -> str:
        text = self._text(node, at)
        if not 0 < len(text) <= _MAX_NAME_LENGTH or not text.isprintable():
            self._refuse(node, at, f"must be 1 to {_MAX_NAME_LENGTH} printable characters")
        return text

    def _text(self, node: yaml.Node, at: str) -> str:
        if not isinstance(node, yaml.ScalarNode):
            self._refuse(node, at, "must be a single value, not a list or a mapping")
        return str(node.value).strip()

    def _refuse(self, node: yaml.Node, at: str, why: str) -> NoReturn:
        raise ToolError(f"{self._path}:{node.start_mark.line + 1}: {at}: {why}")


def _contradiction(state: DesiredState) -> tuple[str, str] | None:
    """A field that cannot go with the others, and why."""
    if state.rings * state.members > _MAX_MEMBERS:
        return "members", f"is for each ring, and all rings together may have {_MAX_MEMBERS:,}"
    for field, value in (("churn", state.churn), ("crashes", state.crashes), ("objects", state.objects)):
        if value and not state.members:
            return field, "needs members"
    if state.changes and not state.objects:
        return "changes", "needs objects"
    return None
