"""Holds the public names and the command's flags to surface.txt. Run this file to write that anew.

Each parameter has its own line, with its position, so a compatible change only adds lines.
"""

import difflib
import dis
import functools
import inspect
import re
import types
from pathlib import Path

import pytest
import typer

import oarlock
import oarlock.testing
from oarlock.cli import _app

SNAPSHOT = Path(__file__).with_name("surface.txt")
METHOD_TYPES = (types.FunctionType, property, classmethod, staticmethod)
OPERATORS = {"__add__", "__call__", "__enter__", "__getitem__", "__iter__", "__len__", "__next__"}


def of_module(module):
    for name in sorted(module.__all__):
        value, path = getattr(module, name), f"{module.__name__}.{name}"
        if inspect.ismodule(value):
            yield from of_module(value)
        elif inspect.isclass(value):
            yield from of_class(path, value)
        else:
            yield from of_function(path, value)


def of_class(path, cls):
    yield from of_function(path, cls)
    # What Python's own classes pass down differs between its versions.
    bases = [base for base in cls.__mro__ if base.__module__.startswith("oarlock.")]
    for name in sorted({name for base in bases for name in members(base)}):
        if name.startswith("_") and name not in OPERATORS:
            continue
        stored = inspect.getattr_static(cls, name, None)
        if isinstance(stored, classmethod | staticmethod):
            yield from of_function(f"{path}.{name}", getattr(cls, name))
        elif inspect.isfunction(stored):
            yield from of_function(f"{path}.{name}", functools.partial(stored, "self"))
        else:
            yield f"{path}.{name}"


def members(cls):
    """Its methods, its declared fields, and the attributes that `__init__` sets."""
    steps = dis.get_instructions(cls.__init__) if inspect.isfunction(cls.__init__) else ()
    assigned = [step.argval for step in steps if step.opname == "STORE_ATTR"]
    return [*vars(cls), *inspect.get_annotations(cls), *assigned]


def of_function(path, function):
    yield f"{path}()"
    lines = []
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        text = re.sub(r" at 0x\w+", "", str(parameter.replace(annotation=parameter.empty)))
        if parameter.kind == parameter.KEYWORD_ONLY:
            lines.append(f"{path}(*, {text})")
        else:
            slash = ", /" if parameter.kind == parameter.POSITIONAL_ONLY else ""
            where = "" if parameter.kind == parameter.VAR_KEYWORD else f"{position}: "
            yield f"{path}({where}{text}{slash})"
    yield from sorted(lines)


def of_command(path, command):
    yield path
    arguments = [p for p in command.params if p.param_type_name == "argument"]
    for position, argument in enumerate(arguments):
        yield f"{path} {position}: {argument.name.upper()}{usage(argument)}"
    for option in sorted((p for p in command.params if p not in arguments), key=lambda p: p.opts):
        for flag in (*option.opts, *option.secondary_opts):
            yield f"{path} {flag}" + ("" if option.is_flag else f" VALUE{usage(option)}")
    for name, subcommand in sorted(getattr(command, "commands", {}).items()):
        yield from of_command(f"{path} {name}", subcommand)


def usage(parameter):
    dots = "..." if parameter.multiple or parameter.nargs < 0 else ""
    return dots + (" (required)" if parameter.required else f" = {parameter.default!r}")


def surface():
    command = of_command("oarlock", typer.main.get_command(_app))
    return [*of_module(oarlock), *of_module(oarlock.testing), *command]


def test_the_public_surface_is_as_recorded():
    recorded = SNAPSHOT.read_text().splitlines()
    if diff := list(difflib.unified_diff(recorded, surface(), "recorded", "now", n=0, lineterm="")):
        advice = (
            "Removing or changing a line breaks users' programs, and so does a new parameter "
            "without a default. If the change is meant, refresh the snapshot with\n"
            "    python tests/test_surface.py"
        )
        pytest.fail("\n".join(["The public surface has changed.", *diff, advice]), pytrace=False)


def public_objects(module):
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.ismodule(value):
            yield from public_objects(value)
            continue
        yield name, value
        for attribute, member in vars(value).items() if inspect.isclass(value) else ():
            if not attribute.startswith("_") and isinstance(member, METHOD_TYPES):
                yield f"{name}.{attribute}", getattr(value, attribute)


def test_every_public_name_has_a_docstring_that_names_its_arguments():
    lacking = set()
    for name, value in *public_objects(oarlock), *public_objects(oarlock.testing):
        text = inspect.getdoc(value) or ""
        if inspect.isclass(value):
            # A subclass leaves the arguments that it inherits to its base.
            text = " ".join(base.__doc__ or "" for base in value.__mro__[:-1])
        arguments = inspect.signature(value).parameters if callable(value) else ()
        unnamed = [a for a in arguments if a not in ("self", "args", "kwargs") and a not in text]
        if not text or unnamed:
            lacking.add(f"{name}({', '.join(unnamed)})")
    assert sorted(lacking) == []


if __name__ == "__main__":
    SNAPSHOT.write_text("\n".join(surface()) + "\n")
