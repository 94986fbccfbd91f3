"""Prints a description of every command and flag, for `comparison.py`. The argument is a pyproject.toml.

It starts each program as a user does, and takes the Typer application at the moment it would be run.
"""

import enum
import json
import pkgutil
import runpy
import sys
import tomllib
from pathlib import Path
from unittest import mock

import typer


def command_run_by(start):
    with (
        mock.patch.object(typer.Typer, "__call__", autospec=True) as run,
        mock.patch("sys.argv", ["program"]),
    ):
        start()
    return typer.main.get_command(run.call_args.args[0])


def describe_parameter(parameter):
    default = parameter.default
    kind = parameter.type_descriptor.annotation
    facts = {"values": parameter.nargs, "range": [parameter.min, parameter.max]}
    if isinstance(kind, enum.EnumType):
        facts["choices"] = {choice.value: {} for choice in kind}
    else:
        facts["type"] = kind.__name__
    if parameter.required:
        facts["required"] = True
    else:
        facts["default"] = repr(default.value if isinstance(default, enum.Enum) else default)
    if parameter.multiple:
        facts["repeatable"] = True
    if variables := parameter.envvar:
        facts["environment"] = {
            name: {} for name in ([variables] if isinstance(variables, str) else variables)
        }
    return facts


def describe_command(command):
    described = {name: describe_command(each) for name, each in getattr(command, "commands", {}).items()}
    arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
    for position, argument in enumerate(arguments):
        described[f"argument {position}"] = describe_parameter(argument)
    for option in command.params:
        if option not in arguments:
            described |= {flag: describe_parameter(option) for flag in option.opts + option.secondary_opts}
    return described


def describe_adapter():
    """This program extends kopf's Click command, so only its own flags are ours to keep."""
    flags = pkgutil.resolve_name("vnodeslice_kopf.__main__:MEMBER_FLAGS")
    return {flag: {"type": kind.__name__} for flag, (_, kind, _) in flags.items()}


def main():
    project = tomllib.loads(Path(sys.argv[1]).read_text())["project"]
    programs = {name: pkgutil.resolve_name(target) for name, target in project["scripts"].items()}
    for package in ("vnodeslice_server", "vnodeslice_tools"):
        programs[f"python -m {package}"] = lambda name=package: runpy.run_module(name, run_name="__main__")
    has_adapter = programs.pop("vnodeslice-kopf", None)
    described = {name: describe_command(command_run_by(start)) for name, start in programs.items()}
    if has_adapter:
        described["vnodeslice-kopf"] = describe_adapter()
    print(json.dumps(described | {"extras": {name: {} for name in project["optional-dependencies"]}}))


if __name__ == "__main__":
    main()
