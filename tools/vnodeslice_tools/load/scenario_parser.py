"""Parses a scenario file. Every error names the line and the field."""

import difflib
import math
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, NoReturn, cast, get_args

import msgspec
import yaml

from vnodeslice._api.kinds import MAX_SLICES
from vnodeslice_tools.errors import ToolError
from vnodeslice_tools.load import quantities
from vnodeslice_tools.load.scenario import (
    OBJECTIVES,
    DesiredState,
    Freeze,
    Objectives,
    Phase,
    Restart,
    Route,
    Scenario,
)
from vnodeslice_tools.sandbox._launches import MAX_ETCD_MEMBERS, MAX_REPLICAS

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
    "newcomers": _NumberField(quantities.count, 0, _MAX_MEMBERS),
    "watchers": _NumberField(quantities.count, 0, 100_000),
    "gets": _NumberField(quantities.rate, 0, 10_000),
    "writes": _NumberField(quantities.rate, 0, 10_000),
    "lists": _NumberField(quantities.rate, 0, 10_000),
    "objects": _NumberField(quantities.count, 0, 1_000_000),
    "objectSize": _NumberField(quantities.size, 0, 1 << 20),
    "changes": _NumberField(quantities.rate, 0, 10_000),
}
_HOLD = _NumberField(quantities.seconds, 0, 86_400)
_REPLICAS = _NumberField(quantities.count, 1, MAX_REPLICAS)
_ETCD_MEMBERS = _NumberField(quantities.count, 1, MAX_ETCD_MEMBERS)
_LEASES_OBJECTIVE = _NumberField(quantities.count, 0, _MAX_MEMBERS)
_LATENCY_OBJECTIVE = _NumberField(quantities.seconds, 1e-6, 3_600)
_PHASE_KEYS = ("name", "hold", "restart", "freeze", "raise", "against", "objectives", *_STATE)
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
    return _scenario(_compose(path, data))


def only(scenario: Scenario, names: Collection[str]) -> Scenario:
    """Keep only the named phases. They keep the settings that they inherited from the others."""
    known = dict.fromkeys(phase.name for phase in scenario.phases)
    if unknown := [name for name in names if name not in known]:
        raise ToolError(f"--only: there is no phase {unknown[0]!r}; there are {', '.join(map(repr, known))}")
    return msgspec.structs.replace(scenario, phases=[each for each in scenario.phases if each.name in names])


def scaled(scenario: Scenario, factor: float) -> Scenario:
    """Multiply the members, newcomers, slices and join rate of every phase that has members. Round up."""
    if not factor > 0:
        raise ToolError("--scale must be a number")
    phases = []
    for phase in scenario.phases:
        state = _scaled_state(phase.state, factor) if phase.state.members else phase.state
        if conflict := _conflict(state):
            raise ToolError(f"--scale: in the phase {phase.name!r}, {' '.join(conflict)}")
        phases.append(msgspec.structs.replace(phase, state=state))
    return msgspec.structs.replace(scenario, phases=phases)


def _scaled_state(state: DesiredState, factor: float) -> DesiredState:
    return msgspec.structs.replace(
        state,
        members=math.ceil(state.members * factor),
        newcomers=math.ceil(state.newcomers * factor),
        slices=min(MAX_SLICES, math.ceil(state.slices * factor)),
        join_rate=state.join_rate * factor,
    )


class _Decoder(yaml.reader.Reader):
    def check_printable(self, data: str) -> None:
        """Leave this check to the parser, whose error can be traced to a line."""


@dataclass(frozen=True)
class _Value:
    """A node of a scenario file. Each method reads it as one type, or raises an error that locates it."""

    file: Path
    node: yaml.Node
    field: str = ""

    def child(self, key: str, node: yaml.Node) -> "_Value":
        return _Value(self.file, node, f"{self.field}.{key}" if self.field else key)

    def fail(self, why: str) -> NoReturn:
        line = self.node.start_mark.line + 1
        raise ToolError(f"{self.file}:{line}: {self.field[:200] or 'the scenario'}: {why}")

    def mapping(self, known: Collection[str]) -> dict[str, "_Value"]:
        if not isinstance(self.node, yaml.MappingNode):
            self.fail(f"must be a mapping, with fields among {', '.join(known)}")
        result = {}
        for key_node, value_node in self.node.value:
            key = _Value(self.file, key_node, self.field).text()
            if key not in known:
                close = difflib.get_close_matches(key.lower(), known, 1)
                hint = f"did you mean {close[0]}?" if close else f"the fields are {', '.join(known)}"
                self.child(key, key_node).fail(f"there is no such field; {hint}")
            if key in result:
                self.child(key, key_node).fail("is given twice")
            result[key] = self.child(key, value_node)
        return result

    def items(self, of_what: str) -> list["_Value"]:
        if not isinstance(self.node, yaml.SequenceNode) or not self.node.value:
            self.fail(f"must be a list of {of_what}")
        return [_Value(self.file, node, self.field) for node in self.node.value]

    def text(self) -> str:
        if not isinstance(self.node, yaml.ScalarNode):
            self.fail("must be a single value, not a list or a mapping")
        return str(self.node.value).strip()

    def number(self, rule: _NumberField) -> float:
        text = self.text()
        try:
            value = rule.read(text)
        except ValueError as error:
            self.fail(f"{error}, not {text[:40]!r}")
        if not rule.minimum <= value <= rule.maximum:
            self.fail(f"must be from {rule.minimum:,} to {rule.maximum:,}, not {text!r}")
        return value

    def choice(self, known: Collection[str]) -> str:
        text = self.text()
        if (match := next((each for each in known if each.lower() == text.lower()), None)) is None:
            self.fail(f"must be one of {', '.join(known)}, not {text[:40]!r}")
        return match

    def name(self) -> str:
        text = self.text()
        if not 0 < len(text) <= _MAX_NAME_LENGTH or not text.isprintable():
            self.fail(f"must be 1 to {_MAX_NAME_LENGTH} printable characters")
        return text


def _compose(path: Path, data: bytes) -> _Value:
    try:
        text = _Decoder(data).buffer.removesuffix("\0")
    except yaml.reader.ReaderError as error:
        line = data.count(b"\n", 0, error.position) + 1
        raise ToolError(f"{path}:{line}: this is not UTF-8; save the file as UTF-8") from None
    # Editors leave trailing tabs, which PyYAML rejects, and no-break spaces, which it reads as text.
    text = re.sub(r"(?<![ \t])[ \t]+(?=\r|\n|\Z)", "", text).replace("\u00a0", " ")
    try:
        documents = [_Value(path, node) for node in yaml.compose_all(text, yaml.BaseLoader) if node.value]
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        hint = "; indent with spaces" if "'\\t'" in str(error.problem) else ""
        raise ToolError(f"{path}:{line}: this is not YAML: {error.problem}{hint}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise ToolError(f"{path}:{line}: this is not YAML: {error.reason}") from None
    except RecursionError:
        raise ToolError(f"{path}: the YAML is nested too deeply") from None
    if not documents:
        raise ToolError(f"{path}:1: phases: must be a list of at least one phase")
    if len(documents) > 1:
        documents[1].fail("a file may hold only one")
    return documents[0]


def _scenario(root: _Value) -> Scenario:
    top = root.mapping(_TOP_KEYS)
    listed = top.get("phases", root.child("phases", root.node)).items("at least one phase")
    objectives = OBJECTIVES | _objectives(top.get("objectives"))
    phases: list[Phase] = []
    state: dict[str, float] = {}
    for index, item in enumerate(listed):
        value = root.child(f"phases[{index}]", item.node)
        steps = _phase(value, f"phase {index + 1}", state, objectives)
        if any(phase.name == steps[0].name for phase in phases):
            value.child("name", value.node).fail(f"{steps[0].name!r} is an earlier phase's name")
        phases += steps
    return Scenario(
        route=cast(Route, top["route"].choice(get_args(Route))) if "route" in top else "apiserver",
        name=top["name"].name() if "name" in top else root.file.stem,
        replicas=int(top["replicas"].number(_REPLICAS)) if "replicas" in top else 2,
        etcd_members=int(top["etcdMembers"].number(_ETCD_MEMBERS)) if "etcdMembers" in top else 1,
        phases=phases,
    )


def _phase(phase: _Value, default_name: str, state: dict[str, float], objectives: Objectives) -> list[Phase]:
    """Return the steps of a phase. `state` holds the inherited settings, and is updated in place."""
    given = phase.mapping(_PHASE_KEYS)
    state |= {key: value.number(_STATE[key]) for key, value in given.items() if key in _STATE}
    raised, values = _raise(given["raise"]) if "raise" in given else ("", [])
    if raised in given:
        given[raised].fail("is also in `raise`; set it only once")
    against = given["against"].choice(_STATE) if "against" in given else ""
    if against and raised in ("", against):
        given["against"].fail("needs another field in `raise`")
    restart = given["restart"].choice(get_args(Restart)[1:]) if "restart" in given else ""
    freeze = given["freeze"].choice(get_args(Freeze)[1:]) if "freeze" in given else ""
    states = msgspec.convert([state | {raised: value} for value in values] or [state], list[DesiredState])
    for field, why in filter(None, map(_conflict, states)):
        given.get(field, phase.child(field, phase.node)).fail(why)
    if freeze and not all(each.members for each in states):
        given["freeze"].fail("needs members")
    return [
        Phase(
            name=given["name"].name() if "name" in given else default_name,
            state=each,
            hold=given["hold"].number(_HOLD) if "hold" in given else 10,
            objectives=objectives | _objectives(given.get("objectives")),
            restart=cast(Restart, restart),
            freeze=cast(Freeze, freeze),
            raised=raised,
            against=against,
        )
        for each in states
    ]


def _raise(value: _Value) -> tuple[str, list[float]]:
    given = value.mapping(_STATE)
    if len(given) != 1:
        value.fail("must name one field, as in {members: [100, 200, 400]}")
    ((key, listed),) = given.items()
    values = [item.number(_STATE[key]) for item in listed.items("values, such as [100, 200, 400]")]
    if values != sorted(set(values)):
        listed.fail("each value must be greater than the one before")
    return key, values


def _objectives(given: _Value | None) -> Objectives:
    result: Objectives = {}
    for key, value in given.mapping(OBJECTIVES).items() if given else ():
        rule = _LEASES_OBJECTIVE if key == "leasesLost" else _LATENCY_OBJECTIVE
        result[key] = None if value.text().lower() == "any" else value.number(rule)
    return result


def _conflict(state: DesiredState) -> tuple[str, str] | None:
    """Return a field that conflicts with the others, and the reason."""
    if state.all_members > _MAX_MEMBERS:
        return "members", f"is per ring, and the limit for all rings together is {_MAX_MEMBERS:,}"
    for field in ("churn", "crashes", "newcomers", "objects"):
        if state.value_of(field) and not state.members:
            return field, "needs members"
    if state.changes and not state.objects:
        return "changes", "needs objects"
    return None
