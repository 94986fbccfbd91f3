"""Prints a description of the public Python modules named in the arguments, for `comparison.py`.

It reaches everything through `__all__`, so private modules may move without changing the description.
"""

import ast
import builtins
import dataclasses
import importlib
import inspect
import json
import sys
import textwrap
import types
import typing
from pathlib import Path

# The library makes these and hands them to users. Their constructors take private objects.
NOT_CONSTRUCTED_BY_USERS = {"Held", "Informer", "Request"}
PROTOCOL_METHODS = {"__enter__", "__exit__", "__aenter__", "__aexit__", "__call__", "__iter__", "__aiter__"}


def describe_default(value):
    if callable(value):
        return "a function"
    return repr(list(value) if isinstance(value, tuple) else value)


def describe_parameters(function):
    described = {}
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind is parameter.VAR_POSITIONAL:
            described["*"] = {"position": position}
        elif parameter.kind is parameter.VAR_KEYWORD:
            if typing.get_origin(parameter.annotation) is typing.Unpack:
                (options,) = typing.get_args(parameter.annotation)
                described |= {name: {"keyword": True} for name in options.__annotations__}
            else:
                described["**"] = {}
        else:
            facts = {}
            if parameter.kind is not parameter.KEYWORD_ONLY:
                facts["position"] = position
            if parameter.kind is not parameter.POSITIONAL_ONLY:
                facts["keyword"] = True
            if parameter.default is parameter.empty:
                facts["required"] = True
            else:
                facts["default"] = describe_default(parameter.default)
            described[parameter.name] = facts
    return described


def describe_function(function):
    return {"parameters": describe_parameters(function), "async": inspect.iscoroutinefunction(function)}


def instance_attributes(cls):
    """The annotated fields of a class, and whatever its methods assign to `self`."""
    names = set(inspect.get_annotations(cls))
    for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(cls)))):
        match node:
            case ast.Attribute(value=ast.Name(id="self"), ctx=ast.Store()):
                names.add(node.attr)
    return names


def describe_class(cls, public_names):
    bases = [base for base in cls.__mro__ if base is not typing.Generic]
    builtin = [base for base in bases if base is getattr(builtins, base.__name__, None)]
    names = set()
    for base in bases:
        if base not in builtin:
            names |= vars(base).keys() | instance_attributes(base)
    members = {}
    for name in names:
        if name in PROTOCOL_METHODS:
            members[name] = {}
        elif not name.startswith("_"):
            value = getattr(cls, name, None)
            is_method = inspect.isfunction(value) or inspect.ismethod(value)
            members[name] = describe_function(value) if is_method else {"attribute": True}
    described = {
        "bases": {base.__name__: {} for base in bases if base in builtin or base.__name__ in public_names},
        "members": members,
    }
    if cls.__name__ not in NOT_CONSTRUCTED_BY_USERS and inspect.isfunction(cls.__init__):
        described["parameters"] = describe_parameters(cls)
    if dataclasses.is_dataclass(cls):
        described["compares by value"] = cls.__eq__ is not object.__eq__
        described["hashable"] = cls.__hash__ is not None
    if cls.__name__ == "Pki":
        described["files"] = describe_pki(cls(Path("pki")), members)
    return described


def describe_pki(pki, members):
    """The path of each file. Most attributes are a pair, whose class is not exported."""
    files = {}
    for name in members:
        value = getattr(pki, name)
        if isinstance(value, Path):
            files[name] = str(value)
        elif not callable(value):
            files[name] = {"certificate": str(value.certificate), "key": str(value.key)}
    return files


def describe(value, public_names):
    if inspect.isclass(value):
        return describe_class(value, public_names)
    return describe_function(value) if callable(value) and not isinstance(value, types.GenericAlias) else {}


def describe_modules(modules):
    public_names = {name for module in modules for name in module.__all__}
    return {
        module.__name__: {name: describe(getattr(module, name), public_names) for name in module.__all__}
        for module in modules
    }


if __name__ == "__main__":
    print(json.dumps(describe_modules([importlib.import_module(name) for name in sys.argv[1:]])))
