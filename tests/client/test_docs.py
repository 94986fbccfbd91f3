"""The code in the docs runs, and the reference names the whole public surface and nothing else."""

import dataclasses
import inspect
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import vnodeslice
from vnodeslice import testing

ROOT = Path(__file__).parents[2]
REFERENCE = (ROOT / "docs" / "client-reference.md").read_text()
SECTIONS = dict(re.findall(r"^## `(?:testing\.)?(\w+)`\n(.*?)(?=^## |\Z)", REFERENCE, re.M | re.S))
PUBLIC = {name: getattr(module, name) for module in (vnodeslice, testing) for name in module.__all__}


def code_in(page):
    return re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)


def test_the_code_in_the_docs_works_in_a_users_own_folder(tmp_path):
    """It works on the whole cluster, so it gets the sandbox of the fixture that users get."""
    for code in code_in("docs/guide.md") + code_in("docs/migrating.md"):
        compile(code, "a block of the docs", "exec")
        if name := re.match(r"# (\w+\.py)\n", code):
            (tmp_path / name[1]).write_text(code)
    (tmp_path / "readme.py").write_text(code_in("README.md")[0])
    shutil.copy(ROOT / "examples" / "minimal.py", tmp_path)
    shutil.copy(Path(__file__).with_name("users_programs.py"), tmp_path / "test_programs.py")
    command = [sys.executable, "-m", "pytest", "--basetemp", str(tmp_path / "t")]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert "== 6 passed" in result.stdout, result.stdout + result.stderr


def documented(section, heading):
    """The names in the first column of a section's table, each with its parameters as they are written."""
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
    """Methods, properties and attributes, but not those that it inherits."""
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
def test_the_reference_has_a_classs_names_and_parameters_and_no_others(name):
    kind = PUBLIC[name]
    arguments, names = documented(SECTIONS[name], "Argument"), documented(SECTIONS[name], "Name")
    if arguments:
        assert arguments.keys() == inspect.signature(kind).parameters.keys() - {"options"}
    assert (names.keys() or arguments.keys()) == own_names(kind)
    for method, written in names.items():
        if inspect.isfunction(function := getattr(kind, method, None)):
            assert written == ", ".join(parameters(function)), method


def test_a_controller_takes_all_of_a_members_arguments():
    options = vnodeslice._controller.MemberOptions.__optional_keys__
    assert {"ring", *options} == inspect.signature(vnodeslice.Member).parameters.keys()


def test_the_reference_has_every_metric():
    source = (ROOT / "client" / "vnodeslice" / "_health.py").read_text()
    listed = re.findall(r"^\| `(vnodeslice_\w+?)(?:_total)?` \|", REFERENCE, re.M)
    assert set(listed) == set(re.findall(r'"(vnodeslice_\w+)"', source))
