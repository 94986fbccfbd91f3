"""The client reference documents every public name, parameter and metric, and nothing else."""

import dataclasses
import inspect
import re
import typing
from pathlib import Path

import pytest

import vnodeslice
from vnodeslice import testing

ROOT = Path(__file__).parents[3]
REFERENCE = (ROOT / "docs" / "reference" / "client.md").read_text()
SECTIONS = dict(re.findall(r"^## `(?:testing\.)?(\w+)`\n(.*?)(?=^## |\Z)", REFERENCE, re.M | re.S))
PUBLIC = {name: getattr(module, name) for module in (vnodeslice, testing) for name in module.__all__}


def documented(section, heading):
    """Returns the names in the first column of a section's table, each with its documented parameters."""
    table = re.search(rf"^\| {heading} \|.*\n.*\n((?:\|.*\n)+)", section, re.M)
    cells = [row.split(" | ")[0] for row in table[1].splitlines()] if table else []
    return dict(re.findall(r"`(?:await |async with )?(\w+)(?:\((.*?)\))?`", " ".join(cells)))


def parameters(function):
    stars = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}
    return [
        stars.get(p.kind, "") + p.name + ("" if p.default is p.empty else f"={p.default!r}".replace("'", '"'))
        for p in list(inspect.signature(function).parameters.values())[1:]
    ]


def own_names(kind):
    """Returns a class's public methods, properties and attributes, without the inherited ones."""
    names = set(vars(kind))
    if dataclasses.is_dataclass(kind):
        names |= {field.name for field in dataclasses.fields(kind)}
    else:
        source = inspect.getsource(kind.__init__)
        for targets in re.findall(r"^ +(self\.[\w., ]+?)(?::.*)? = ", source, re.M):
            names |= set(re.findall(r"self\.(\w+)", targets))
    return {name for name in names if not name.startswith("_")}


def test_the_reference_has_every_public_name():
    assert SECTIONS.keys() <= PUBLIC.keys()
    for name in PUBLIC.keys() - SECTIONS.keys():
        assert f"`{name}`" in REFERENCE
        assert not inspect.isclass(PUBLIC[name]) or all(n.startswith("_") for n in vars(PUBLIC[name]))


@pytest.mark.parametrize("name", SECTIONS)
def test_the_reference_has_exactly_the_names_and_parameters_of_each_class(name):
    kind = PUBLIC[name]
    arguments, names = documented(SECTIONS[name], "Argument"), documented(SECTIONS[name], "Name")
    if arguments:
        assert arguments.keys() == inspect.signature(kind).parameters.keys() - {"options"}
    assert (names.keys() or arguments.keys()) == own_names(kind)
    for method, written in names.items():
        if inspect.isfunction(function := getattr(kind, method, None)):
            assert written == ", ".join(parameters(function)), method


def test_a_controller_takes_all_of_a_members_arguments():
    (member_options,) = typing.get_args(typing.get_type_hints(vnodeslice.Controller.__init__)["options"])
    options = member_options.__optional_keys__
    assert {"ring", *options} == inspect.signature(vnodeslice.Member).parameters.keys()


def test_the_reference_has_every_metric():
    source = "".join(path.read_text() for path in (ROOT / "client").rglob("*.py") if "_health" in str(path))
    listed = re.findall(r"^\| `(vnodeslice_\w+?)(?:_total)?` \|", REFERENCE, re.M)
    assert set(listed) == set(re.findall(r'"(vnodeslice_\w+)"', source))
