"""Parses a scenario file. Every error names the line and the field."""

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

_BUILT_IN = Path(__file__).with_name("scenarios")
_MAX_FILE_BYTES = 1 << 20
_MAX_MEMBERS = 100_000
_MAX_NAME_LENGTH = 80


class _NumberField(NamedTuple):
    read: Callable[[str], float]
    minimum: float
    maximum: float


_STATE = {
    "rings": _NumberField(quantities.count, 1, 10_000),
    "slices": _NumberField(quantities.count, 1, MAX_SLICES),
    "members": _NumberField(quantities.count, 0, _MAX_MEMBERS),
    "lease": _NumberField(quantities.whole_seconds, 2, 3_600),
    "settle": _NumberField(quantities.whole_seconds, 0, 3_600),
    "joinRate": _NumberField(quantities.rate, 0, 10_000),
    "churn": _NumberField(quantities.rate, 0, 1_000),
    "crashes": _NumberField(quantities.rate, 0, 1_000),
    "watchers": _NumberField(quantities.count, 0, 100_000),
    "gets": _NumberField(quantities.rate, 0, 10_000),
    "writes": _NumberField(quantities.rate, 0, 10_000),
    "lists": _NumberField(quantities.rate, 0, 10_000),
    "objects": _NumberField(quantities.count, 0, 1_000_000),
    "objectSize": _NumberField(quantities.size, 0, 1 << 20),
    "changes": _NumberField(quantities.rate, 0, 10_000),
}
_HOLD = _NumberField(quantities.seconds, 0, 86_400)
_LEASES_OBJECTIVE = _NumberField(quantities.count, 0, _MAX_MEMBERS)
_LATENCY_OBJECTIVE = _NumberField(quantities.seconds, 1e-6, 3_600)
_PHASE_KEYS = ("name", "hold", "restart", "raise", "against", "objectives", *_STATE)
_TOP_KEYS = ("name", "route", "replicas", "etcdMembers", "objectives", "phases")


def builtin_names() -> list[str]:
    return sorted(path.stem for path in _BUILT_IN.glob("*.yaml"))


def read_scenario(name: str) -> Scenario:
    """Read the file at this path or, if there is none, the built-in scenario with this name."""
    path = Path(name)
    if not path.is_file() and name in builtin_names():
        path = _BUILT_IN / f"{name}.yaml"
    if not path.exists():
        raise ToolError(f"{name} is neither a file nor a built-in scenario ({', '.join(builtin_names())})")
    with path.open("rb") as file:
        data = file.read(_MAX_FILE_BYTES + 1)
    if len(data) > _MAX_FILE_BYTES:
        raise ToolError(f"{path} is larger than 1 MiB, which is too large for a scenario")
    return _ScenarioParser(path).scenario(data)


def only(scenario: Scenario, names: Collection[str]) -> Scenario:
    """Keep only the named phases. They keep the settings that they inherited from the others."""
    known = dict.fromkeys(phase.name for phase in scenario.phases)
    if unknown := [name for name in names if name not in known]:
        raise ToolError(f"--only: there is no phase {unknown[0]!r}; there are {', '.join(map(repr, known))}")
    return msgspec.structs.replace(scenario, phases=[each for each in scenario.phases if each.name in names])


class _Decoder(yaml.reader.Reader):
    def check_printable(self, data: str) -> None:
        """Leave this check to the parser, whose error can be traced to a line."""


class _ScenarioParser:
    def __init__(self, path: Path) -> None:
        self._path = path

    def scenario(self, data: bytes) -> Scenario:
        root = self._compose(data)
        top = self._mapping(root, "the scenario", _TOP_KEYS)
        listed = top.get("phases", root)
        if not isinstance(listed, yaml.SequenceNode) or not listed.value:
            self._fail(listed, "phases", "must be a list of at least one phase")
        objectives = self._objectives(top.get("objectives"), "objectives", OBJECTIVES)
        phases: list[Phase] = []
        state: dict[str, float] = {}
        for index, node in enumerate(listed.value):
            steps = self._phase(node, index, state, objectives)
            if any(phase.name == steps[0].name for phase in phases):
                self._fail(node, f"phases[{index}].name", f"{steps[0].name!r} is an earlier phase's name")
            phases += steps

        def number(key: str, default: int, maximum: int) -> int:
            return (
                int(self._number(top[key], key, _NumberField(quantities.count, 1, maximum)))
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
        try:
            text = _Decoder(data).buffer.removesuffix("\0")
        except yaml.reader.ReaderError as error:
            line = data.count(b"\n", 0, error.position) + 1
            raise ToolError(f"{self._path}:{line}: this is not UTF-8; save the file as UTF-8") from None
        # Editors leave trailing tabs, which PyYAML rejects, and no-break spaces, which it reads as text.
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
            raise ToolError(f"{self._path}: the YAML is nested too deeply") from None
        if not documents:
            raise ToolError(f"{self._path}:1: phases: must be a list of at least one phase")
        if len(documents) > 1:
            self._fail(documents[1], "the scenario", "a file may hold only one")
        return documents[0]

    def _phase(self, node: yaml.Node, index: int, state: dict[str, float], base: Objectives) -> list[Phase]:
        """Return the steps of a phase. `state` holds the inherited settings, and is updated in place."""
        at = f"phases[{index}]"
        given = self._mapping(node, at, _PHASE_KEYS)
        state |= {key: self._number(given[key], f"{at}.{key}", _STATE[key]) for key in given if key in _STATE}
        raised, values = self._raise(given["raise"], f"{at}.raise") if "raise" in given else ("", [])
        if raised in given:
            self._fail(given[raised], f"{at}.{raised}", "is also in `raise`; set it only once")
        against = self._choice(given["against"], f"{at}.against", _STATE) if "against" in given else ""
        if against and raised in ("", against):
            self._fail(given["against"], f"{at}.against", "needs another field in `raise`")
        restart = ""
        if "restart" in given:
            restart = self._choice(given["restart"], f"{at}.restart", get_args(Restart)[1:])
        states = [
            msgspec.convert(each, DesiredState) for each in [{**state, raised: v} for v in values] or [state]
        ]
        for each in states:
            if problem := _conflict(each):
                self._fail(given.get(problem[0], node), f"{at}.{problem[0]}", problem[1])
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
            self._fail(node, at, "must name one field, as in {members: [100, 200, 400]}")
        ((key, listed),) = given.items()
        if not isinstance(listed, yaml.SequenceNode) or not listed.value:
            self._fail(listed, f"{at}.{key}", "must be a list of values, such as [100, 200, 400]")
        values = [self._number(item, f"{at}.{key}", _STATE[key]) for item in listed.value]
        if values != sorted(set(values)):
            self._fail(listed, f"{at}.{key}", "each value must be greater than the one before")
        return key, values

    def _objectives(self, node: yaml.Node | None, at: str, base: Objectives) -> Objectives:
        result = dict(base)
        for key, value in (self._mapping(node, at, OBJECTIVES) if node else {}).items():
            if self._text(value, f"{at}.{key}").lower() == "any":
                result[key] = None
            else:
                rule = _LEASES_OBJECTIVE if key == "leasesLost" else _LATENCY_OBJECTIVE
                result[key] = self._number(value, f"{at}.{key}", rule)
        return result

    def _mapping(self, node: yaml.Node, at: str, known: Collection[str]) -> dict[str, yaml.Node]:
        if not isinstance(node, yaml.MappingNode):
            self._fail(node, at, f"must be a mapping, with fields among {', '.join(known)}")
        result: dict[str, Any] = {}
        for key_node, value in node.value:
            key = self._text(key_node, at)
            field = key if at == "the scenario" else f"{at}.{key}"
            if key not in known:
                close = difflib.get_close_matches(key.lower(), known, 1)
                hint = f"did you mean {close[0]}?" if close else f"the fields are {', '.join(known)}"
                self._fail(key_node, field[:200], f"there is no such field; {hint}")
            if key in result:
                self._fail(key_node, field, "is given twice")
            result[key] = value
        return result

    def _number(self, node: yaml.Node, at: str, rule: _NumberField) -> float:
        text = self._text(node, at)
        try:
            value = rule.read(text)
        except ValueError as error:
            self._fail(node, at, f"{error}, not {text[:40]!r}")
        if not rule.minimum <= value <= rule.maximum:
            self._fail(node, at, f"must be from {rule.minimum:,} to {rule.maximum:,}, not {text!r}")
        return value

    def _choice(self, node: yaml.Node, at: str, known: Collection[str]) -> str:
        text = self._text(node, at)
        if (match := next((each for each in known if each.lower() == text.lower()), None)) is None:
            self._fail(node, at, f"must be one of {', '.join(known)}, not {text[:40]!r}")
        return match

    def _name(self, node: yaml.Node, at: str) -> str:
        text = self._text(node, at)
        if not 0 < len(text) <= _MAX_NAME_LENGTH or not text.isprintable():
            self._fail(node, at, f"must be 1 to {_MAX_NAME_LENGTH} printable characters")
        return text

    def _text(self, node: yaml.Node, at: str) -> str:
        if not isinstance(node, yaml.ScalarNode):
            self._fail(node, at, "must be a single value, not a list or a mapping")
        return str(node.value).strip()

    def _fail(self, node: yaml.Node, at: str, why: str) -> NoReturn:
        raise ToolError(f"{self._path}:{node.start_mark.line + 1}: {at}: {why}")


def _conflict(state: DesiredState) -> tuple[str, str] | None:
    """Return a field that conflicts with the others, and the reason."""
    if state.rings * state.members > _MAX_MEMBERS:
        return "members", f"is per ring, and the limit for all rings together is {_MAX_MEMBERS:,}"
    for field, value in (("churn", state.churn), ("crashes", state.crashes), ("objects", state.objects)):
        if value and not state.members:
            return field, "needs members"
    if state.changes and not state.objects:
        return "changes", "needs objects"
    return None
